/* Loads libcuda and finds the GPUs. */
#include "common/backend/cuda_driver.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "common/backend/host.h"

/* A call that waits behind an endless kernel must not keep the process from ending. */
#define EXIT_PATIENCE_NS (5 * NS_PER_S)

struct cuda_functions cuda;

static struct {
    pthread_mutex_t lock;
    atomic_bool loaded, exiting, watches_forks;
    atomic_uint n_guarded; /* guarded threads that are inside the driver */
    bool started;
    bool forked; /* during or after cuInit, which leaves the child's driver unusable */
    struct cuda_gpu *gpus;
    int count;
} driver = {.lock = PTHREAD_MUTEX_INITIALIZER};

static _Thread_local bool is_guarded;

static const char *remedy(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_NO_DEVICE:
        return "; check nvidia-smi, and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_NOT_INITIALIZED:
        return "; CUDA cannot be used in a child that was forked after its parent used it";
    case CUDA_ERROR_STUB_LIBRARY:
        return "; the toolkit's stub library was loaded: take its folder out of LD_LIBRARY_PATH";
    case CUDA_ERROR_DEVICE_UNAVAILABLE:
        return "; the GPU's compute mode allows one process: run nvidia-smi -c DEFAULT";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return "; libcuda and the kernel module differ: reboot, or reload the module";
    case CUDA_ERROR_SYSTEM_NOT_READY:
        return "; on a machine with NVSwitch, start nvidia-fabricmanager";
    case CUDA_ERROR_OPERATING_SYSTEM:
        return "; a sandbox or the open-file limit may have denied the driver a system call";
    default:
        return "";
    }
}

int cuda_status(CUresult result, const char *function, struct error *err)
{
    const char *name = NULL;

    if (result == CUDA_SUCCESS)
        return 0;
    cuda.cuGetErrorName(result, &name);
    return error_set(err, result == CUDA_ERROR_OUT_OF_MEMORY ? GPUPOOL_E_NO_MEMORY : GPUPOOL_E_DRIVER,
                     "%s failed with %s (%d)%s", function, name ? name : "an unknown error", (int)result,
                     remedy(result));
}

static int resolve_functions(struct error *err)
{
#define SYMBOL(name) {#name, offsetof(struct cuda_functions, name)},
    static const struct {
        const char *name;
        size_t offset;
    } symbols[] = {CUDA_FUNCTIONS(SYMBOL)};
#undef SYMBOL

    /* Never closed: the driver's threads outlive any use of it. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "the NVIDIA driver is not installed (%s)", dlerror());
    for (size_t i = 0; i < ARRAY_SIZE(symbols); i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return error_set(err, GPUPOOL_E_NO_DEVICE, "the NVIDIA driver lacks %s; gpupool needs driver 525 or later",
                             symbols[i].name);
        memcpy((char *)&cuda + symbols[i].offset, &address, sizeof(address));
    }
    void *optional = dlsym(library, "cuCtxRecordEvent");
    memcpy(&cuda.cuCtxRecordEvent, &optional, sizeof(optional));
    return 0;
}

CUmemAllocationProp cuda_vmm_properties(struct gpu *gpu)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = cuda_gpu_of(gpu)->device},
        /* Network cards can reach memory from cuMemAlloc by itself, but VMM memory only if it was made so. */
        .allocFlags.gpuDirectRDMACapable = cuda_gpu_of(gpu)->has_rdma,
    };
}

static int describe_vmm(struct cuda_gpu *out, struct error *err)
{
    int vmm = 0, fds = 0, rdma = 0;
    size_t granularity = HOST_GRANULARITY;

    int rc = CUDA_CALL(err, cuDeviceGetAttribute, &vmm, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                       out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetAttribute, &fds, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                       out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetAttribute, &rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                       out->device);
    out->has_rdma = rdma;

    CUmemAllocationProp properties = cuda_vmm_properties(&out->gpu);
    if (rc == 0 && vmm && fds)
        rc = CUDA_CALL(err, cuMemGetAllocationGranularity, &granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    out->gpu.has_vmm = vmm && fds;
    /* Below 2 MiB the driver packs several allocations into one block, and an importer is given all of it. */
    out->gpu.granularity = round_up(granularity, HOST_GRANULARITY);
    return rc;
}

static int describe(int ordinal, struct cuda_gpu *out, struct error *err)
{
    struct gpu *gpu = &out->gpu;
    CUuuid uuid = {0};
    size_t size = 0;
    int pins_read_only = 0;

    *out =
        (struct cuda_gpu){.gpu = {.ops = &cuda_gpu_ops, .ordinal = ordinal}, .retain_lock = PTHREAD_MUTEX_INITIALIZER};
    int rc = CUDA_CALL(err, cuDeviceGet, &out->device, ordinal);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetUuid_v2, &uuid, out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetName, gpu->model, sizeof(gpu->model), out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetPCIBusId, gpu->pci_bus_id, sizeof(gpu->pci_bus_id), out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceTotalMem_v2, &size, out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetAttribute, &gpu->compute_mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetAttribute, &pins_read_only,
                       CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED, out->device);
    gpu->pins_read_only = pins_read_only;
    gpu->records_all = cuda.cuCtxRecordEvent != NULL;
    memcpy(gpu->uuid.bytes, uuid.bytes, sizeof(gpu->uuid.bytes));
    gpu->size = size;
    return rc == 0 ? describe_vmm(out, err) : rc;
}

static int find_peers(struct cuda_gpu *gpu, const struct cuda_gpu *all, int count, struct error *err)
{
    int rc = 0;

    for (const struct cuda_gpu *other = all; rc == 0 && other < all + count && gpu->n_peers < MAX_PEERS; other++) {
        int reaches = 0;

        if (other != gpu)
            rc = CUDA_CALL(err, cuDeviceCanAccessPeer, &reaches, other->device, gpu->device);
        if (reaches)
            gpu->peers[gpu->n_peers++] = other->device;
    }
    return rc;
}

void gpu_guard_thread_at_exit(void)
{
    is_guarded = true;
}

/* A guarded thread counts itself before it looks at the flag, and exit does the reverse, so one sees the other. */
int driver_enter(struct error *err)
{
    if (is_guarded)
        driver.n_guarded++;
    if (driver.exiting && !driver.forked)
        return driver_leave(error_set(err, GPUPOOL_E_DRIVER, "the process is exiting, and CUDA with it"));
    return 0;
}

int driver_leave(int rc)
{
    if (is_guarded)
        driver.n_guarded--;
    return rc;
}

static void note_exit(void)
{
    uint64_t deadline = now_ns() + EXIT_PATIENCE_NS;

    driver.exiting = true;
    while (driver.n_guarded > 0 && !driver.forked && now_ns() < deadline)
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
}

static void note_fork(void)
{
    bool was_starting = pthread_mutex_trylock(&driver.lock) != 0;

    if (!was_starting)
        pthread_mutex_unlock(&driver.lock);
    driver.forked = was_starting || driver.started;
}

static int find_gpus(struct error *err)
{
    static bool watches_start;
    int count = 0;

    int rc = resolve_functions(err);
    if (rc != 0)
        return rc;
    /* This handler is for an exit that begins while a guarded thread is in cuInit. */
    if (!watches_start && atexit(note_exit) != 0)
        return error_no_heap(err);
    watches_start = true;
    rc = CUDA_CALL(err, cuInit, 0);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetCount, &count);
    if (rc != 0)
        return rc;

    /* And this one is registered after cuInit, so that it runs before the driver's own exit handlers. */
    if (!driver.started && atexit(note_exit) != 0)
        return error_no_heap(err);
    driver.started = true;

    struct cuda_gpu *gpus = calloc((size_t)count + 1, sizeof(*gpus));
    if (!gpus)
        return error_no_heap(err);
    for (int i = 0; i < count && rc == 0; i++)
        rc = describe(i, &gpus[i], err);
    for (int i = 0; i < count && rc == 0; i++)
        rc = find_peers(&gpus[i], gpus, count, err);
    if (rc != 0) {
        free(gpus);
        return rc;
    }
    driver.gpus = gpus;
    driver.count = count;
    atomic_store(&driver.loaded, true);
    return 0;
}

/* A failure is not remembered: the driver may be there at the next try. */
int gpu_count(int *out, struct error *err)
{
    *out = 0;
    if (driver.forked)
        return error_set(err, GPUPOOL_E_NO_DEVICE,
                         "CUDA cannot be used in a child that was forked after its parent "
                         "used it; start the process with exec, or Python's \"spawn\"");
    if (!atomic_load(&driver.loaded)) {
        /* Before the lock, which a child would wait for in vain. Threads that race both register, harmlessly. */
        if (!atomic_load(&driver.watches_forks) && pthread_atfork(NULL, NULL, note_fork) != 0)
            return error_no_heap(err);
        atomic_store(&driver.watches_forks, true);
        pthread_mutex_lock(&driver.lock);
        int rc = driver_enter(err);
        if (rc == 0)
            rc = driver_leave(atomic_load(&driver.loaded) ? 0 : find_gpus(err));
        pthread_mutex_unlock(&driver.lock);
        if (rc != 0)
            return error_with_status(err, rc == GPUPOOL_E_SYSTEM ? GPUPOOL_E_SYSTEM : GPUPOOL_E_NO_DEVICE);
    }
    *out = driver.count;
    return 0;
}

int gpu_by_ordinal(int ordinal, struct gpu **out, struct error *err)
{
    int count;

    int rc = gpu_count(&count, err);
    if (rc != 0)
        return rc;
    if (ordinal < 0 || ordinal >= count)
        return error_set(err, GPUPOOL_E_NO_DEVICE,
                         "there is no device %d: this process sees %d GPUs; check CUDA_VISIBLE_DEVICES", ordinal,
                         count);
    *out = &driver.gpus[ordinal].gpu;
    return 0;
}

int gpu_list(struct gpu_list *out, struct error *err)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    unsigned answered = 0;
    int count = 0;

    *out = (struct gpu_list){.driver = GPU_DRIVER_MISSING};
    int rc = resolve_functions(err);
    if (rc != 0)
        return rc;
    CUresult result = cuda.cuInit(0);
    out->driver = GPU_DRIVER_PRESENT;
    if (result == CUDA_ERROR_NO_DEVICE)
        out->driver = visible && !*visible ? GPU_DRIVER_UNWANTED : GPU_DRIVER_EMPTY;
    else if (result == CUDA_ERROR_STUB_LIBRARY)
        out->driver = GPU_DRIVER_MISSING;
    if (cuda_status(result, "cuInit", err) != 0 || CUDA_CALL(err, cuDeviceGetCount, &count) != 0)
        return error_with_status(err, GPUPOOL_E_NO_DEVICE);

    error_format(err, "the driver lists no GPU; check nvidia-smi");
    out->count = (unsigned)min_u64((uint64_t)count, GPU_LIST_MAX);
    for (unsigned ordinal = 0; ordinal < out->count; ordinal++) {
        CUdevice device = 0;
        CUuuid uuid = {0};

        if (CUDA_CALL(err, cuDeviceGet, &device, (int)ordinal) != 0 ||
            CUDA_CALL(err, cuDeviceGetUuid_v2, &uuid, device) != 0)
            continue;
        memcpy(out->uuids[ordinal].bytes, uuid.bytes, sizeof(uuid.bytes));
        answered++;
    }
    return answered > 0 ? 0 : error_with_status(err, GPUPOOL_E_NO_DEVICE);
}

int gpu_count_if_loaded(void)
{
    return atomic_load(&driver.loaded) && !driver.forked ? driver.count : 0;
}

int gpu_of_device(CUdevice device, struct gpu **out, struct error *err)
{
    int ordinal = 0;

    while (ordinal < driver.count && driver.gpus[ordinal].device != device)
        ordinal++;
    return gpu_by_ordinal(ordinal, out, err);
}

int gpu_current(struct gpu **out, struct error *err)
{
    struct gpu_context current;
    int count;

    int rc = gpu_count(&count, err);
    if (rc == 0)
        rc = cuda_current_context(&current, err);
    return rc != 0 ? rc : gpu_by_ordinal(current.id ? current.gpu->ordinal : 0, out, err);
}

bool gpu_process_is_exiting(void)
{
    return atomic_load_explicit(&driver.exiting, memory_order_relaxed) && gpu_count_if_loaded() > 0;
}

const struct backend *backend_of(unsigned kind)
{
    static const struct backend *const backends[] = {
        [NODE_HOST] = &host_backend, [NODE_IPC] = &ipc_backend, [NODE_VMM] = &vmm_backend};

    return kind < ARRAY_SIZE(backends) ? backends[kind] : NULL;
}
