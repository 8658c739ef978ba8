/* The IPC handle of a pooled allocation holds a ticket. Any process in a job of the same user can open it. */
#include "client/lib/memory.h"
#include "client/lib/session/ticket_page.h"
#include "client/lib/ticket/open.h"
#include "client/lib/ticket/share.h"
#include "client/preload/pooled.h"
#include "client/preload/pooled_table.h"
#include "client/preload/pooled_wait.h"

#define MARK "gpupool/1"

/* It has no padding, so that one allocation's handles are equal byte for byte. */
struct handle {
    char mark[15];
    uint8_t needs_primary; /* the node travels as one of the driver's handles, which opens in a primary context */
    gpupool_ticket ticket;
    struct uuid gpu;
    uint64_t size;
    uint64_t exporter; /* the key of its account */
};

_Static_assert(sizeof(struct handle) == sizeof(CUipcMemHandle), "a handle fills the driver's");

/* CUDA has no code for most of our reasons, so the first is also put into words. */
static CUresult result_of(int rc, const struct error *err)
{
    static atomic_bool has_told;

    if (rc == 0)
        return CUDA_SUCCESS;
    tell_once(&has_told, "an IPC handle of pooled memory has failed", err);
    switch (rc) {
    case GPUPOOL_E_NOT_FOUND:
    case GPUPOOL_E_DENIED:
        return CUDA_ERROR_INVALID_HANDLE;
    case GPUPOOL_E_INVALID:
        return CUDA_ERROR_INVALID_CONTEXT;
    case GPUPOOL_E_NO_MEMORY:
        return CUDA_ERROR_OUT_OF_MEMORY;
    default:
        return CUDA_ERROR_MAP_FAILED;
    }
}

/* As with the driver, an address inside an allocation gives the handle of all of it, and no GPU work is waited for. */
CUresult hook_cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address)
{
    struct buffer buffer;
    struct error err;
    CUdevice device;

    if (!pooled_has(address))
        return REAL(cuIpcGetMemHandle)(out, address);
    if (!out || !buffer_find(address, &buffer) || buffer.is_opened || REAL(cuCtxGetDevice)(&device) != CUDA_SUCCESS)
        return REAL(cuIpcGetMemHandle)(out, NOWHERE);

    const struct account *account = accounts[buffer.allocator->gpu->ordinal];
    struct handle handle = {.mark = MARK,
                            .needs_primary = buffer.mapped_in != NULL,
                            .gpu = account->uuid,
                            .size = buffer.size,
                            .exporter = account->key};
    int rc = ticket_page_ensure(buffer.allocator->pool, &err);
    if (rc == 0)
        rc = shares_ticket(buffer.allocator->pool, buffer.address, &handle.ticket, &err);
    if (rc == GPUPOOL_E_INVALID) /* another thread has freed it */
        return CUDA_ERROR_INVALID_VALUE;
    if (rc == 0)
        memcpy(out, &handle, sizeof(handle));
    return result_of(rc, &err);
}

/* ---- Opening ---- */

static bool find_device(const struct uuid *gpu, CUdevice *out)
{
    CUuuid uuid;

    for (int ordinal = 0; REAL(cuDeviceGet)(out, ordinal) == CUDA_SUCCESS; ordinal++)
        if (REAL(cuDeviceGetUuid_v2)(&uuid, *out) == CUDA_SUCCESS &&
            memcmp(uuid.bytes, gpu->bytes, sizeof(uuid.bytes)) == 0)
            return true;
    return false;
}

/* `device` has the memory. */
static CUresult check_open(const struct handle *handle, CUdevice device, bool *is_from_peer)
{
    const struct account *account = account_get(device);
    CUdevice own;
    int can_reach = 0;

    CUresult result = account ? REAL(cuCtxGetDevice)(&own) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result != CUDA_SUCCESS)
        return result;
    if (account->key == handle->exporter)
        return CUDA_ERROR_INVALID_CONTEXT;
    *is_from_peer = own != device;
    if (*is_from_peer && (REAL(cuDeviceCanAccessPeer)(&can_reach, own, device) != CUDA_SUCCESS || !can_reach))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    return CUDA_SUCCESS;
}

/* On success the caller has a retain of the device's primary context. */
static CUresult reach_primary(CUdevice device)
{
    CUcontext primary;

    CUresult result = REAL(cuDevicePrimaryCtxRetain)(&primary, device);
    if (result != CUDA_SUCCESS)
        return result;
    result = hook_cuCtxEnablePeerAccess(primary, 0);
    if (result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        return CUDA_SUCCESS;
    hook_cuDevicePrimaryCtxRelease_v2(device);
    return result;
}

static int open_ticket(const struct handle *handle, struct buffer *buffer, struct error *err)
{
    struct opened_info opened;
    gpupool *pool;

    int rc = job_connect(&pool, err);
    if (rc != 0)
        return rc;
    pooled_has_begun = true;
    rc = ticket_page_ensure(pool, err);
    if (rc == 0)
        rc = opens_open(pool, &handle->ticket, &opened, err);
    if (rc != 0)
        return rc;

    buffer->address = opened.address;
    buffer->size = max_u64(min_u64(handle->size, opened.size), 1);
    buffer->allocator = opened.allocator;
    buffer->mapped_in = opened.grant.mapping->view.context.handle;
    if (opened.allocator->gpu && buffer_enter(buffer))
        return 0;
    memory_free_unordered(pool, pointer_to(opened.address), ORDER_NONE, err);
    return opened.allocator->gpu ? error_no_heap(err) : error_set(err, GPUPOOL_E_NOT_FOUND, "it names host memory");
}

static CUresult open_pooled(CUdeviceptr *out, const struct handle *handle, unsigned flags)
{
    struct buffer buffer = {.is_opened = true};
    bool is_from_peer = false;
    struct error err;
    CUdevice device;

    CUresult result = check_call();
    if (result != CUDA_SUCCESS || (result = REAL(cuCtxGetCurrent)(&buffer.context)) != CUDA_SUCCESS)
        return result;
    if (!out || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || !find_device(&handle->gpu, &device))
        return CUDA_ERROR_INVALID_VALUE;
    result = check_open(handle, device, &is_from_peer);
    buffer.retains_primary = is_from_peer && handle->needs_primary;
    if (result != CUDA_SUCCESS || (buffer.retains_primary && (result = reach_primary(device)) != CUDA_SUCCESS))
        return result;

    int rc = open_ticket(handle, &buffer, &err);
    if (rc == 0)
        *out = buffer.address;
    else if (buffer.retains_primary)
        hook_cuDevicePrimaryCtxRelease_v2(device);
    return result_of(rc, &err);
}

static CUresult open_any(cuIpcOpenMemHandle_call *call, CUdeviceptr *out, CUipcMemHandle bytes, unsigned flags)
{
    struct handle handle;

    memcpy(&handle, &bytes, sizeof(handle));
    if (memcmp(handle.mark, MARK, sizeof(MARK)) != 0 || !is_counting())
        return call(out, bytes, flags);
    return open_pooled(out, &handle, flags);
}

CUresult hook_cuIpcOpenMemHandle(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags)
{
    return open_any(REAL(cuIpcOpenMemHandle), out, handle, flags);
}

CUresult hook_cuIpcOpenMemHandle_v2(CUdeviceptr *out, CUipcMemHandle handle, unsigned flags)
{
    return open_any(REAL(cuIpcOpenMemHandle_v2), out, handle, flags);
}

CUresult hook_cuIpcCloseMemHandle(CUdeviceptr address)
{
    return pooled_has(address) ? pooled_close(address) : REAL(cuIpcCloseMemHandle)(address);
}
