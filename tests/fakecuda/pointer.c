/* What the driver can tell about an address. */
#include <string.h>

#include "tests/fakecuda/context.h"
#include "tests/fakecuda/device.h"
#include "tests/fakecuda/pool.h"
#include "tests/fakecuda/range.h"

#define ANSWER(type, value) (memcpy(out, &(type){value}, sizeof(type)), CUDA_SUCCESS)

static struct range *find(CUdeviceptr address)
{
    struct range *range = ranges_find(&mappings, address);
    return range && !range->is_freed ? range : ranges_find(&pinned, address);
}

static int ordinal_of(const struct range *range)
{
    if (range->block)
        return ordinal_of_gpu(range->block->entry->gpu);
    return range->context ? range->context->ordinal : CU_DEVICE_INVALID;
}

static bool is_managed(const struct range *range)
{
    return range->kind == RANGE_MANAGED || (range->pool && range->pool->is_managed);
}

static bool is_open_to_cpu(const struct range *range)
{
    return range->block ? range->block->content.is_open_to_cpu : range->size > 0;
}

/* An empty range stands for an address that the driver does not know, whose attributes are zero. */
static CUresult describe(const struct range *range, CUdeviceptr address, CUpointer_attribute attribute, void *out)
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    bool on_device = range->block && (!range->block->entry->on_host || is_managed(range));
    bool on_host = range->size > 0 && !on_device;
    /* The range of a VMM mapping is the reservation that it lies in. */
    const struct range *whole = range->kind == RANGE_MAPPED ? ranges_find(&reservations, address) : range;

    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return ANSWER(uintptr_t, (uintptr_t)range->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        return ANSWER(unsigned, on_device *CU_MEMORYTYPE_DEVICE + on_host * CU_MEMORYTYPE_HOST);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        return ANSWER(CUdeviceptr, range->size > 0 ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return ANSWER(uintptr_t, is_open_to_cpu(range) ? address : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        return ANSWER(unsigned, is_managed(range));
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return ANSWER(unsigned, range->syncs_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return ANSWER(uint64_t, range->id);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        return ANSWER(uint64_t, range->pool ? range->pool->handle : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return ANSWER(int, ordinal_of(range));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return ANSWER(unsigned, on_device && range->kind == RANGE_ALLOCATED);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return ANSWER(CUdeviceptr, whole->base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return ANSWER(size_t, whole->size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
        return ANSWER(unsigned, range->size > 0);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        return ANSWER(unsigned, range->kind == RANGE_MAPPED ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
        return ANSWER(unsigned, on_device && range->block->entry->rdma_capable);
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    const struct range *range = find(address);
    REQUIRE(range && (attribute != CU_POINTER_ATTRIBUTE_HOST_POINTER || is_open_to_cpu(range)),
            CUDA_ERROR_INVALID_VALUE);
    return describe(range, address, attribute, out);
}

/* Unlike the call for one attribute, this one accepts any address. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address)
{
    static const struct range unknown;
    ENTER(NEEDS_INIT);
    REQUIRE(count > 0 && attributes && out, CUDA_ERROR_INVALID_VALUE);
    const struct range *range = find(address);
    for (unsigned i = 0; i < count; i++)
        TRY(describe(range ? range : &unknown, address, attributes[i], out[i]));
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    struct range *range = find(address);
    REQUIRE(value && range && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(range->kind != RANGE_MAPPED, CUDA_ERROR_NOT_SUPPORTED);
    range->syncs_memops = *(const unsigned *)value;
    return CUDA_SUCCESS;
}
