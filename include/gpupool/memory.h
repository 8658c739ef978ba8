/*
 * Allocation. The library carves allocations out of nodes that it leases from the daemon, so a call makes no system
 * call while a lease has room. No call changes the thread's current CUDA context.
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

/* 256-byte aligned, not cleared, and ordered on the default stream. A size of 0 gives NULL. */
GPUPOOL_API gpupool_status gpupool_alloc(gpupool *pool, int device, size_t size, void **out);

/*
 * Frees an allocation, or ends one gpupool_open(), after the work queued so far on the default stream. Never blocks.
 * NULL does nothing. A foreign, interior or already freed pointer gives GPUPOOL_E_INVALID and harms nothing.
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
 */
GPUPOOL_API int gpupool_cuda_malloc(void **out, size_t size);
GPUPOOL_API int gpupool_cuda_free(void *ptr);

#ifdef __cplusplus
}
#endif

#endif
