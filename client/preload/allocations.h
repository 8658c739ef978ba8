/* What each live allocation was counted as, so that its free gives back the same. */
#pragma once

#include "client/preload/address_table.h"
#include "client/preload/cache.h"
#include "client/preload/charge.h"

extern struct address_table pointers, arrays;

/* The calling thread's context. */
struct current {
    CUcontext context;
    struct account *account; /* see struct attempt */
};

/* False if there is nothing to count: outside a job, or without a context, which the driver will object to. */
static inline bool current_find(struct current *out)
{
    CUdevice device;

    if (!is_counting() || REAL(cuCtxGetDevice)(&device) != CUDA_SUCCESS ||
        REAL(cuCtxGetCurrent)(&out->context) != CUDA_SUCCESS)
        return false;
    out->account = account_get(device);
    return true;
}

static inline void allocation_end(const struct allocation *allocation)
{
    if (allocation->kind == OF_CACHE)
        cache_note_free(allocation->owner, allocation->bytes);
    else
        account_give_back(accounts[allocation->device], allocation->bytes);
}

static inline void allocation_remember(struct address_table *table, struct allocation allocation)
{
    if (address_table_put(table, &allocation))
        allocation_end(&allocation);
}

/* For an attempt that has succeeded in this context. */
static inline void attempt_remember(const struct attempt *attempt, struct address_table *table, uint64_t address,
                                    CUcontext context)
{
    allocation_remember(table, (struct allocation){.address = address,
                                                   .owner = context,
                                                   .bytes = attempt->bytes,
                                                   .device = (uint64_t)attempt->account->device,
                                                   .kind = OF_CONTEXT});
}

/* For any attempt that cache_begin() gave. Returns what cache_end() does. */
static inline bool attempt_end_in_cache(const struct attempt *attempt, struct cache *cache, const CUdeviceptr *address)
{
    bool fits = cache_end(cache, attempt);

    if (attempt->result == CUDA_SUCCESS)
        allocation_remember(
            &pointers,
            (struct allocation){.address = *address, .owner = cache, .bytes = attempt->size, .kind = OF_CACHE});
    return fits;
}

/*
 * A free has two halves, around the driver's call. The address leaves the table first, since another thread may be
 * given it as soon as the driver has it. Its bytes are given back last, since that call may wait for the GPU.
 */
static inline struct allocation free_begin(struct address_table *table, uint64_t address)
{
    struct allocation allocation = {0};

    if (is_counting())
        address_table_take(table, address, &allocation);
    return allocation;
}

/* Returns the result. */
static inline CUresult free_end(struct address_table *table, const struct allocation *allocation, CUresult result)
{
    if (allocation->address != 0 && result == CUDA_SUCCESS)
        allocation_end(allocation);
    else if (allocation->address != 0)
        allocation_remember(table, *allocation);
    return result;
}
