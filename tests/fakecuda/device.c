#include "tests/fakecuda/device.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/machine.h"

/* The fake is a newer driver than some cuda.h, so it must know attributes that the header does not. */
enum {
    HOST_NUMA_POOLS_SUPPORTED = 142,
    HOST_POOLS_SUPPORTED = 144,
    ATTRIBUTE_LIMIT = 256
};

const char *const gpu_names[FAKECUDA_GPUS] = {"Fake GPU 0", "Fake GPU 1"};
const char *const gpu_uuids[FAKECUDA_GPUS] = {
    "GPU-f0f0f0f0-f0f0-f0f0-f0f0-f0f0f0f0f0f0",
    "GPU-f1f1f1f1-f1f1-f1f1-f1f1-f1f1f1f1f1f1",
};

static int visible[FAKECUDA_GPUS];
static int visible_count;

int gpu_of_ordinal(int ordinal)
{
    return ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : -1;
}

int ordinal_of_gpu(int gpu)
{
    for (int ordinal = 0; ordinal < visible_count; ordinal++) {
        if (visible[ordinal] == gpu)
            return ordinal;
    }
    return -1;
}

bool gpus_are_peers(int gpu, int other)
{
    return gpu != other && setting(FAKECUDA_PEER_ACCESS);
}

static int gpu_named(const char *word, size_t length)
{
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++) {
        if (length == 1 && word[0] == '0' + gpu)
            return gpu;
        if (length > strlen("GPU-f") && strncmp(word, gpu_uuids[gpu], length) == 0)
            return gpu;
    }
    return -1;
}

/* The list ends at its first bad item. */
static void choose_visible_gpus(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (const char *word = list ? list : "0,1"; *word; word += *word == ',') {
        size_t length = strcspn(word, ",");
        int gpu = gpu_named(word, length);
        if (gpu < 0 || ordinal_of_gpu(gpu) >= 0)
            return;
        if (!(setting(FAKECUDA_MISSING) >> gpu & 1))
            visible[visible_count++] = gpu;
        word += length;
    }
}

/* The real driver keeps such a socket in every process. Nobody connects to this one: it is there to be counted. */
static void open_listening_socket(void)
{
    static int fd = -1;
    if (fd >= 0)
        return;
    fd = above_standard_streams(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));

    /* Processes in different pid namespaces can have the same pid, so the first name may be taken. */
    for (unsigned attempt = 0; fd >= 0 && attempt < MAX_PROCESSES; attempt++) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        int length =
            snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "cuda-uvmfd-%u-%d", attempt, getpid());
        socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
        if (bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, 1) == 0)
            return;
    }
}

static CUresult initialise(unsigned flags)
{
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    if (!machine_join()) {
        (void)fputs("fakecuda: cannot open the shared state; FAKECUDA_DIR must name a writable folder\n", stderr);
        return CUDA_ERROR_OPERATING_SYSTEM;
    }
    if (visible_count == 0) {
        settings_read_environment();
        choose_visible_gpus();
    }
    REQUIRE(!setting(FAKECUDA_NOT_READY), CUDA_ERROR_SYSTEM_NOT_READY);
    REQUIRE(visible_count > 0, CUDA_ERROR_NO_DEVICE);
    open_listening_socket();
    call_start();
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    static CUresult remembered;

    ENTER(NEEDS_NOTHING);
    TRY(remembered);
    CUresult result = initialise(flags);
    if (flags == 0 && machine && setting(FAKECUDA_UNFORGIVING))
        remembered = result;
    return result;
}

CUresult cuDriverGetVersion(int *version)
{
    ENTER(NEEDS_NOTHING);
    REQUIRE(version, CUDA_ERROR_INVALID_VALUE);
    *version = (int)setting(FAKECUDA_DRIVER_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    ENTER(NEEDS_INIT);
    REQUIRE(count, CUDA_ERROR_INVALID_VALUE);
    *count = visible_count;
    return CUDA_SUCCESS;
}

static CUresult check_query(const void *out, CUdevice device)
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    return setting(FAKECUDA_FAILING) >> gpu_of_ordinal(device) & 1 ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(device, ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(length > 0 ? name : NULL, device));
    (void)snprintf(name, (size_t)length, "%s", gpu_names[visible[device]]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(uuid, device));
    memset(uuid->bytes, 0xf0 + visible[device], sizeof(uuid->bytes));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice device)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(length > 0 ? id : NULL, device));
    (void)snprintf(id, (size_t)length, "0000:F%d:00.0", visible[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(bytes, device));
    *bytes = setting(FAKECUDA_MEMORY_0 + visible[device]);
    return CUDA_SUCCESS;
}

static int attribute_value(unsigned attribute, int gpu)
{
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
        return !setting(FAKECUDA_NO_VMM);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        return !setting(FAKECUDA_NO_VMM) && !setting(FAKECUDA_NO_RDMA);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
        return !setting(FAKECUDA_NO_RDMA);
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
        return !setting(FAKECUDA_NO_READ_ONLY_PIN);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE:
        return (int)setting(FAKECUDA_COMPUTE_MODE);
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        return 0xf0 + gpu;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT:
        return 512;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return 9;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_SPARSE_CUDA_ARRAY_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED:
    case HOST_NUMA_POOLS_SUPPORTED:
    case HOST_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return 1;
    default:
        return 0;
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(value, device));
    REQUIRE(attribute > 0 && (unsigned)attribute < ATTRIBUTE_LIMIT, CUDA_ERROR_INVALID_VALUE);
    *value = attribute_value(attribute, visible[device]);
    return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer)
{
    ENTER(NEEDS_INIT);
    TRY(check_query(can, device));
    TRY(check_query(can, peer));
    *can = gpus_are_peers(visible[device], visible[peer]);
    return CUDA_SUCCESS;
}
