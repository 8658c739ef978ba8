/*
 * Questions about a pointer. The driver knows only the node, so what concerns the allocation is answered here.
 *
 * It is left to answer the rest: the kind of memory, its GPU, who may reach it, and whether RDMA can. That includes the
 * MAPPING attributes and the block's id, which describe the node as they do the block that small allocations share.
 */
#include "client/preload/current_context.h"
#include "client/preload/pooled.h"
#include "client/preload/pooled_table.h"

/* cuda.h has it from 12.1 on. */
enum {
    CONTEXT_SYNCS_MEMOPS = 0x80
};

/* If it says no, *address is the one to give the driver. */
static bool find(CUdeviceptr *address, struct buffer *out)
{
    if (!pooled_has(*address))
        return false;
    if (buffer_find(*address, out))
        return true;
    *address = NOWHERE;
    return false;
}

CUresult hook_cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
    struct buffer buffer;
    CUdevice device;

    if (!find(&address, &buffer))
        return REAL(cuMemGetAddressRange_v2)(base, size, address);

    CUresult result = REAL(cuCtxGetDevice)(&device);
    if (result == CUDA_SUCCESS && base)
        *base = buffer.address;
    if (result == CUDA_SUCCESS && size)
        *size = buffer.size;
    return result;
}

#define ANSWER(type, value) (memcpy(out, &(type){value}, sizeof(type)), *result = CUDA_SUCCESS, true)

/* False leaves it to the driver. */
static bool answer(const struct buffer *buffer, CUpointer_attribute attribute, void *out, CUresult *result)
{
    if (!out)
        return false;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        return ANSWER(uintptr_t, (uintptr_t)buffer->context);
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        return ANSWER(unsigned, buffer->syncs_memops);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        return ANSWER(uint64_t, buffer->id);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
        return ANSWER(unsigned, !buffer->is_opened);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        return ANSWER(CUdeviceptr, buffer->address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        return ANSWER(size_t, buffer->size);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
        /* None. No header says how wide the answer is, so the driver writes that of an unknown address. */
        *result = REAL(cuPointerGetAttributes)(1, &attribute, &out, NOWHERE);
        return true;
    default:
        return false;
    }
}

CUresult hook_cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct buffer buffer;
    CUresult result;

    if (find(&address, &buffer) && answer(&buffer, attribute, out, &result))
        return result;
    return REAL(cuPointerGetAttribute)(out, attribute, address);
}

CUresult hook_cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out, CUdeviceptr address)
{
    CUresult result = CUDA_SUCCESS;
    struct buffer buffer;

    if (count == 0 || !attributes || !out || !find(&address, &buffer))
        return REAL(cuPointerGetAttributes)(count, attributes, out, address);
    for (unsigned i = 0; i < count && result == CUDA_SUCCESS; i++)
        if (!answer(&buffer, attributes[i], out[i], &result))
            result = REAL(cuPointerGetAttributes)(1, &attributes[i], &out[i], address);
    return result;
}

static CUresult sync_memops_in(CUcontext context)
{
    unsigned flags = 0;
    bool pushed;

    CUresult result = context_enter(context, &pushed);
    if (result != CUDA_SUCCESS)
        return result;
    result = REAL(cuCtxGetFlags)(&flags);
    if (result == CUDA_SUCCESS && !(flags & CONTEXT_SYNCS_MEMOPS))
        result = REAL(cuCtxSetFlags)(flags | CONTEXT_SYNCS_MEMOPS);
    context_leave(pushed);
    return result == CUDA_ERROR_NOT_FOUND ? CUDA_ERROR_NOT_SUPPORTED : result;
}

/*
 * RDMA libraries set SYNC_MEMOPS, and give up if they cannot. It is set for the whole node, or for the whole context
 * since the driver refuses it for VMM memory. Other allocations may need it too, so neither is ever cleared.
 */
CUresult hook_cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    struct buffer buffer;

    if (!find(&address, &buffer) || !value || attribute != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        return REAL(cuPointerSetAttribute)(value, attribute, address);

    bool syncs = *(const unsigned *)value != 0;
    CUresult result = syncs ? REAL(cuPointerSetAttribute)(value, attribute, address) : CUDA_SUCCESS;
    if (result == CUDA_ERROR_NOT_SUPPORTED)
        result = sync_memops_in(buffer.context);
    if (result == CUDA_SUCCESS)
        buffer_set_syncs_memops(address, syncs);
    return result;
}
