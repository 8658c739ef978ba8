/* Streams, events, pinned memory and copies. */
#include <stdlib.h>

#include "common/backend/cuda_driver.h"

/* The body of an operation that is one driver call in the GPU's context. */
#define RETURN_IN_SCOPE(enter, function, ...)                                                                          \
    struct scope scope;                                                                                                \
    int rc = enter(gpu, &scope, err);                                                                                  \
    return rc != 0 ? rc : scope_leave(&scope, CUDA_CALL(err, function, __VA_ARGS__))

static int context_sync(struct gpu *gpu, struct error *err)
{
    struct scope scope;

    int rc = scope_enter_if_active(gpu, &scope, err);
    if (rc != 0 || scope.context_id == 0)
        return rc;
    return scope_leave(&scope, cuda_status(cuda.cuCtxSynchronize(), "cuCtxSynchronize", err));
}

static int free_memory(struct gpu *gpu, uint64_t *out, struct error *err)
{
    size_t total;
    RETURN_IN_SCOPE(scope_enter, cuMemGetInfo_v2, out, &total);
}

static int stream_create(struct gpu *gpu, gpupool_stream *out, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, cuStreamCreate, (CUstream *)out, CU_STREAM_NON_BLOCKING);
}

/* Enters the context last seen, unless it has been reset since. */
static bool enter_to_free(struct gpu *gpu, struct scope *scope)
{
    return scope_enter_existing(gpu, atomic_load(&cuda_gpu_of(gpu)->context_id), scope);
}

static void stream_destroy(struct gpu *gpu, gpupool_stream stream)
{
    struct scope scope;

    if (enter_to_free(gpu, &scope))
        scope_leave(&scope, (int)cuda.cuStreamDestroy_v2(stream));
}

static int stream_sync(struct gpu *gpu, gpupool_stream stream, struct error *err)
{
    struct scope scope;

    int rc = scope_enter_if_active(gpu, &scope, err);
    if (rc != 0 || scope.context_id == 0)
        return rc;
    return scope_leave(&scope, CUDA_CALL(err, cuStreamSynchronize, stream));
}

static int stream_id(struct gpu *gpu, gpupool_stream stream, uint64_t *out, struct error *err)
{
    unsigned long long id = 0;
    struct scope scope;

    int rc = scope_enter_quickly(gpu, &scope, err);
    if (rc == 0)
        rc = scope_leave(&scope, CUDA_CALL(err, cuStreamGetId, stream, &id));
    *out = id;
    return rc;
}

static int stream_is_capturing(struct gpu *gpu, gpupool_stream stream, bool *out, struct error *err)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    struct scope scope;

    int rc = scope_enter_quickly(gpu, &scope, err);
    if (rc != 0)
        return rc;
    /* The legacy stream answers with this error while a blocking stream is being captured. */
    CUresult result = cuda.cuStreamIsCapturing(stream, &status);
    *out = result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
    return scope_leave(&scope, *out ? 0 : cuda_status(result, "cuStreamIsCapturing", err));
}

static int stream_wait(struct gpu *gpu, gpupool_stream stream, const struct gpu_event *event, struct error *err)
{
    if (!event->handle || event->context != atomic_load(&cuda_gpu_of(gpu)->context_id))
        return 0;
    RETURN_IN_SCOPE(scope_enter_quickly, cuStreamWaitEvent, stream, event->handle, 0);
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
static int stream_callback(struct gpu *gpu, gpupool_stream stream, void (*fn)(void *arg, bool failed), void *arg,
                           struct error *err)
{
    struct callback *callback = malloc(sizeof(*callback));
    struct scope scope;

    if (!callback)
        return error_no_heap(err);
    *callback = (struct callback){.fn = fn, .arg = arg};
    int rc = scope_enter_quickly(gpu, &scope, err);
    if (rc == 0)
        rc = scope_leave(&scope, CUDA_CALL(err, cuStreamAddCallback, stream, run_callback, callback, 0));
    if (rc != 0)
        free(callback);
    return rc;
}

static int event_record(struct gpu *gpu, struct gpu_event *event, gpupool_stream stream, struct error *err)
{
    struct scope scope;

    int rc = scope_enter_quickly(gpu, &scope, err);
    if (rc != 0)
        return rc;
    if (!event->handle || event->context != scope.context_id) {
        CUevent made = NULL;
        rc = CUDA_CALL(err, cuEventCreate, &made, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
        *event = (struct gpu_event){.handle = rc == 0 ? made : NULL, .context = scope.context_id};
    }
    if (rc == 0)
        rc = CUDA_CALL(err, cuEventRecord, event->handle, stream);
    return scope_leave(&scope, rc);
}

static int event_check(struct gpu *gpu, const struct gpu_event *event, bool wait, bool *done, struct error *err)
{
    CUresult result = CUDA_SUCCESS;
    struct scope scope;

    *done = false;
    int rc = scope_enter_if_active(gpu, &scope, err);
    if (rc != 0)
        return rc;
    if (event->handle && event->context == scope.context_id)
        result = wait ? cuda.cuEventSynchronize(event->handle) : cuda.cuEventQuery(event->handle);
    *done = result == CUDA_SUCCESS;
    if (result != CUDA_ERROR_NOT_READY)
        rc = cuda_status(result, wait ? "cuEventSynchronize" : "cuEventQuery", err);
    return scope_leave(&scope, rc);
}

static int event_query(struct gpu *gpu, const struct gpu_event *event, bool *done, struct error *err)
{
    return event_check(gpu, event, false, done, err);
}

static int event_sync(struct gpu *gpu, const struct gpu_event *event, struct error *err)
{
    bool done;

    return event_check(gpu, event, true, &done, err);
}

static void event_destroy(struct gpu *gpu, struct gpu_event *event)
{
    struct scope scope;

    if (event->handle && scope_enter_existing(gpu, event->context, &scope))
        scope_leave(&scope, (int)cuda.cuEventDestroy_v2(event->handle));
    *event = (struct gpu_event){0};
}

static int pinned_alloc(struct gpu *gpu, size_t size, void **out, struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, cuMemHostAlloc, out, size, 0);
}

static void pinned_free(struct gpu *gpu, void *memory)
{
    struct scope scope;

    if (enter_to_free(gpu, &scope))
        scope_leave(&scope, (int)cuda.cuMemFreeHost(memory));
}

static int pin(struct gpu *gpu, void *memory, size_t size, bool read_only, struct error *err)
{
    unsigned flags = CU_MEMHOSTREGISTER_PORTABLE | (read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0);
    RETURN_IN_SCOPE(scope_enter, cuMemHostRegister_v2, memory, size, flags);
}

static void unpin(struct gpu *gpu, void *memory)
{
    struct scope scope;

    if (enter_to_free(gpu, &scope))
        scope_leave(&scope, (int)cuda.cuMemHostUnregister(memory));
}

static int copy_to_device(struct gpu *gpu, void *to, const void *from, size_t size, gpupool_stream stream,
                          struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, cuMemcpyHtoDAsync_v2, (CUdeviceptr)to, from, size, stream);
}

static int copy_to_host(struct gpu *gpu, void *to, const void *from, size_t size, gpupool_stream stream,
                        struct error *err)
{
    RETURN_IN_SCOPE(scope_enter, cuMemcpyDtoHAsync_v2, to, (CUdeviceptr)from, size, stream);
}

int cuda_clear_slice(struct backing *backing, struct error *err)
{
    uint64_t slice = min_u64(backing->view.size - backing->filled, GIB);
    struct scope scope;

    int rc = scope_enter(backing->view.gpu, &scope, err);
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
    .context_id = cuda_context_id,
    .context_sync = context_sync,
    .context_release = cuda_context_release,
    .free_memory = free_memory,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_sync = stream_sync,
    .stream_id = stream_id,
    .stream_is_capturing = stream_is_capturing,
    .stream_wait = stream_wait,
    .stream_callback = stream_callback,
    .event_record = event_record,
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
