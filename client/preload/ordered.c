/* Stream-ordered allocations, from pools and in graphs. cache.h says how they are counted. */
#include "client/preload/allocations.h"
#include "client/preload/current_context.h"
#include "client/preload/pooled.h"

/* cuda.h has it from 13.0 on. */
enum {
    ALLOCATION_TYPE_MANAGED = 2
};

/* ---- Which pools are on a GPU ---- */

/* Managed memory counts for the current GPU unless it names another, as that of cuMemAllocManaged does. */
static bool device_at(const CUmemLocation *location, CUmemAllocationType type, CUdevice *out)
{
    if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
        return REAL(cuDeviceGet)(out, location->id) == CUDA_SUCCESS;
    return (int)type == ALLOCATION_TYPE_MANAGED &&
           (REAL(cuCtxGetDevice)(out) == CUDA_SUCCESS || REAL(cuDeviceGet)(out, 0) == CUDA_SUCCESS);
}

static CUresult note_pool_on(CUmemoryPool pool, CUdevice device)
{
    return !is_counting() || cache_add_pool(pool, account_get(device)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult note_pool(CUmemoryPool pool, const CUmemLocation *location, CUmemAllocationType type)
{
    CUdevice device;

    return device_at(location, type, &device) ? note_pool_on(pool, device) : CUDA_SUCCESS;
}

CUresult hook_cuMemPoolCreate(CUmemoryPool *out, const CUmemPoolProps *properties)
{
    CUresult result = REAL(cuMemPoolCreate)(out, properties);

    if (result != CUDA_SUCCESS)
        return result;
    result = note_pool(*out, &properties->location, properties->allocType);
    if (result != CUDA_SUCCESS) {
        REAL(cuMemPoolDestroy)(*out);
        *out = NULL;
    }
    return result;
}

CUresult hook_cuMemGetDefaultMemPool(CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
    CUresult result = REAL(cuMemGetDefaultMemPool)(out, location, type);

    return result == CUDA_SUCCESS ? note_pool(*out, location, type) : result;
}

CUresult hook_cuMemGetMemPool(CUmemoryPool *out, CUmemLocation *location, CUmemAllocationType type)
{
    CUresult result = REAL(cuMemGetMemPool)(out, location, type);

    return result == CUDA_SUCCESS ? note_pool(*out, location, type) : result;
}

CUresult hook_cuDeviceGetDefaultMemPool(CUmemoryPool *out, CUdevice device)
{
    CUresult result = REAL(cuDeviceGetDefaultMemPool)(out, device);

    return result == CUDA_SUCCESS ? note_pool_on(*out, device) : result;
}

CUresult hook_cuDeviceGetMemPool(CUmemoryPool *out, CUdevice device)
{
    CUresult result = REAL(cuDeviceGetMemPool)(out, device);

    return result == CUDA_SUCCESS ? note_pool_on(*out, device) : result;
}

CUresult hook_cuMemPoolDestroy(CUmemoryPool pool)
{
    return is_counting() ? cache_destroy_pool(pool) : REAL(cuMemPoolDestroy)(pool);
}

CUresult hook_cuMemPoolTrimTo(CUmemoryPool pool, size_t kept)
{
    CUresult result = REAL(cuMemPoolTrimTo)(pool, kept);

    caches_refresh();
    return result;
}

/* ---- On a stream ---- */

/* A stream may belong to another GPU than the current one. */
static bool device_of(CUstream stream, CUdevice *out)
{
    CUcontext own;
    bool pushed;

    if (REAL(cuStreamGetCtx)(stream, &own) != CUDA_SUCCESS)
        return REAL(cuCtxGetDevice)(out) == CUDA_SUCCESS;
    if (context_enter(own, &pushed) != CUDA_SUCCESS)
        return false;
    bool found = REAL(cuCtxGetDevice)(out) == CUDA_SUCCESS;
    context_leave(pushed);
    return found;
}

/* False if there is nothing to count: the pool is on the host, or the driver will object to the stream. */
static bool find_cache(const CUmemoryPool *given, CUstream stream, struct cache **out)
{
    CUstreamCaptureStatus status;
    CUmemoryPool pool;
    CUdevice device;

    if (!is_counting() || REAL(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS)
        return false;
    if (given) {
        if (!*given || !(*out = cache_find_pool(*given)))
            return false;
    } else {
        if (!device_of(stream, &device) || REAL(cuDeviceGetMemPool)(&pool, device) != CUDA_SUCCESS)
            return false;
        *out = cache_add_pool(pool, account_get(device));
    }
    if (*out && status != CU_STREAM_CAPTURE_STATUS_NONE)
        *out = cache_of_graphs(cache_account(*out));
    return true;
}

/* The arguments of any of the four calls that allocate. */
struct request {
    CUdeviceptr *out;
    size_t size;
    const CUmemoryPool *pool; /* NULL for the stream's own */
    CUstream stream;
    bool per_thread; /* a NULL stream is the thread's, and not the legacy one */
};

static CUstream stream_meant(CUstream stream, bool per_thread)
{
    return !stream && per_thread ? CU_STREAM_PER_THREAD : stream;
}

static CUresult call_driver(struct request request)
{
    if (!request.pool)
        return (request.per_thread ? REAL(cuMemAllocAsync_ptsz) : REAL(cuMemAllocAsync))(request.out, request.size,
                                                                                         request.stream);
    return (request.per_thread ? REAL(cuMemAllocFromPoolAsync_ptsz) : REAL(cuMemAllocFromPoolAsync))(
        request.out, request.size, *request.pool, request.stream);
}

/* It takes cuMemAlloc's memory too. */
static CUresult free_on_stream(CUdeviceptr address, CUstream stream, bool per_thread)
{
    if (pooled_has(address))
        return pooled_free_async(address, stream_meant(stream, per_thread));

    cuMemFreeAsync_call *call = per_thread ? REAL(cuMemFreeAsync_ptsz) : REAL(cuMemFreeAsync);
    struct allocation allocation = free_begin(&pointers, address);

    return free_end(&pointers, &allocation, call(address, stream));
}

static CUresult allocate(struct request request)
{
    struct cache *cache;

    if (request.size == 0 || !find_cache(request.pool, stream_meant(request.stream, request.per_thread), &cache))
        return call_driver(request);

    struct attempt attempt = cache_begin(cache, request.size);
    while (attempt_next(&attempt))
        attempt.result = call_driver(request);
    if (attempt_end_in_cache(&attempt, cache, request.out))
        return attempt.result;
    free_on_stream(*request.out, request.stream, request.per_thread);
    *request.out = 0; /* a program may free whatever is not NULL */
    caches_trim(attempt.account);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult hook_cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream stream)
{
    return allocate((struct request){out, size, NULL, stream, false});
}

CUresult hook_cuMemAllocAsync_ptsz(CUdeviceptr *out, size_t size, CUstream stream)
{
    return allocate((struct request){out, size, NULL, stream, true});
}

CUresult hook_cuMemAllocFromPoolAsync(CUdeviceptr *out, size_t size, CUmemoryPool pool, CUstream stream)
{
    return allocate((struct request){out, size, &pool, stream, false});
}

CUresult hook_cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *out, size_t size, CUmemoryPool pool, CUstream stream)
{
    return allocate((struct request){out, size, &pool, stream, true});
}

CUresult hook_cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    return free_on_stream(address, stream, false);
}

CUresult hook_cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
    return free_on_stream(address, stream, true);
}
