#include "tests/fakecuda/graph.h"

#include <stdlib.h>

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/ordered.h"
#include "tests/fakecuda/user_object.h"

static struct handles graphs = HANDLES("graph", 2);
static struct handles runnable_graphs = HANDLES("executable graph", 3);

static struct graph *new_among(struct handles *handles)
{
    struct graph *graph = zalloc(sizeof(*graph));
    graph->handle = handle_new(handles, graph);
    return graph;
}

static void free_among(struct handles *handles, struct graph *graph)
{
    for (struct operation *operation = graph->first, *next; operation; operation = next) {
        struct range *range = graph_range_of(operation);
        if (range) {
            range->nodes--;
            ordered_free_if_unused(range);
        }
        next = operation->next;
        free(operation);
    }
    user_objects_release(graph);
    queue_unref(graph->launched_on);
    handle_free(handles, graph->handle);
    free(graph);
}

static CUresult find_among(const struct handles *handles, const void *handle, struct graph **out)
{
    *out = handle_get(handles, (uintptr_t)handle);
    return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

struct graph *graph_new(void)
{
    return new_among(&graphs);
}

void graph_free(struct graph *graph)
{
    free_among(&graphs, graph);
}

CUresult graph_find(CUgraph handle, struct graph **out)
{
    return find_among(&graphs, handle, out);
}

void graph_add(struct graph *graph, struct operation *operation)
{
    struct range *range = graph_range_of(operation);
    if (range)
        range->nodes++;
    if (graph->first)
        graph->last->next = operation;
    else
        graph->first = operation;
    graph->last = operation;
}

CUresult cuGraphCreate(CUgraph *out, unsigned flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out && flags == 0, CUDA_ERROR_INVALID_VALUE);
    *out = as_pointer(graph_new()->handle);
    return CUDA_SUCCESS;
}

static CUresult instantiate(CUgraph handle, uint64_t flags, struct graph **out)
{
    const uint64_t allowed =
        CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH | CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
    struct graph *graph = NULL;
    TRY(graph_find(handle, &graph));
    REQUIRE((flags & ~allowed) == 0, CUDA_ERROR_INVALID_VALUE);
    *out = new_among(&runnable_graphs);
    (*out)->frees_on_launch = flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    for (const struct operation *operation = graph->first; operation; operation = operation->next)
        graph_add(*out, operation_new(operation, operation->data));
    user_objects_copy(*out, graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *out, CUgraph handle, unsigned long long flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct graph *runnable = NULL;
    TRY(instantiate(handle, flags, &runnable));
    *out = as_pointer(runnable->handle);
    return CUDA_SUCCESS;
}

static CUresult upload(const struct graph *runnable, CUstream handle)
{
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    TRY(capture_forbid(stream));
    return graph_make_room(runnable);
}

CUresult cuGraphInstantiateWithParams(CUgraphExec *out, CUgraph handle, CUDA_GRAPH_INSTANTIATE_PARAMS *how)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out && how, CUDA_ERROR_INVALID_VALUE);
    how->hErrNode_out = NULL;
    how->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    struct graph *runnable = NULL;
    TRY(instantiate(handle, how->flags & ~(uint64_t)CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD, &runnable));
    CUresult result =
        how->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD ? upload(runnable, how->hUploadStream) : CUDA_SUCCESS;
    if (result != CUDA_SUCCESS) {
        free_among(&runnable_graphs, runnable);
        return result;
    }
    how->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
    *out = as_pointer(runnable->handle);
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec runnable, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    struct graph *graph = NULL;
    TRY(find_among(&runnable_graphs, runnable, &graph));
    return upload(graph, handle);
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream handle)
{
    ENTER(NEEDS_CONTEXT);
    struct graph *graph = NULL;
    struct stream *stream = NULL;
    TRY(find_among(&runnable_graphs, runnable, &graph));
    TRY(stream_use(handle, &stream));
    TRY(capture_forbid(stream));
    TRY(graph_prepare_launch(graph, stream));
    for (const struct operation *operation = graph->first; operation; operation = operation->next) {
        if (operation->kind == OPERATION_ALLOCATE)
            ordered_begin_life(graph_range_of(operation));
        else if (operation->kind == OPERATION_FREE)
            ordered_queue_free(graph_range_of(operation), stream);
        else
            TRY(stream_submit(stream, operation, operation->data));
    }
    queue_unref(graph->launched_on);
    graph->launched_on = queue_ref(stream->queue);
    graph->launch_count = stream->queue->submitted;
    return CUDA_SUCCESS;
}

static CUresult destroy(struct handles *handles, const void *handle)
{
    struct graph *graph = NULL;
    TRY(find_among(handles, handle, &graph));
    free_among(handles, graph);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph handle)
{
    ENTER(NEEDS_INIT);
    return destroy(&graphs, handle);
}

CUresult cuGraphExecDestroy(CUgraphExec handle)
{
    ENTER(NEEDS_INIT);
    return destroy(&runnable_graphs, handle);
}
