/* Loads libcuda and finds the GPUs. */
#include "common/backend/cuda_driver.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "common/backend/host.h"

struct cuda_functions cuda;

static struct {
    pthread_mutex_t lock;
    atomic_bool loaded, exiting, watches_forks;
    bool started;
    bool forked; /* during or after cuInit, which leaves the child's driver unusable */
    struct cuda_gpu *gpus;
    int count;
} driver = {.lock = PTHREAD_MUTEX_INITIALIZER};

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
    return 0;
}

CUmemAllocationProp cuda_vmm_properties(struct gpu *gpu)
{
    return (CUmemAllocationProp){
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = cuda_gpu_of(gpu)->device},
    };
}

static int describe_vmm(struct cuda_gpu *out, struct error *err)
{
    CUmemAllocationProp properties = cuda_vmm_properties(&out->gpu);
    int vmm = 0, fds = 0;
    size_t granularity = HOST_GRANULARITY;

    int rc = CUDA_CALL(err, cuDeviceGetAttribute, &vmm, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
                       out->device);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetAttribute, &fds, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                       out->device);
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
    memcpy(gpu->uuid.bytes, uuid.bytes, sizeof(gpu->uuid.bytes));
    gpu->size = size;
    return rc == 0 ? describe_vmm(out, err) : rc;
}

static void note_exit(void)
{
    atomic_store(&driver.exiting, true);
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
    int count = 0;

    int rc = resolve_functions(err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuInit, 0);
    if (rc == 0)
        rc = CUDA_CALL(err, cuDeviceGetCount, &count);
    if (rc != 0)
        return rc;

    /* Registered after cuInit, so that it runs before the driver's own exit handlers. */
    if (!driver.started && atexit(note_exit) != 0)
        return error_no_heap(err);
    driver.started = true;

    struct cuda_gpu *gpus = calloc((size_t)count + 1, sizeof(*gpus));
    if (!gpus)
        return error_no_heap(err);
    for (int i = 0; i < count && rc == 0; i++)
        rc = describe(i, &gpus[i], err);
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
        int rc = atomic_load(&driver.loaded) ? 0 : find_gpus(err);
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

int gpu_current(struct gpu **out, struct error *err)
{
    CUdevice device;
    int count, ordinal = 0;

    int rc = gpu_count(&count, err);
    if (rc != 0)
        return rc;
    if (gpu_process_is_exiting())
        return error_set(err, GPUPOOL_E_DRIVER, "the process is exiting, and CUDA with it");

    CUresult result = cuda.cuCtxGetDevice(&device);
    if (result == CUDA_SUCCESS) {
        while (ordinal < count && driver.gpus[ordinal].device != device)
            ordinal++;
    } else if (result != CUDA_ERROR_INVALID_CONTEXT && result != CUDA_ERROR_CONTEXT_IS_DESTROYED) {
        return cuda_status(result, "cuCtxGetDevice", err);
    }
    return gpu_by_ordinal(ordinal, out, err);
}

bool gpu_process_is_exiting(void)
{
    return atomic_load_explicit(&driver.exiting, memory_order_relaxed) && !driver.forked;
}

const struct backend *backend_of(unsigned kind)
{
    static const struct backend *const backends[] = {
        [NODE_HOST] = &host_backend, [NODE_IPC] = &ipc_backend, [NODE_VMM] = &vmm_backend};

    return kind < ARRAY_SIZE(backends) ? backends[kind] : NULL;
}
