/* cuMemAlloc and its kin: memory that belongs to a context. */
#include "client/preload/allocations.h"
#include "client/preload/pooled.h"

enum {
    USUAL_PITCH_ALIGNMENT = 512
};

struct address_table pointers;

CUresult hook_cuMemAlloc_v2(CUdeviceptr *out, size_t size)
{
    struct current current;
    CUresult result;

    if (!current_find(&current))
        return REAL(cuMemAlloc_v2)(out, size);
    if (job_uses_pool && pooled_alloc(current.account, out, size, &result))
        return result;

    struct attempt attempt = {.account = current.account, .bytes = size_in_driver(size)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuMemAlloc_v2)(out, size);
    if (attempt.result == CUDA_SUCCESS)
        attempt_remember(&attempt, &pointers, *out, current.context);
    return attempt.result;
}

/* It counts in full, for the GPU that is current, wherever its pages are. */
CUresult hook_cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags)
{
    struct current current;

    if (!current_find(&current))
        return REAL(cuMemAllocManaged)(out, size, flags);

    struct attempt attempt = {.account = current.account, .bytes = size_in_driver(size)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuMemAllocManaged)(out, size, flags);
    if (attempt.result == CUDA_SUCCESS)
        attempt_remember(&attempt, &pointers, *out, current.context);
    return attempt.result;
}

static uint64_t size_of_rows(uint64_t pitch, uint64_t height)
{
    uint64_t size;

    return size_in_driver(__builtin_mul_overflow(pitch, height, &size) ? MAX_COUNT : size);
}

CUresult hook_cuMemAllocPitch_v2(CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element_size)
{
    struct current current;
    CUresult result;

    if (!current_find(&current))
        return REAL(cuMemAllocPitch_v2)(out, pitch, width, height, element_size);
    if (job_uses_pool &&
        pooled_alloc_rows(current.account, out, pitch, (struct rows){width, height, element_size}, &result))
        return result;

    uint64_t likely_pitch = round_up(min_u64(width, MAX_COUNT), USUAL_PITCH_ALIGNMENT);
    struct attempt attempt = {.account = current.account, .bytes = size_of_rows(likely_pitch, height)};
    while (attempt_next(&attempt))
        attempt.result = REAL(cuMemAllocPitch_v2)(out, pitch, width, height, element_size);
    if (attempt.result != CUDA_SUCCESS)
        return attempt.result;

    uint64_t bytes = size_of_rows(*pitch, height);
    if (!account_take(attempt.account, excess(bytes, attempt.bytes))) {
        REAL(cuMemFree_v2)(*out);
        *out = 0;
        account_give_back(attempt.account, attempt.bytes);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    account_give_back(attempt.account, excess(attempt.bytes, bytes));
    attempt.bytes = bytes;
    attempt_remember(&attempt, &pointers, *out, current.context);
    return CUDA_SUCCESS;
}

/* It takes stream-ordered and graph allocations too. */
CUresult hook_cuMemFree_v2(CUdeviceptr address)
{
    if (pooled_has(address))
        return pooled_free(address);

    struct allocation allocation = free_begin(&pointers, address);
    return free_end(&pointers, &allocation, REAL(cuMemFree_v2)(address));
}
