#include "tests/fakecuda/memory.h"

#include <inttypes.h>

#include "tests/fakecuda/ledger.h"
#include "tests/fakecuda/ordered.h"

static CUresult new_block(const CUdeviceptr *out, size_t size, struct block **block)
{
    REQUIRE(out && size > 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(size < SIZE_MAX / 2, CUDA_ERROR_OUT_OF_MEMORY);
    return block_new(context_current()->gpu, size, range_charge(size), block);
}

static CUresult allocate(CUdeviceptr *out, size_t size)
{
    struct block *block = NULL;
    struct range *range = NULL;
    TRY(new_block(out, size, &block));
    TRY(range_place(RANGE_ALLOCATED, block, &range));
    range->context = context_current();
    block->entry->rdma_capable = !setting(FAKECUDA_NO_RDMA);
    block->entry->address = *out = range->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *out, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return allocate(out, size);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *out, size_t *pitch, size_t width, size_t height, unsigned element_size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(pitch && width > 0 && height > 0 && (element_size == 4 || element_size == 8 || element_size == 16),
            CUDA_ERROR_INVALID_VALUE);
    REQUIRE(width < SIZE_MAX / 2 && round_up(width, SMALL_ALIGNMENT) <= SIZE_MAX / height, CUDA_ERROR_OUT_OF_MEMORY);
    TRY(allocate(out, round_up(width, SMALL_ALIGNMENT) * height));
    *pitch = round_up(width, SMALL_ALIGNMENT);
    return CUDA_SUCCESS;
}

/* Hardware takes GPU memory only for the pages that a GPU touches. The fake takes it for all of them, at once. */
CUresult cuMemAllocManaged(CUdeviceptr *out, size_t size, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, CUDA_ERROR_INVALID_VALUE);
    struct block *block = NULL;
    TRY(new_block(out, size, &block));
    struct range *range = range_open_to_cpu(RANGE_MANAGED, block);
    range->context = context_current();
    *out = range->base;
    return CUDA_SUCCESS;
}

static void report_importers(const struct range *range)
{
    struct entry *entry = range->block->entry;
    machine_lock();
    entry->owner = 0;
    for (unsigned slot = 0; slot < MAX_PROCESSES; slot++) {
        if (slot == machine_own_slot() || !ledger_is_held_by(entry, slot))
            continue;
        machine->freed_under_importer = true;
        misuse("process %d still has the block of %" PRIu64 " bytes at %#" PRIx64 " open", machine->processes[slot].pid,
               range->size, range->base);
    }
    machine_unlock();
}

void memory_release(struct range *range)
{
    if (range->block->entry->owner)
        report_importers(range);
    range_free(range);
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    if (address == 0)
        return CUDA_SUCCESS;
    struct range *range = range_to_free(address);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    if (range->pool) {
        ordered_free_now(range);
        return CUDA_SUCCESS;
    }
    /* The wait gives up the lock, so another thread may have freed the range since. */
    context_wait_implicitly(range->context);
    range = range_to_free(address);
    REQUIRE(range && !range->pool, CUDA_ERROR_INVALID_VALUE);
    memory_release(range);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    ENTER(NEEDS_CONTEXT);
    int gpu = context_current()->gpu;
    uint64_t size = setting(FAKECUDA_MEMORY_0 + gpu);
    machine_lock();
    ledger_sweep();
    if (available)
        *available = size - smaller(size, machine->used[gpu]);
    machine_unlock();
    if (total)
        *total = size;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr inside)
{
    ENTER(NEEDS_CONTEXT);
    const struct range *range = ranges_find(&mappings, inside);
    REQUIRE(range, CUDA_ERROR_NOT_FOUND);
    if (base)
        *base = range->base;
    if (size)
        *size = range->size;
    return CUDA_SUCCESS;
}
