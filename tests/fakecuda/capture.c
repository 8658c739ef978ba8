#include "tests/fakecuda/capture.h"

#include <stdlib.h>

#include "tests/fakecuda/graph.h"

struct capture {
    uint64_t id, thread;
    CUstreamCaptureMode mode;
    bool spoilt;
    struct stream *origin; /* the head of the list of its streams */
    struct graph *graph;
    CUgraphNode last_node; /* the list that cuStreamGetCaptureInfo lends out */
    struct capture *next;
};

static struct capture *captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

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

struct graph *capture_graph(const struct capture *capture)
{
    return capture->graph;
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
    capture->graph = graph_new();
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
    *out = as_pointer(end_capture(capture)->handle);
    return CUDA_SUCCESS;
}

static CUresult find_status(CUstream handle, CUstreamCaptureStatus *status, struct stream **out)
{
    REQUIRE(status, CUDA_ERROR_INVALID_VALUE);
    TRY(stream_find(handle, out));
    REQUIRE(!blocking_capture(*out), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    const struct capture *capture = (*out)->capture;
    if (!capture)
        *status = CU_STREAM_CAPTURE_STATUS_NONE;
    else
        *status = capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    return find_status(handle, status, &stream);
}

/* A graph is one chain here, so the next node depends on the last. */
static CUresult describe(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                         const CUgraphNode **dependencies, const void **edges, size_t *count)
{
    static const uint64_t plain_edge;
    struct stream *stream = NULL;
    TRY(find_status(handle, status, &stream));
    if (*status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
        return CUDA_SUCCESS;
    struct capture *capture = stream->capture;
    capture->last_node = (CUgraphNode)capture->graph->last;
    if (id)
        *id = capture->id;
    if (graph)
        *graph = as_pointer(capture->graph->handle);
    if (dependencies)
        *dependencies = &capture->last_node;
    if (edges)
        *edges = &plain_edge;
    if (count)
        *count = capture->last_node ? 1 : 0;
    return CUDA_SUCCESS;
}

EXPORT(cuStreamGetCaptureInfo_v3, CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
       const CUgraphNode **dependencies, const void **edges, size_t *count)
{
    ENTER(NEEDS_INIT);
    return describe(handle, status, id, graph, dependencies, edges, count);
}

EXPORT(cuStreamGetCaptureInfo_v2, CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
       const CUgraphNode **dependencies, size_t *count)
{
    ENTER(NEEDS_INIT);
    return describe(handle, status, id, graph, dependencies, NULL, count);
}

EXPORT(cuStreamGetCaptureInfo, CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id)
{
    return export_cuStreamGetCaptureInfo_v2(handle, status, id, NULL, NULL, NULL);
}

PER_THREAD(cuStreamGetCaptureInfo_ptsz, export_cuStreamGetCaptureInfo(handle, status, id), CUstream handle,
           CUstreamCaptureStatus *status, cuuint64_t *id)
PER_THREAD(cuStreamGetCaptureInfo_v2_ptsz,
           export_cuStreamGetCaptureInfo_v2(handle, status, id, graph, dependencies, count), CUstream handle,
           CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **dependencies,
           size_t *count)
PER_THREAD(cuStreamGetCaptureInfo_v3_ptsz,
           export_cuStreamGetCaptureInfo_v3(handle, status, id, graph, dependencies, edges, count), CUstream handle,
           CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **dependencies,
           const void **edges, size_t *count)
