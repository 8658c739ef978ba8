#include "tests/fakecuda/capture.h"

#include <stdlib.h>

#include "tests/fakecuda/handle.h"

struct graph {
    struct operation *first, *last;
};

struct capture {
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    bool spoilt;
    struct stream *origin; /* the head of the list of its streams */
    struct graph *graph;
    struct capture *next;
};

static struct capture *captures;
static struct handles graphs = HANDLES("graph", 2);
static struct handles runnable_graphs = HANDLES("executable graph", 3);
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static void graph_add(struct graph *graph, struct operation *operation)
{
    if (graph->first)
        graph->last->next = operation;
    else
        graph->first = operation;
    graph->last = operation;
}

static void graph_free(struct graph *graph)
{
    for (struct operation *operation = graph->first, *next; operation; operation = next) {
        next = operation->next;
        free(operation);
    }
    free(graph);
}

static CUresult spoil(struct capture *capture, CUresult error)
{
    capture->spoilt = true;
    return error;
}

static bool forbids_unsafe_calls(const struct capture *capture)
{
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return false;
    return capture->thread == thread_number() ||
           (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUresult capture_check_unsafe_call(void)
{
    CUresult result = CUDA_SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next) {
        if (forbids_unsafe_calls(capture))
            result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

CUresult capture_check_context_wait(const struct context *context)
{
    CUresult result = CUDA_SUCCESS;
    for (struct capture *capture = captures; capture; capture = capture->next) {
        if (capture->origin->queue->context == context)
            result = spoil(capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    return result;
}

/* The capture of a blocking stream that the given stream, if it is the legacy one, would have to wait for. */
static struct capture *blocking_capture(const struct stream *legacy)
{
    if (legacy->queue->kind != QUEUE_LEGACY)
        return NULL;
    for (struct capture *capture = captures; capture; capture = capture->next) {
        for (const struct stream *stream = capture->origin; stream; stream = stream->next_in_capture) {
            if (stream->queue->kind == QUEUE_BLOCKING && stream->queue->context == legacy->queue->context)
                return capture;
        }
    }
    return NULL;
}

CUresult capture_check_stream(const struct stream *stream)
{
    REQUIRE(!stream->capture || !stream->capture->spoilt, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    struct capture *capture = blocking_capture(stream);
    return capture ? spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult capture_forbid(const struct stream *stream)
{
    return stream->capture ? spoil(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) : CUDA_SUCCESS;
}

static struct capture *find_capture(uint64_t id)
{
    struct capture *capture = captures;
    while (capture && capture->id != id)
        capture = capture->next;
    return capture;
}

CUresult capture_check_event(uint64_t capture_id)
{
    struct capture *capture = find_capture(capture_id);
    if (capture)
        capture->spoilt = true;
    return capture_id ? CUDA_ERROR_CAPTURED_EVENT : CUDA_SUCCESS;
}

uint64_t capture_id(const struct capture *capture)
{
    return capture->id;
}

void capture_add(struct capture *capture, struct operation *operation)
{
    graph_add(capture->graph, operation);
}

CUresult capture_join(struct stream *stream, uint64_t capture_id)
{
    struct capture *capture = find_capture(capture_id);
    if (stream->capture && stream->capture != capture)
        return spoil(stream->capture, capture ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    REQUIRE(capture, CUDA_ERROR_CAPTURED_EVENT);
    if (stream->queue->kind == QUEUE_LEGACY)
        return spoil(capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture) {
        stream->capture = capture;
        stream->next_in_capture = capture->origin->next_in_capture;
        capture->origin->next_in_capture = stream;
    }
    return CUDA_SUCCESS;
}

static struct graph *end_capture(struct capture *capture)
{
    for (struct stream *stream = capture->origin; stream; stream = stream->next_in_capture)
        stream->capture = NULL;
    struct capture **link = &captures;
    while (*link != capture)
        link = &(*link)->next;
    *link = capture->next;
    struct graph *graph = capture->graph;
    free(capture);
    return graph;
}

void capture_abandon(struct stream *stream)
{
    if (!stream->capture)
        return;
    struct stream *before = stream->capture->origin;
    if (before == stream) {
        graph_free(end_capture(stream->capture));
        return;
    }
    while (before->next_in_capture != stream)
        before = before->next_in_capture;
    before->next_in_capture = stream->next_in_capture;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    ENTER(NEEDS_INIT);
    REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE);
    CUstreamCaptureMode before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode)
{
    static uint64_t last_id;
    ENTER(NEEDS_CONTEXT);
    REQUIRE(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    REQUIRE(stream->queue->kind != QUEUE_LEGACY, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);

    struct capture *capture = zalloc(sizeof(*capture));
    *capture = (struct capture){.id = ++last_id, .thread = thread_number(), .mode = mode, .origin = stream};
    capture->graph = zalloc(sizeof(*capture->graph));
    capture->next = captures;
    captures = stream->capture = capture;
    stream->next_in_capture = NULL;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *out)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    struct capture *capture = stream->capture;
    REQUIRE(capture, CUDA_ERROR_ILLEGAL_STATE);
    REQUIRE(capture->origin == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture->thread == thread_number(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    if (capture->spoilt) {
        graph_free(end_capture(capture));
        *out = NULL;
        return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    }
    *out = as_pointer(handle_new(&graphs, end_capture(capture)));
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    ENTER(NEEDS_INIT);
    REQUIRE(status, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_find(handle, &stream));
    REQUIRE(!blocking_capture(stream), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (!stream->capture)
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
    else
        *status = stream->capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph handle, unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    const struct graph *graph = handle_get(&graphs, (uintptr_t)handle);
    REQUIRE(out && graph && flags == 0, CUDA_ERROR_INVALID_VALUE);
    struct graph *copy = zalloc(sizeof(*copy));
    for (const struct operation *operation = graph->first; operation; operation = operation->next)
        graph_add(copy, operation_new(operation, operation->data));
    *out = as_pointer(handle_new(&runnable_graphs, copy));
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    const struct graph *graph = handle_get(&runnable_graphs, (uintptr_t)runnable);
    REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(capture_forbid(stream));
    for (const struct operation *operation = graph->first; operation; operation = operation->next)
        TRY(stream_submit(stream, operation, operation->data));
    return CUDA_SUCCESS;
}

static CUresult destroy_graph(struct handles *handles, uint64_t handle)
{
    struct graph *graph = handle_get(handles, handle);
    REQUIRE(graph, CUDA_ERROR_INVALID_VALUE);
    handle_free(handles, handle);
    graph_free(graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle)
{
    ENTER(NEEDS_INIT);
    return destroy_graph(&graphs, (uintptr_t)handle);
}

CUresult cuGraphExecDestroy(CUgraphExec handle)
{
    ENTER(NEEDS_INIT);
    return destroy_graph(&runnable_graphs, (uintptr_t)handle);
}
