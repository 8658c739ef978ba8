/* Fills and copies. Each returns as early as the driver's documentation allows. */
#include <string.h>

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/range.h"

/* How much of a pageable upload is still on its way when the plain call returns. */
#define STAGED_TAIL (UINT64_C(1) << 20)

static CUresult fill(CUdeviceptr to, unsigned char value, size_t size, CUstream handle)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    if (size == 0)
        return CUDA_SUCCESS;
    bool on_host = !ranges_find(&mappings, to) && range_is_pinned(as_pointer(to), size);
    REQUIRE(on_host || range_is_accessible(to, size, true), CUDA_ERROR_INVALID_VALUE);
    if (!on_host && !range_allows_kernel(ranges_find(&mappings, to), stream->queue->context, true))
        misuse("the memory at %#llx is on another GPU than the stream, which has no access to it", to);
    struct operation operation = {.kind = OPERATION_FILL, .to = to, .value = value, .size = size, .on_host = on_host};
    return stream_submit(stream, &operation, NULL);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return fill(to, value, size, NULL);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    return fill(to, value, size, handle);
}

static bool is_host_memory(const void *address)
{
    return address && !ranges_find(&reservations, (uintptr_t)address);
}

static CUresult upload(CUdeviceptr to, const void *from, size_t size, CUstream handle, bool staged)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    if (size == 0)
        return CUDA_SUCCESS;
    REQUIRE(is_host_memory(from) && range_is_accessible(to, size, true), CUDA_ERROR_INVALID_VALUE);
    struct operation operation = {.kind = OPERATION_UPLOAD, .to = to, .size = size};
    if (!staged || stream->capture) {
        operation.from = (uintptr_t)from;
        return stream_submit(stream, &operation, NULL);
    }
    operation.data_size = size;
    return stream_submit(stream, &operation, from);
}

static CUresult finish(CUstream handle)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    return stream_finish(stream);
}

static CUresult upload_plainly(CUdeviceptr to, const void *from, size_t size)
{
    REQUIRE(size == 0 || (from && range_is_accessible(to, size, true)), CUDA_ERROR_INVALID_VALUE);
    size_t head = range_is_pinned(from, size) ? size : size - smaller(size, STAGED_TAIL);
    TRY(upload(to, from, head, NULL, false));
    TRY(finish(NULL));
    return head == size ? CUDA_SUCCESS : upload(to + head, (const char *)from + head, size - head, NULL, true);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return upload_plainly(to, from, size);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    return upload(to, from, size, handle, !range_is_pinned(from, size));
}

static CUresult download(void *to, CUdeviceptr from, size_t size, CUstream handle, bool wait)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    if (size == 0)
        return CUDA_SUCCESS;
    REQUIRE(is_host_memory(to) && range_is_accessible(from, size, false), CUDA_ERROR_INVALID_VALUE);
    struct operation operation = {.kind = OPERATION_DOWNLOAD, .to = (uintptr_t)to, .from = from, .size = size};
    TRY(stream_submit(stream, &operation, NULL));
    return wait && !stream->capture ? stream_finish(stream) : CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return download(to, from, size, NULL, true);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    return download(to, from, size, handle, !range_is_pinned(to, size));
}

static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    if (size == 0)
        return CUDA_SUCCESS;
    REQUIRE(range_is_accessible(to, size, true) && range_is_accessible(from, size, false), CUDA_ERROR_INVALID_VALUE);
    if (to < from + size && from < to + size)
        misuse("the source and the target of a copy overlap");
    struct operation operation = {.kind = OPERATION_COPY, .to = to, .from = from, .size = size};
    return stream_submit(stream, &operation, NULL);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT);
    return copy(to, from, size, NULL);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    return copy(to, from, size, handle);
}

static bool is_device_memory(CUdeviceptr address)
{
    return ranges_find(&mappings, address) || ranges_find(&reservations, address);
}

static CUresult copy_on_host(void *to, const void *from, size_t size, CUstream handle)
{
    REQUIRE(size == 0 || (to && from), CUDA_ERROR_INVALID_VALUE);
    TRY(finish(handle));
    if (size > 0)
        memmove(to, from, size);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    if (is_device_memory(from))
        return is_device_memory(to) ? copy(to, from, size, NULL) : download(as_pointer(to), from, size, NULL, true);
    if (is_device_memory(to))
        return upload_plainly(to, as_pointer(from), size);
    return copy_on_host(as_pointer(to), as_pointer(from), size, NULL);
}

static CUresult copy_anywhere(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    if (is_device_memory(from) && is_device_memory(to))
        return copy(to, from, size, handle);
    if (is_device_memory(from))
        return download(as_pointer(to), from, size, handle, !range_is_pinned(as_pointer(to), size));
    if (is_device_memory(to))
        return upload(to, as_pointer(from), size, handle, !range_is_pinned(as_pointer(from), size));
    return copy_on_host(as_pointer(to), as_pointer(from), size, handle);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    return copy_anywhere(to, from, size, handle);
}

/* The address of one side of a 2D copy. The fake's arrays hold no bytes. */
static CUresult find_side(CUmemorytype type, const void *host, CUdeviceptr device, CUdeviceptr *out)
{
    REQUIRE(type != CU_MEMORYTYPE_ARRAY, CUDA_ERROR_NOT_SUPPORTED);
    *out = type == CU_MEMORYTYPE_HOST ? (uintptr_t)host : device;
    REQUIRE(type == CU_MEMORYTYPE_UNIFIED || (type == CU_MEMORYTYPE_HOST && is_host_memory(host)) ||
                (type == CU_MEMORYTYPE_DEVICE && is_device_memory(device)),
            CUDA_ERROR_INVALID_VALUE);
    return CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *what, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    CUdeviceptr to = 0, from = 0;
    REQUIRE(what, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(what->srcXInBytes + what->WidthInBytes <= what->srcPitch &&
                what->dstXInBytes + what->WidthInBytes <= what->dstPitch,
            CUDA_ERROR_INVALID_VALUE);
    TRY(find_side(what->dstMemoryType, what->dstHost, what->dstDevice, &to));
    TRY(find_side(what->srcMemoryType, what->srcHost, what->srcDevice, &from));
    for (size_t row = 0; row < what->Height; row++)
        TRY(copy_anywhere(to + (what->dstY + row) * what->dstPitch + what->dstXInBytes,
                          from + (what->srcY + row) * what->srcPitch + what->srcXInBytes, what->WidthInBytes, handle));
    return CUDA_SUCCESS;
}
