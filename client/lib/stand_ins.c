/* gpupool_cuda_malloc() and gpupool_cuda_free(). Their context is never disconnected: the process's exit ends it. */
#include <gpupool/memory.h>

#include "client/lib/find.h"
#include "client/lib/memory.h"
#include "client/lib/pool/free.h"
#include "client/lib/upkeep.h"

/* Every size in this context is a multiple of it, and so every address. Textures need it. */
enum {
    CUDA_ALIGNMENT = 512
};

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
    size_t rounded = size <= HEAP_MAX_SIZE ? round_up(size, CUDA_ALIGNMENT) : size;
    struct error *err = thread_error();
    struct gpu *gpu;
    gpupool *pool;

    if (!out)
        return cuda_error(error_set(err, GPUPOOL_E_INVALID, "the allocation was given no place for its pointer"));
    int rc = gpu_current(&gpu, err);
    if (rc == 0)
        rc = connect_implicitly(&pool);
    return cuda_error(rc != 0 ? rc : memory_alloc_ready(pool, gpu->ordinal, rounded, BARRIER_WHEN_DUE, out, err));
}

int gpupool_cuda_free(void *ptr)
{
    struct error *err = thread_error();
    gpupool *pool = implicit_context;
    struct holding holding;

    /* As from a static object's destructor. The driver cannot be asked any more, and the daemon will see the exit. */
    if (!ptr || gpu_process_is_exiting())
        return 0;
    if (!pool)
        return cuda_error(error_set(err, GPUPOOL_E_INVALID, "%p did not come from gpupool_cuda_malloc()", ptr));
    int rc = context_check(pool, err);
    if (rc == 0)
        rc = holding_find(pool, (uintptr_t)ptr, &holding, err);
    if (rc == 0)
        rc = upkeep_synchronize(pool, err);
    if (rc == 0)
        rc = memory_free_unordered(pool, ptr, barrier_covers(holding.allocator) ? ORDER_NONE : ORDER_ALL, err);
    return cuda_error(rc);
}
