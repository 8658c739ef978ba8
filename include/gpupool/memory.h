/*
 * Allocation. The daemon lends a context whole driver allocations, called leases, and the library carves allocations
 * out of them, so a call makes no system call while a lease has room. No call changes the thread's current CUDA
 * context, and threads may free each other's allocations.
 *
 * Graph captures. Allocating, freeing or sharing on a capturing stream gives GPUPOOL_E_INVALID, and the capture goes
 * on. With VMM, other streams can allocate and free meanwhile. Memory that is freed on the default stream while a
 * blocking stream is being captured goes back to the daemon only in one of the calls below.
 *
 * IPC handles. Unmapping one waits for the whole CUDA context, so an empty lease or an unused mapping is kept until one
 * of these calls, which like cudaFree do not belong in a capture:
 *
 * - gpupool_trim() or gpupool_cuda_free();
 * - an allocation on the default stream that needs a new lease;
 * - an allocation on the default stream, or an open, once the daemon has asked for the memory;
 * - an allocation that would fail otherwise, or would grow a pool of which over half, and 256 MiB, is being kept.
 *
 * Without a daemon. Memory stays mapped and frees work, while allocations and tickets give GPUPOOL_E_NO_DAEMON. Once it
 * is back, earlier allocations cannot be shared, and their tickets give GPUPOOL_E_NOT_FOUND.
 */
#ifndef GPUPOOL_MEMORY_H
#define GPUPOOL_MEMORY_H

#include <gpupool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_range {
    void *base;
    size_t size;
    int device;
    uint32_t padding; /* zero */
    uint64_t reserved[3];
} gpupool_range;

/*
 * 256-byte aligned, not cleared, and ordered on the default stream. A size of 0 gives NULL.
 *
 * If the pool is full, the daemon first recalls everyone's empty leases, which can take 5 s if some are being unmapped.
 * The call then waits for up to the context's alloc_timeout_ms, and fails with GPUPOOL_E_NO_MEMORY or GPUPOOL_E_QUOTA.
 */
GPUPOOL_API gpupool_status gpupool_alloc(gpupool *pool, int device, size_t size, void **out);

/*
 * Frees an allocation, or ends one gpupool_open(), after the work queued so far on the default stream. Never blocks.
 * NULL does nothing. A foreign, interior or already freed pointer gives GPUPOOL_E_INVALID and harms nothing.
 *
 * A second free is caught only until the address is reused. A free that is made while another GPU is current comes
 * after the default streams of both.
 */
GPUPOOL_API gpupool_status gpupool_free(gpupool *pool, void *ptr);

/*
 * The same, ordered on `stream`, which may be destroyed right after the call. That stream may reuse a freed range at
 * once; another stream or process only when the work queued before the free has finished.
 */
GPUPOOL_API gpupool_status gpupool_alloc_async(gpupool *pool, int device, size_t size, gpupool_stream stream,
                                               void **out);
GPUPOOL_API gpupool_status gpupool_free_async(gpupool *pool, void *ptr, gpupool_stream stream);

/* The allocation, opened ticket, block or cell that holds this address, or GPUPOOL_E_NOT_FOUND. */
GPUPOOL_API gpupool_status gpupool_find(gpupool *pool, const void *inside, gpupool_range *out);

/* Hands every empty lease and unused mapping back now. Waits for the GPU work that may still use them. */
GPUPOOL_API gpupool_status gpupool_trim(gpupool *pool);

/*
 * *limit is the most that this user may hold on the device. *available estimates what this context could still get,
 * the free room in its own leases included. Either may be NULL.
 */
GPUPOOL_API gpupool_status gpupool_mem_info(gpupool *pool, int device, size_t *available, size_t *limit);

/*
 * Stand-ins for cudaMalloc and cudaFree: they connect at first use, allocate on the current device and return a
 * cudaError_t. Memory is 512-byte aligned. Like cudaFree, the free waits for every stream of every GPU in use.
 *
 * They differ from CUDA's in these ways:
 *
 * - cudaGetLastError does not see their errors. gpupool_last_error() has the reason.
 * - Each frees only what its partner gave, and gpupool_cuda_free(NULL) does not make a CUDA context.
 * - A pointer lies inside a larger mapping, which is what cuMemGetAddressRange and tools that check bounds see. Use
 *   gpupool_find().
 * - cudaIpcGetMemHandle does not take the pointer. Use a ticket, or gpupool_ipc_handle().
 * - cudaMemGetInfo counts the pool's free room as used. Caps and quotas apply.
 * - With VMM, peers can reach the memory without cudaDeviceEnablePeerAccess.
 * - What was allocated in a context from cuCtxCreate is not freed with that context, and is reused only after a call in
 *   such a context.
 */
GPUPOOL_API int gpupool_cuda_malloc(void **out, size_t size);
GPUPOOL_API int gpupool_cuda_free(void *ptr);

#ifdef __cplusplus
}
#endif

#endif
