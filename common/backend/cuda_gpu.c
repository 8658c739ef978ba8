/* Streams, events, pinned memory and copies. */
#include <stdlib.h>

#include "common/backend/cuda_driver.h"

/* The body of an operation that is one driver call in a context. */
#define RETURN_IN_SCOPE(enter, context, function, ...)                                                                 \
    struct scope scope;                                                                                                \
    int rc = enter(context, &scope, err);                                                                              \
    return rc != 0 ? rc : scope_leave(&scope, cuda_status(cuda.function(__VA_ARGS__), #function, err))

/* The same for one that frees something. */
#define FREE_IN_SCOPE(context, function, ...)                                                                          \
    struct scope scope;                                                                                                \
    if (scope_enter_to_free(context, &scope))                                                                          \
    scope_leave(&scope, (int)cuda.function(__VA_ARGS__))

static int context_sync(const struct gpu_context *context, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, context, cuCtxSynchronize, );
}

static int free_memory(struct gpu *gpu, uint64_t *out, struct error *err)
{
    struct gpu_context context;
    struct scope scope;
    size_t total;

    int rc = scope_enter_gpu(gpu, &context, &scope, err);
    return rc != 0 ? rc : scope_leave(&scope, CUDA_CALL(err, cuMemGetInfo_v2, out, &total));
}

static CUresult ask_if_capturing(gpupool_stream handle, bool *out)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = cuda.cuStreamIsCapturing(handle, &status);

    /* The legacy stream answers with this error while a blocking stream is being captured. */
    *out = result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
    return *out ? CUDA_SUCCESS : result;
}

static int stream_is_capturing(const struct gpu_stream *stream, bool *out, struct error *err)
{
    struct scope scope;

    *out = false;
    int rc = scope_enter_quickly(&stream->context, &scope, err);
    return rc != 0
               ? rc
               : scope_leave(&scope, cuda_status(ask_if_capturing(stream->handle, out), "cuStreamIsCapturing", err));
}

/* A stream never changes its context, so the answer for the last one is kept. */
static int identify_stream(gpupool_stream handle, struct gpu_stream *out, uint64_t *id, struct error *err)
{
    static _Thread_local struct {
        unsigned long long id;
        struct gpu_context context;
    } last;
    unsigned long long found = 0;
    CUcontext context = NULL;

    int rc = CUDA_CALL(err, cuStreamGetId, handle, &found);
    if (rc == 0 && (last.id != found || last.context.id == 0)) {
        rc = CUDA_CALL(err, cuStreamGetCtx, handle, &context);
        if (rc == 0)
            rc = cuda_describe_context(context, &last.context, err);
    }
    if (rc != 0)
        return rc;
    *id = last.id = found;
    *out = (struct gpu_stream){.context = last.context, .handle = handle};
    return 0;
}

static int stream_inspect(struct gpu *gpu, gpupool_stream handle, struct gpu_stream *out, uint64_t *id, bool *capturing,
                          struct error *err)
{
    struct gpu_context context;
    struct scope scope;

    int rc = cuda_current_context(&context, err);
    bool has_context = context.id != 0;
    if (rc == 0 && !has_context)
        rc = cuda_primary_context(gpu, true, &context, err);
    if (rc == 0)
        rc = scope_enter_quickly(has_context ? &(struct gpu_context){0} : &context, &scope, err);
    if (rc != 0)
        return rc;
    /* In this order, since asking a capturing stream for its id spoils the capture. */
    rc = cuda_status(ask_if_capturing(handle, capturing), "cuStreamIsCapturing", err);
    if (rc == 0 && !*capturing)
        rc = identify_stream(handle, out, id, err);
    return scope_leave(&scope, rc);
}

static int stream_create(const struct gpu_context *context, struct gpu_stream *out, struct error *err)
{
    *out = (struct gpu_stream){.context = *context};
    RETURN_IN_SCOPE(scope_enter, context, cuStreamCreate, (CUstream *)&out->handle, CU_STREAM_NON_BLOCKING);
}

static void stream_destroy(const struct gpu_stream *stream)
{
    FREE_IN_SCOPE(&stream->context, cuStreamDestroy_v2, stream->handle);
}

static int stream_sync(const struct gpu_stream *stream, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, &stream->context, cuStreamSynchronize, stream->handle);
}

static int stream_wait(const struct gpu_stream *stream, const struct gpu_event *event, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter_quickly, &stream->context, cuStreamWaitEvent, stream->handle, event->handle, 0);
}

struct callback {
    void (*fn)(void *arg, bool failed);
    void *arg;
};

static void run_callback(CUstream stream, CUresult status, void *arg)
{
    struct callback callback = *(struct callback *)arg;

    (void)stream;
    free(arg);
    callback.fn(callback.arg, status != CUDA_SUCCESS);
}

/* Not cuLaunchHostFunc, which is skipped after a fault, so that whoever waits for it would wait for good. */
static int stream_callback(const struct gpu_stream *stream, void (*fn)(void *arg, bool failed), void *arg,
                           struct error *err)
{
    struct callback *callback = malloc(sizeof(*callback));
    struct scope scope;

    if (!callback)
        return error_no_heap(err);
    *callback = (struct callback){.fn = fn, .arg = arg};
    int rc = scope_enter_quickly(&stream->context, &scope, err);
    if (rc == 0)
        rc = scope_leave(&scope, CUDA_CALL(err, cuStreamAddCallback, stream->handle, run_callback, callback, 0));
    if (rc != 0)
        free(callback);
    return rc;
}

static void event_destroy(struct gpu_event *event)
{
    if (event->handle) {
        FREE_IN_SCOPE(&event->context, cuEventDestroy_v2, event->handle);
    }
    *event = (struct gpu_event){0};
}

/* An event can be recorded only in the context that made it. */
static int enter_to_record(struct gpu_event *event, const struct gpu_context *context, struct scope *scope,
                           struct error *err)
{
    if (event->context.id != context->id)
        event_destroy(event);
    int rc = scope_enter_quickly(context, scope, err);
    if (rc == 0 && !event->handle) {
        CUevent made = NULL;

        rc = CUDA_CALL(err, cuEventCreate, &made, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
        if (rc == 0)
            *event = (struct gpu_event){.handle = made, .context = *context};
    }
    return rc;
}

static int event_record(struct gpu_event *event, const struct gpu_stream *stream, struct error *err)
{
    struct scope scope;

    int rc = enter_to_record(event, &stream->context, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuEventRecord, event->handle, stream->handle);
    return scope_leave(&scope, rc);
}

static int event_record_all(struct gpu_event *event, const struct gpu_context *context, struct error *err)
{
    struct scope scope;

    if (!cuda.cuCtxRecordEvent)
        return context_sync(context, err);
    int rc = enter_to_record(event, context, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuCtxRecordEvent, context->handle, event->handle);
    return scope_leave(&scope, rc);
}

static int event_check(const struct gpu_event *event, bool wait, bool *done, struct error *err)
{
    struct scope scope;

    *done = !event->handle || context_was_reset(&event->context);
    if (*done)
        return 0;
    int rc = scope_enter(&event->context, &scope, err);
    if (rc != 0)
        return rc;
    CUresult result = wait ? cuda.cuEventSynchronize(event->handle) : cuda.cuEventQuery(event->handle);
    *done = result == CUDA_SUCCESS;
    if (result != CUDA_ERROR_NOT_READY)
        rc = cuda_status(result, wait ? "cuEventSynchronize" : "cuEventQuery", err);
    return scope_leave(&scope, rc);
}

static int event_query(const struct gpu_event *event, bool *done, struct error *err)
{
    return event_check(event, false, done, err);
}

static int event_sync(const struct gpu_event *event, struct error *err)
{
    bool done;

    return event_check(event, true, &done, err);
}

static int pinned_alloc(const struct gpu_context *context, size_t size, void **out, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, context, cuMemHostAlloc, out, size, 0);
}

static void pinned_free(const struct gpu_context *context, void *memory)
{
    FREE_IN_SCOPE(context, cuMemFreeHost, memory);
}

static int pin(const struct gpu_context *context, void *memory, size_t size, bool read_only, struct error *err)
{
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    RETURN_IN_SCOPE(scope_enter, context, cuMemHostRegister_v2, memory, size, flags);
}

static void unpin(const struct gpu_context *context, void *memory)
{
    FREE_IN_SCOPE(context, cuMemHostUnregister, memory);
}

static int copy_to_device(const struct gpu_stream *stream, void *to, const void *from, size_t size, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, &stream->context, cuMemcpyHtoDAsync_v2, (CUdeviceptr)to, from, size, stream->handle);
}

static int copy_to_host(const struct gpu_stream *stream, void *to, const void *from, size_t size, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, &stream->context, cuMemcpyDtoHAsync_v2, to, (CUdeviceptr)from, size, stream->handle);
}

int cuda_clear_slice(struct backing *backing, struct error *err)
{
    uint64_t slice = min_u64(backing->view.size - backing->filled, GIB);
    struct gpu_context context;
    struct scope scope;

    int rc = scope_enter_gpu(backing->view.gpu, &context, &scope, err);
    if (rc != 0)
        return rc;
    /* A memset returns before it has run, even this one. */
    rc = CUDA_CALL(err, cuMemsetD8_v2, (CUdeviceptr)backing->view.base + backing->filled, 0, slice);
    if (rc == 0)
        rc = CUDA_CALL(err, cuStreamSynchronize, NULL);
    if (rc == 0)
        backing->filled += slice;
    else
        cuda.cuCtxSynchronize(); /* the node is about to be unmapped */
    return scope_leave(&scope, rc);
}

const struct gpu_ops cuda_gpu_ops = {
    .primary_context = cuda_primary_context,
    .primary_id = cuda_primary_id,
    .primary_release = cuda_primary_release,
    .current_context = cuda_current_context,
    .working_context = cuda_working_context,
    .context_sync = context_sync,
    .free_memory = free_memory,
    .stream_inspect = stream_inspect,
    .stream_is_capturing = stream_is_capturing,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_sync = stream_sync,
    .stream_wait = stream_wait,
    .stream_callback = stream_callback,
    .event_record = event_record,
    .event_record_all = event_record_all,
    .event_query = event_query,
    .event_sync = event_sync,
    .event_destroy = event_destroy,
    .pinned_alloc = pinned_alloc,
    .pinned_free = pinned_free,
    .pin = pin,
    .unpin = unpin,
    .copy_to_device = copy_to_device,
    .copy_to_host = copy_to_host,
};
