#include "tests/fakecuda/event.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/machine.h"
#include "tests/fakecuda/pool.h"

#define MAGIC UINT64_C(0x746e657665637069)

struct event {
    struct context *context;
    uint64_t handle;
    struct queue *queue; /* where it was last recorded, or NULL */
    uint64_t count;
    uint64_t capture_id;
    struct shared_event *shared; /* its recorder's death leaves it pending for good */
};

struct ipc_event_handle {
    uint64_t magic, exporter, index;
};

static struct handles events = HANDLES("event", 4);

static struct event *event_new(struct shared_event *shared)
{
    struct event *event = zalloc(sizeof(*event));
    *event = (struct event){.context = context_current(), .shared = shared, .handle = handle_new(&events, event)};
    return event;
}

static void event_free(struct event *event)
{
    handle_free(&events, event->handle);
    queue_unref(event->queue);
    free(event);
}

void event_free_all_of(const struct context *context)
{
    for (size_t i = 0; i < events.capacity; i++) {
        struct event *event = events.objects[i];
        if (event && event->context == context)
            event_free(event);
    }
}

static CUresult find_event(CUevent handle, struct event **out)
{
    *out = handle_get(&events, (uintptr_t)handle);
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static struct operation on_shared_event(enum operation_kind kind, struct shared_event *shared, uint32_t record)
{
    return (struct operation){.kind = kind, .to = (uintptr_t)&shared->completed, .on_host = true, .value = record};
}

CUresult cuEventCreate(CUevent *out, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out && flags < 2 * CU_EVENT_INTERPROCESS, CUDA_ERROR_INVALID_VALUE);
    struct shared_event *shared = NULL;
    if (flags & CU_EVENT_INTERPROCESS) {
        REQUIRE(flags & CU_EVENT_DISABLE_TIMING, CUDA_ERROR_INVALID_VALUE);
        unsigned index = machine->shared_event_count++;
        REQUIRE(index < MAX_SHARED_EVENTS, CUDA_ERROR_OUT_OF_MEMORY);
        shared = &machine->shared_events[index];
    }
    *out = as_pointer(event_new(shared)->handle);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent handle)
{
    ENTER(NEEDS_CONTEXT);
    struct event *event = NULL;
    TRY(find_event(handle, &event));
    event_free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle)
{
    ENTER(NEEDS_CONTEXT);
    struct event *event = NULL;
    struct stream *stream = NULL;
    TRY(find_event(handle, &event));
    TRY(stream_use(stream_handle, &stream));
    REQUIRE(event->context == stream->queue->context, CUDA_ERROR_INVALID_HANDLE);
    if (event->shared) {
        TRY(capture_forbid(stream));
        struct operation write = on_shared_event(OPERATION_WRITE_VALUE, event->shared, ++event->shared->recorded);
        return stream_submit(stream, &write, NULL);
    }
    queue_unref(event->queue);
    event->capture_id = stream->capture ? capture_id(stream->capture) : 0;
    event->queue = stream->capture ? NULL : queue_ref(stream->queue);
    event->count = stream->capture ? 0 : queue_mark(stream->queue);
    return CUDA_SUCCESS;
}

enum {
    FIRST_WITH_CONTEXT_EVENTS = 12050
};

CUresult export_cuCtxRecordEvent(CUcontext context_handle, CUevent handle); /* for forms.c */

CUresult export_cuCtxRecordEvent(CUcontext context_handle, CUevent handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    struct event *event = NULL;
    TRY(context_find(context_handle, &context));
    TRY(context_check(context));
    TRY(find_event(handle, &event));
    REQUIRE(event->context == context, CUDA_ERROR_INVALID_HANDLE);
    REQUIRE(!event->shared, CUDA_ERROR_NOT_SUPPORTED);
    TRY(capture_check_context_wait(context));
    queue_unref(event->queue);
    event->capture_id = 0;
    event->queue = queue_after_all_of(context);
    event->count = event->queue->submitted;
    return CUDA_SUCCESS;
}

/* dlsym() calls this to learn the symbol's address. So a driver before 555 lacks the call, as on hardware. */
__attribute__((used)) static __typeof__(&export_cuCtxRecordEvent) find_context_record(void)
{
    pthread_mutex_lock(&driver_lock);
    (void)machine_join();
    bool exists = setting(FAKECUDA_DRIVER_VERSION) >= FIRST_WITH_CONTEXT_EVENTS;
    pthread_mutex_unlock(&driver_lock);
    return exists ? export_cuCtxRecordEvent : NULL;
}

FAKECUDA_API CUresult context_record(CUcontext context, CUevent event) __asm__("cuCtxRecordEvent")
    __attribute__((ifunc("find_context_record")));

CUresult cuEventQuery(CUevent handle)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct event *event = NULL;
    TRY(find_event(handle, &event));
    TRY(capture_check_event(event->capture_id));
    REQUIRE(!event->shared || event->shared->completed >= event->shared->recorded, CUDA_ERROR_NOT_READY);
    REQUIRE(!event->queue || queue_poll(event->queue, event->count), CUDA_ERROR_NOT_READY);
    return event->context->sticky_error;
}

CUresult cuEventSynchronize(CUevent handle)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct event *event = NULL;
    TRY(find_event(handle, &event));
    TRY(capture_check_event(event->capture_id));
    struct context *context = event->context;
    if (event->shared) {
        struct operation wait = on_shared_event(OPERATION_WAIT_VALUE, event->shared, event->shared->recorded);
        struct queue *waiter = queue_new(context, QUEUE_NON_BLOCKING);
        queue_submit(waiter, operation_new(&wait, NULL));
        queue_finish(waiter, waiter->submitted);
        queue_unref(waiter);
    } else if (event->queue) {
        queue_finish(event->queue, event->count);
    }
    pools_synchronised();
    return context->sticky_error;
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    struct event *event = NULL;
    struct stream *stream = NULL;
    TRY(find_event(handle, &event));
    TRY(stream_use(stream_handle, &stream));
    if (event->capture_id || (stream->capture && (event->queue || event->shared)))
        return capture_join(stream, event->capture_id);
    if (event->shared) {
        struct operation wait = on_shared_event(OPERATION_WAIT_VALUE, event->shared, event->shared->recorded);
        return stream_submit(stream, &wait, NULL);
    }
    if (event->queue)
        queue_wait_for(stream->queue, event->queue, event->count);
    return CUDA_SUCCESS;
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *out, CUevent handle)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct event *event = NULL;
    TRY(find_event(handle, &event));
    REQUIRE(event->shared, CUDA_ERROR_INVALID_HANDLE);
    struct ipc_event_handle fields = {MAGIC, machine_self()->serial,
                                      (uint64_t)(event->shared - machine->shared_events)};
    memset(out, 0, sizeof(*out));
    memcpy(out, &fields, sizeof(fields));
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *out, CUipcEventHandle handle)
{
    ENTER(NEEDS_CONTEXT);
    struct ipc_event_handle fields;
    memcpy(&fields, &handle, sizeof(fields));
    REQUIRE(out && fields.magic == MAGIC && fields.index < MAX_SHARED_EVENTS, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(fields.exporter != machine_self()->serial, CUDA_ERROR_INVALID_CONTEXT);
    *out = as_pointer(event_new(&machine->shared_events[fields.index])->handle);
    return CUDA_SUCCESS;
}
