/* The nodes that allocate and free. They take memory at a launch or an upload, which stays reserved until a trim. */
#include <string.h>

#include "tests/fakecuda/device.h"
#include "tests/fakecuda/graph.h"
#include "tests/fakecuda/ordered.h"
#include "tests/fakecuda/pool.h"

/* The start of CUgraphNodeParams, which the headers of 12.0 lack. */
struct node_parameters {
    CUgraphNodeType type;
    int reserved[3];
    union {
        CUDA_MEM_ALLOC_NODE_PARAMS allocation;
        CUdeviceptr freed;
    };
};

struct range *graph_range_of(const struct operation *node)
{
    return node->kind == OPERATION_ALLOCATE || node->kind == OPERATION_FREE ? ranges_find(&mappings, node->to) : NULL;
}

CUresult graph_add_allocation(struct graph *graph, int gpu, uint64_t size, CUdeviceptr *out)
{
    struct range *range = NULL;
    TRY(ordered_new(pool_of_graphs(gpu), size, true, &range));
    graph_add(graph, operation_new(&(struct operation){.kind = OPERATION_ALLOCATE, .to = range->base}, NULL));
    *out = range->base;
    return CUDA_SUCCESS;
}

static bool has_node(const struct graph *graph, enum operation_kind kind, uint64_t address)
{
    const struct operation *node = graph->first;
    while (node && (node->kind != kind || node->to != address))
        node = node->next;
    return node;
}

CUresult graph_add_free(struct graph *graph, uint64_t address)
{
    REQUIRE(ranges_find_base(&mappings, address, RANGE_OF_GRAPH) && !has_node(graph, OPERATION_FREE, address),
            CUDA_ERROR_INVALID_VALUE);
    graph_add(graph, operation_new(&(struct operation){.kind = OPERATION_FREE, .to = address}, NULL));
    return CUDA_SUCCESS;
}

CUresult graph_make_room(const struct graph *graph)
{
    int64_t held[FAKECUDA_GPUS] = {0}, most[FAKECUDA_GPUS] = {0};
    /* A launch begins by freeing what the last one left. */
    for (const struct operation *node = graph->first; node; node = node->next) {
        const struct range *range = graph_range_of(node);
        if (node->kind == OPERATION_ALLOCATE && !range->is_freed)
            held[range->pool->location.gpu] -= (int64_t)ordered_charge(range);
    }
    for (const struct operation *node = graph->first; node; node = node->next) {
        const struct range *range = graph_range_of(node);
        if (!range)
            continue;
        int gpu = range->pool->location.gpu;
        held[gpu] += (node->kind == OPERATION_ALLOCATE ? 1 : -1) * (int64_t)ordered_charge(range);
        if (held[gpu] > most[gpu])
            most[gpu] = held[gpu];
    }
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++)
        TRY(pool_make_room(pool_of_graphs(gpu), (uint64_t)most[gpu]));
    return CUDA_SUCCESS;
}

CUresult graph_prepare_launch(const struct graph *graph, struct stream *stream)
{
    for (const struct operation *node = graph->first; node; node = node->next) {
        if (node->kind == OPERATION_ALLOCATE)
            REQUIRE(graph_range_of(node)->is_freed || graph->frees_on_launch, CUDA_ERROR_INVALID_VALUE);
        else if (node->kind == OPERATION_FREE)
            REQUIRE(!graph_range_of(node)->is_freed || has_node(graph, OPERATION_ALLOCATE, node->to),
                    CUDA_ERROR_INVALID_VALUE);
    }
    TRY(graph_make_room(graph));
    for (const struct operation *node = graph->first; node; node = node->next) {
        if (node->kind == OPERATION_ALLOCATE && !graph_range_of(node)->is_freed)
            ordered_queue_free(graph_range_of(node), stream);
    }
    return CUDA_SUCCESS;
}

static CUresult add_allocation(struct graph *graph, CUDA_MEM_ALLOC_NODE_PARAMS *wanted)
{
    struct location location;
    REQUIRE(wanted->bytesize > 0 && wanted->poolProps.allocType == CU_MEM_ALLOCATION_TYPE_PINNED,
            CUDA_ERROR_INVALID_VALUE);
    TRY(location_read(&wanted->poolProps.location, &location));
    REQUIRE(location.gpu != NO_GPU && !wanted->poolProps.handleTypes, CUDA_ERROR_NOT_SUPPORTED);
    return graph_add_allocation(graph, location.gpu, wanted->bytesize, &wanted->dptr);
}

/* A node's handle is its operation. */
static CUresult add_node(CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies, size_t count,
                         struct node_parameters *wanted)
{
    struct graph *graph = NULL;
    TRY(graph_find(handle, &graph));
    REQUIRE(out && wanted && (dependencies || count == 0), CUDA_ERROR_INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        const struct operation *node = graph->first;
        while (node && (const void *)node != dependencies[i])
            node = node->next;
        REQUIRE(node, CUDA_ERROR_INVALID_VALUE);
    }
    if (wanted->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        TRY(add_allocation(graph, &wanted->allocation));
    else if (wanted->type == CU_GRAPH_NODE_TYPE_MEM_FREE)
        TRY(graph_add_free(graph, wanted->freed));
    else
        return CUDA_ERROR_NOT_SUPPORTED;
    *out = (CUgraphNode)graph->last;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies, size_t count,
                                CUDA_MEM_ALLOC_NODE_PARAMS *allocation)
{
    ENTER(NEEDS_INIT);
    REQUIRE(allocation, CUDA_ERROR_INVALID_VALUE);
    struct node_parameters wanted = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC, .allocation = *allocation};
    TRY(add_node(out, handle, dependencies, count, &wanted));
    allocation->dptr = wanted.allocation.dptr;
    return CUDA_SUCCESS;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies, size_t count,
                               CUdeviceptr address)
{
    ENTER(NEEDS_INIT);
    struct node_parameters wanted = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .freed = address};
    return add_node(out, handle, dependencies, count, &wanted);
}

/* The data of the edges can only loosen an order that the fake keeps anyway. */
EXPORT(cuGraphAddNode_v2, CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies, const void *edges,
       size_t count, struct node_parameters *wanted)
{
    ENTER(NEEDS_INIT);
    (void)edges;
    return add_node(out, handle, dependencies, count, wanted);
}

EXPORT(cuGraphAddNode, CUgraphNode *out, CUgraph handle, const CUgraphNode *dependencies, size_t count,
       struct node_parameters *wanted)
{
    return export_cuGraphAddNode_v2(out, handle, dependencies, NULL, count, wanted);
}

static CUresult find_pool(CUdevice device, struct pool **out)
{
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    *out = pool_of_graphs(gpu_of_ordinal(device));
    return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice device)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(find_pool(device, &pool));
    pool_trim(pool, 0);
    return CUDA_SUCCESS;
}

static bool is_high_mark(CUgraphMem_attribute attribute)
{
    return attribute == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH || attribute == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH;
}

/* "Used" means associated with graphs, and a free does not end that. So it is the same figure as "reserved" here. */
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute attribute, void *out)
{
    ENTER(NEEDS_INIT | NEEDS_NO_CAPTURE);
    struct pool *pool = NULL;
    TRY(find_pool(device, &pool));
    REQUIRE(out && attribute <= CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH, CUDA_ERROR_INVALID_VALUE);
    memcpy(out, is_high_mark(attribute) ? &pool->reserved_high : &pool->stock.size, sizeof(uint64_t));
    return CUDA_SUCCESS;
}
