#include "tests/fakecuda/stream.h"

#include <stdlib.h>

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/graph.h"
#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/pool.h"
#include "tests/fakecuda/range.h"

enum {
    GREATEST_PRIORITY = -5, /* lower numbers go first */
    LEAST_PRIORITY = 0
};

_Thread_local bool in_per_thread_form;

static struct handles streams = HANDLES("stream", 1);

uint64_t thread_number(void)
{
    static uint64_t last;
    static _Thread_local uint64_t number;
    if (!number)
        number = ++last;
    return number;
}

static struct stream *stream_new(struct context *context, enum queue_kind kind)
{
    static uint64_t last_id;
    struct stream *stream = zalloc(sizeof(*stream));
    stream->queue = queue_new(context, kind);
    stream->id = ++last_id;
    stream->handle = handle_new(&streams, stream);
    return stream;
}

static void stream_free(struct stream *stream)
{
    capture_abandon(stream);
    handle_free(&streams, stream->handle);
    queue_unref(stream->queue);
    free(stream);
}

void stream_free_all_of(struct context *context)
{
    for (size_t i = 0; i < streams.capacity; i++) {
        struct stream *stream = streams.objects[i];
        if (stream && stream->queue->context == context)
            stream_free(stream);
    }
    context->legacy_stream = NULL;
}

static struct stream *per_thread_stream(struct context *context)
{
    for (size_t i = 0; i < streams.capacity; i++) {
        struct stream *stream = streams.objects[i];
        if (stream && stream->thread == thread_number() && stream->queue->context == context)
            return stream;
    }
    struct stream *stream = stream_new(context, QUEUE_BLOCKING);
    stream->thread = thread_number();
    return stream;
}

CUresult stream_find(CUstream handle, struct stream **out)
{
    if ((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD) {
        *out = handle_get(&streams, (uintptr_t)handle);
        return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    }
    struct context *context = context_current();
    TRY(context_check(context));
    if (!context->legacy_stream)
        context->legacy_stream = stream_new(context, QUEUE_LEGACY);
    bool is_own = handle == CU_STREAM_PER_THREAD || (!handle && in_per_thread_form);
    *out = is_own ? per_thread_stream(context) : context->legacy_stream;
    return CUDA_SUCCESS;
}

CUresult stream_use(CUstream handle, struct stream **out)
{
    TRY(stream_find(handle, out));
    TRY(context_check((*out)->queue->context));
    return capture_check_stream(*out);
}

CUresult stream_submit(struct stream *stream, const struct operation *model, const void *data)
{
    if (stream->capture)
        graph_add(capture_graph(stream->capture), operation_new(model, data));
    else
        queue_submit(stream->queue, operation_new(model, data));
    return CUDA_SUCCESS;
}

CUresult stream_finish(struct stream *stream)
{
    TRY(capture_forbid(stream));
    const struct context *context = stream->queue->context;
    queue_finish(stream->queue, queue_mark(stream->queue));
    return context->sticky_error;
}

static CUresult create(CUstream *out, unsigned flags, int priority)
{
    REQUIRE(out && flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = stream_new(context_current(), flags ? QUEUE_NON_BLOCKING : QUEUE_BLOCKING);
    if (priority < LEAST_PRIORITY)
        stream->priority = priority < GREATEST_PRIORITY ? GREATEST_PRIORITY : priority;
    *out = as_pointer(stream->handle);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *out, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    return create(out, flags, LEAST_PRIORITY);
}

CUresult cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority)
{
    ENTER(NEEDS_CONTEXT);
    return create(out, flags, priority);
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    ENTER(NEEDS_CONTEXT);
    if (least)
        *least = LEAST_PRIORITY;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream handle, int *priority)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(priority, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    *priority = stream->priority;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE((uintptr_t)handle > (uintptr_t)CU_STREAM_PER_THREAD, CUDA_ERROR_INVALID_HANDLE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    stream_free(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(stream_finish(stream));
    pools_synchronised();
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(capture_forbid(stream));
    REQUIRE(queue_poll(stream->queue, queue_mark(stream->queue)), CUDA_ERROR_NOT_READY);
    return stream->queue->context->sticky_error;
}

CUresult cuStreamGetId(CUstream handle, unsigned long long *id)
{
    ENTER(NEEDS_INIT);
    REQUIRE(id, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    TRY(capture_forbid(stream));
    *id = stream->id;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    *flags = stream->queue->kind == QUEUE_NON_BLOCKING ? CU_STREAM_NON_BLOCKING : CU_STREAM_DEFAULT;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *out)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    *out = (CUcontext)stream->queue->context;
    return CUDA_SUCCESS;
}

/* The fake has no green contexts. */
EXPORT(cuStreamGetCtx_v2, CUstream handle, CUcontext *out, void **green)
{
    TRY(cuStreamGetCtx(handle, out));
    if (green)
        *green = NULL;
    return CUDA_SUCCESS;
}

PER_THREAD(cuStreamGetCtx_v2_ptsz, export_cuStreamGetCtx_v2(handle, out, green), CUstream handle, CUcontext *out,
           void **green)

EXPORT(cuStreamGetDevice, CUstream handle, CUdevice *out)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    TRY(capture_forbid(stream));
    *out = stream->queue->context->ordinal;
    return CUDA_SUCCESS;
}

PER_THREAD(cuStreamGetDevice_ptsz, export_cuStreamGetDevice(handle, out), CUstream handle, CUdevice *out)

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(function, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    struct operation call = {.kind = OPERATION_HOST_FUNCTION, .function = function, .argument = argument};
    return stream_submit(stream, &call, NULL);
}

CUresult cuStreamAddCallback(CUstream handle, CUstreamCallback callback, void *argument, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(callback && flags == 0, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(capture_forbid(stream));
    struct operation call = {.kind = OPERATION_CALLBACK, .callback = callback, .argument = argument};
    call.callback_stream = handle;
    return stream_submit(stream, &call, NULL);
}

static CUresult submit_on_value(CUstream handle, struct operation *model)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    model->size = sizeof(uint32_t);
    REQUIRE(model->to % model->size == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(range_is_pinned(as_pointer(model->to), model->size) ||
                range_is_accessible(model->to, model->size, model->kind == OPERATION_WRITE_VALUE),
            CUDA_ERROR_INVALID_VALUE);
    return stream_submit(stream, model, NULL);
}

CUresult cuStreamWaitValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= CU_STREAM_WAIT_VALUE_NOR, CUDA_ERROR_INVALID_VALUE);
    struct operation wait = {.kind = OPERATION_WAIT_VALUE, .to = address, .value = value, .comparison = flags};
    return submit_on_value(handle, &wait);
}

CUresult cuStreamWriteValue32_v2(CUstream handle, CUdeviceptr address, cuuint32_t value, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags <= CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER, CUDA_ERROR_INVALID_VALUE);
    struct operation write = {.kind = OPERATION_WRITE_VALUE, .to = address, .value = value};
    return submit_on_value(handle, &write);
}
