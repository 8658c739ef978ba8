/* gpupool_cuda_malloc() and gpupool_cuda_free(). Their context is never disconnected: the process's exit ends it. */
#include <gpupool/memory.h>

#include "client/lib/pool/allocator.h"

/* Values of cudaError_t. */
enum {
    CUDA_INVALID_VALUE = 1,
    CUDA_MEMORY_ALLOCATION = 2,
    CUDA_INITIALIZATION = 3,
    CUDA_DEVICES_UNAVAILABLE = 46,
    CUDA_NO_DEVICE = 100,
    CUDA_OPERATING_SYSTEM = 304,
    CUDA_NOT_PERMITTED = 800,
    CUDA_UNKNOWN = 999,
};

static _Atomic(gpupool *) implicit_context;

static int cuda_error(int status)
{
    switch (status) {
    case GPUPOOL_OK:
        return 0;
    case GPUPOOL_E_INVALID:
        return CUDA_INVALID_VALUE;
    case GPUPOOL_E_NO_MEMORY:
    case GPUPOOL_E_QUOTA:
    case GPUPOOL_E_LIMIT:
        return CUDA_MEMORY_ALLOCATION;
    case GPUPOOL_E_FORKED:
        return CUDA_INITIALIZATION;
    case GPUPOOL_E_NO_DAEMON:
        return CUDA_DEVICES_UNAVAILABLE;
    case GPUPOOL_E_NO_DEVICE:
        return CUDA_NO_DEVICE;
    case GPUPOOL_E_SYSTEM:
        return CUDA_OPERATING_SYSTEM;
    case GPUPOOL_E_DENIED:
        return CUDA_NOT_PERMITTED;
    default:
        return CUDA_UNKNOWN;
    }
}

/* Takes no lock, which a fork could leave held. Threads that race both connect, and one of them gives way. */
static int connect_implicitly(gpupool **out)
{
    gpupool *known = implicit_context;

    if (known && !known->forked) {
        *out = known;
        return 0;
    }
    int rc = gpupool_connect(NULL, out);
    if (rc == 0 && !atomic_compare_exchange_strong(&implicit_context, &known, *out)) {
        gpupool_disconnect(*out);
        *out = known;
    }
    return rc;
}

int gpupool_cuda_malloc(void **out, size_t size)
{
    struct error *err = thread_error();
    struct shelf *shelf;
    struct gpu *gpu;
    gpupool *pool;

    if (!out)
        return cuda_error(error_set(err, GPUPOOL_E_INVALID, "the allocation was given no place for its pointer"));
    int rc = gpu_current(&gpu, err);
    if (rc == 0)
        rc = connect_implicitly(&pool);
    if (rc == 0)
        rc = allocator_shelf(allocator_of(pool), gpu->ordinal, &shelf, err);
    if (rc != 0)
        return cuda_error(rc);

    /* Every free on this context waits for all streams, so what the default stream could carve, any stream can. */
    shelf_notice_reset(shelf);
    return cuda_error(gpupool_alloc(pool, gpu->ordinal, size, out));
}

int gpupool_cuda_free(void *ptr)
{
    struct error *err = thread_error();
    gpupool *pool = implicit_context;

    if (!ptr)
        return 0;
    if (!pool)
        return cuda_error(error_set(err, GPUPOOL_E_INVALID, "%p did not come from gpupool_cuda_malloc()", ptr));
    int rc = context_check(pool, err);
    return cuda_error(rc != 0 ? rc : allocator_free(allocator_of(pool), (uintptr_t)ptr, NULL, true, err));
}
