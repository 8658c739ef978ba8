/* Fills and copies. Each returns as early as the driver's documentation allows. */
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
    REQUIRE(range_is_accessible(to, size, true), CUDA_ERROR_INVALID_VALUE);
    if (!range_allows_kernel(ranges_find(&mappings, to), stream->queue->context, true))
        misuse("the memory at %#llx is on another GPU than the stream, which has no access to it", to);
    struct operation operation = {.kind = OPERATION_FILL, .to = to, .value = value, .size = size};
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

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(size == 0 || (from && range_is_accessible(to, size, true)), CUDA_ERROR_INVALID_VALUE);
    size_t head = range_is_pinned(from, size) ? size : size - smaller(size, STAGED_TAIL);
    TRY(upload(to, from, head, NULL, false));
    TRY(finish(NULL));
    return head == size ? CUDA_SUCCESS : upload(to + head, (const char *)from + head, size - head, NULL, true);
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
