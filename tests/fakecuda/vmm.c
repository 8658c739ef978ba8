/* Virtual memory management: handles, descriptors, reservations and mappings. None of it needs a context. */
#include <stdlib.h>

#include "tests/fakecuda/device.h"
#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/ledger.h"
#include "tests/fakecuda/queue.h"
#include "tests/fakecuda/range.h"

/* Its handle stays its own while it is mapped, since cuMemRetainAllocationHandle can bring that back into use. */
struct allocation {
    struct block *block;
    CUmemAllocationProp properties;
    bool exportable;
    unsigned retains, mappings;
};

static struct handles allocations = HANDLES("allocation handle", 5);

static uint64_t allocation_new(struct block *block, const CUmemAllocationProp *properties, bool exportable)
{
    struct allocation *allocation = zalloc(sizeof(*allocation));
    *allocation = (struct allocation){block, *properties, exportable, .retains = 1};
    return handle_new(&allocations, allocation);
}

static struct allocation *allocation_find(uint64_t handle)
{
    struct allocation *allocation = handle_get(&allocations, handle);
    if (!allocation || allocation->retains > 0)
        return allocation;
    misuse("%p is not a live allocation handle: it is still mapped, but has been released", as_pointer(handle));
    return NULL;
}

static void free_if_unused(struct allocation *allocation, uint64_t handle)
{
    if (allocation->retains > 0 || allocation->mappings > 0)
        return;
    handle_free(&allocations, handle);
    block_release(allocation->block);
    free(allocation);
}

static bool is_granular(uint64_t value)
{
    return value % setting(FAKECUDA_GRANULARITY) == 0;
}

static CUresult check_properties(const CUmemAllocationProp *properties, struct location *out)
{
    REQUIRE(!setting(FAKECUDA_NO_VMM), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(properties && properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->requestedHandleTypes <= CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            CUDA_ERROR_INVALID_VALUE);
    TRY(location_read(&properties->location, out));
    return out->type == LOCATION_HOST && properties->requestedHandleTypes ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out && option <= CU_MEM_ALLOC_GRANULARITY_RECOMMENDED, CUDA_ERROR_INVALID_VALUE);
    struct location location;
    TRY(check_properties(properties, &location));
    *out = setting(FAKECUDA_GRANULARITY);
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *properties,
                     unsigned long long flags)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct location location;
    TRY(check_properties(properties, &location));
    REQUIRE(out && size > 0 && is_granular(size) && flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!properties->allocFlags.gpuDirectRDMACapable || !setting(FAKECUDA_NO_RDMA), CUDA_ERROR_INVALID_VALUE);
    struct block *block = NULL;
    TRY(block_new(location.gpu, size, size, &block));
    block->entry->rdma_capable = properties->allocFlags.gpuDirectRDMACapable;
    *out =
        allocation_new(block, properties, properties->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct allocation *allocation = allocation_find(handle);
    REQUIRE(allocation, CUDA_ERROR_INVALID_VALUE);
    allocation->retains--;
    free_if_unused(allocation, handle);
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *out, void *inside)
{
    ENTER(NEEDS_INIT);
    const struct range *range = ranges_find(&mappings, (uintptr_t)inside);
    REQUIRE(out && range && range->kind == RANGE_MAPPED, CUDA_ERROR_INVALID_VALUE);
    struct allocation *allocation = handle_get(&allocations, range->allocation);
    allocation->retains++;
    *out = range->allocation;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *out, CUmemGenericAllocationHandle handle)
{
    ENTER(NEEDS_INIT);
    const struct allocation *allocation = allocation_find(handle);
    REQUIRE(out && allocation, CUDA_ERROR_INVALID_VALUE);
    *out = allocation->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    const struct allocation *allocation = allocation_find(handle);
    REQUIRE(out && allocation && allocation->exportable, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, CUDA_ERROR_INVALID_VALUE);
    int fd = ledger_export(allocation->block->entry);
    REQUIRE(fd >= 0, CUDA_ERROR_OPERATING_SYSTEM);
    *(int *)out = fd;
    return CUDA_SUCCESS;
}

static CUresult attach(int fd, struct block **out)
{
    struct content_label label;
    REQUIRE(content_read_label(fd, &label), CUDA_ERROR_OPERATING_SYSTEM);
    struct entry *entry = &machine->entries[label.entry];
    REQUIRE(entry->id == label.id && entry->exported, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(entry->on_host || ordinal_of_gpu(entry->gpu) >= 0, CUDA_ERROR_INVALID_DEVICE);
    return block_attach(entry, fd, out);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *out, void *fd, CUmemAllocationHandleType type)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    REQUIRE(!setting(FAKECUDA_NO_VMM), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(out && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_INVALID_VALUE);
    struct block *block = NULL;
    machine_lock();
    CUresult result = attach((int)(intptr_t)fd, &block);
    machine_unlock();
    TRY(result);
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .requestedHandleTypes = type};
    if (block->entry->on_host)
        properties.location.type = (CUmemLocationType)LOCATION_HOST_NUMA;
    else
        properties.location = (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, ordinal_of_gpu(block->entry->gpu)};
    *out = allocation_new(block, &properties, false);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    REQUIRE(!setting(FAKECUDA_NO_VMM), CUDA_ERROR_NOT_SUPPORTED);
    REQUIRE(out && size > 0 && is_granular(size) && is_granular(hint) && (alignment & (alignment - 1)) == 0 &&
                flags == 0,
            CUDA_ERROR_INVALID_VALUE);
    uint64_t least = setting(FAKECUDA_GRANULARITY);
    const struct range *range = range_reserve(RANGE_RESERVED, size, alignment > least ? alignment : least);
    REQUIRE(range, CUDA_ERROR_OUT_OF_MEMORY);
    *out = range->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct range *range = ranges_find_base(&reservations, address, RANGE_RESERVED);
    REQUIRE(range && range->size == size && !ranges_overlap(&mappings, address, size), CUDA_ERROR_INVALID_VALUE);
    range_free(range);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct allocation *allocation = allocation_find(handle);
    REQUIRE(allocation && flags == 0 && is_granular(address) && is_granular(size), CUDA_ERROR_INVALID_VALUE);
    REQUIRE(offset == 0 && size == allocation->block->entry->size, CUDA_ERROR_NOT_SUPPORTED);
    const struct range *reserved = ranges_find(&reservations, address);
    REQUIRE(reserved && reserved->kind == RANGE_RESERVED && size <= reserved->base + reserved->size - address &&
                !ranges_overlap(&mappings, address, size),
            CUDA_ERROR_INVALID_VALUE);

    struct range *range = zalloc(sizeof(*range));
    *range = (struct range){.base = address, .size = size, .kind = RANGE_MAPPED, .block = allocation->block};
    range->block->references++;
    range->allocation = handle;
    allocation->mappings++;
    ranges_add(&mappings, range);
    return CUDA_SUCCESS;
}

/* Whole mappings, with no gap between them. */
static CUresult check_whole_mappings(uint64_t address, uint64_t size)
{
    REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
    while (size > 0) {
        const struct range *range = ranges_find_base(&mappings, address, RANGE_MAPPED);
        REQUIRE(range && range->size <= size, CUDA_ERROR_INVALID_VALUE);
        address += range->size;
        size -= range->size;
    }
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    TRY(check_whole_mappings(address, size));
    if (queue_any_touches(address, size))
        misuse("queued work still uses the %zu bytes at %#llx", size, address);
    for (uint64_t end = address + size; address < end;) {
        struct range *range = ranges_find(&mappings, address);
        struct allocation *allocation = handle_get(&allocations, range->allocation);
        address += range->size;
        allocation->mappings--;
        free_if_unused(allocation, range->allocation);
        range_free(range);
    }
    return CUDA_SUCCESS;
}

static CUresult check_access(const struct range *range, const CUmemAccessDesc *wanted)
{
    return location_check_access(range->block->entry->on_host ? NO_GPU : range->block->entry->gpu, wanted);
}

/* A GPU that is not named keeps the access that it had. A refused call changes nothing. */
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *wanted, size_t count)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    TRY(check_whole_mappings(address, size));
    REQUIRE(wanted && count > 0, CUDA_ERROR_INVALID_VALUE);
    for (uint64_t at = address; at < address + size; at += ranges_find(&mappings, at)->size) {
        for (size_t i = 0; i < count; i++)
            TRY(check_access(ranges_find(&mappings, at), &wanted[i]));
    }
    /* Work that was queued while the memory was out of reach could have run by now, and must not escape its fault. */
    if (!range_is_accessible(address, size, false))
        queue_hurry_all_that_touch(address, size);
    for (uint64_t at = address; at < address + size; at += ranges_find(&mappings, at)->size) {
        for (size_t i = 0; i < count; i++)
            ranges_find(&mappings, at)->access[gpu_of_ordinal(wanted[i].location.id)] = wanted[i].flags;
    }
    return CUDA_SUCCESS;
}
