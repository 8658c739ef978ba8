/* Graphs that a program builds node by node. Those that it captures come through ordered.c. */
#include "client/preload/allocations.h"

/* The arguments of any of the calls that add a node. */
struct addition {
    enum call_index call;
    CUgraphNode *out;
    CUgraph graph;
    const CUgraphNode *after;
    const void *edges;
    size_t n_after;
    void *parameters;
};

static CUresult call_driver(const struct addition *node)
{
    if (node->call == CALL_cuGraphAddMemAllocNode)
        return REAL(cuGraphAddMemAllocNode)(node->out, node->graph, node->after, node->n_after, node->parameters);
    if (node->call == CALL_cuGraphAddNode)
        return REAL(cuGraphAddNode)(node->out, node->graph, node->after, node->n_after, node->parameters);
    return REAL(cuGraphAddNode_v2)(node->out, node->graph, node->after, node->edges, node->n_after, node->parameters);
}

static CUresult add_allocation(const struct addition *node, const CUDA_MEM_ALLOC_NODE_PARAMS *parameters)
{
    CUdevice device;

    if (!is_counting() || !parameters || parameters->bytesize == 0 ||
        parameters->poolProps.location.type != CU_MEM_LOCATION_TYPE_DEVICE ||
        REAL(cuDeviceGet)(&device, parameters->poolProps.location.id) != CUDA_SUCCESS)
        return call_driver(node);

    struct cache *cache = cache_of_graphs(account_get(device));
    struct attempt attempt = cache_begin(cache, parameters->bytesize);
    while (attempt_next(&attempt))
        attempt.result = call_driver(node);
    attempt_end_in_cache(&attempt, cache, &parameters->dptr);
    return attempt.result;
}

static CUresult add_any(const struct addition *node)
{
    const struct graph_node_parameters *parameters = node->parameters;

    if (parameters && parameters->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        return add_allocation(node, &parameters->alloc);
    if (!parameters || parameters->type != CU_GRAPH_NODE_TYPE_MEM_FREE)
        return call_driver(node);

    struct allocation allocation = free_begin(&pointers, parameters->freed);
    return free_end(&pointers, &allocation, call_driver(node));
}

CUresult hook_cuGraphAddMemAllocNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after,
                                     CUDA_MEM_ALLOC_NODE_PARAMS *parameters)
{
    return add_allocation(&(struct addition){CALL_cuGraphAddMemAllocNode, out, graph, after, NULL, n_after, parameters},
                          parameters);
}

CUresult hook_cuGraphAddMemFreeNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after,
                                    CUdeviceptr address)
{
    struct allocation allocation = free_begin(&pointers, address);

    return free_end(&pointers, &allocation, REAL(cuGraphAddMemFreeNode)(out, graph, after, n_after, address));
}

CUresult hook_cuGraphAddNode(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after,
                             struct graph_node_parameters *parameters)
{
    return add_any(&(struct addition){CALL_cuGraphAddNode, out, graph, after, NULL, n_after, parameters});
}

CUresult hook_cuGraphAddNode_v2(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, const void *edges,
                                size_t n_after, struct graph_node_parameters *parameters)
{
    return add_any(&(struct addition){CALL_cuGraphAddNode_v2, out, graph, after, edges, n_after, parameters});
}

CUresult hook_cuDeviceGraphMemTrim(CUdevice device)
{
    CUresult result = REAL(cuDeviceGraphMemTrim)(device);

    if (result == CUDA_SUCCESS && is_counting() && account_find(device))
        cache_note_graph_trim(account_find(device));
    return result;
}
