/* A graph's allocations count from when they are added to it, since its launch passes no hook. */
#include "client/preload/hooks.h"
#include "tests/jobs/fixture.h"

typedef CUresult add_node_call(CUgraphNode *out, CUgraph graph, const CUgraphNode *after, size_t n_after, void *what);

static CUgraphExec instantiate(CUgraph graph)
{
    CUgraphExec executable = NULL;

    CU_MUST(CU(cuGraphInstantiateWithFlags)(&executable, graph, 0));
    CU_MUST(CU(cuGraphDestroy)(graph));
    return executable;
}

static void launch(CUgraphExec executable)
{
    CU_MUST(CU(cuGraphLaunch)(executable, NULL));
    CU_MUST(CU(cuStreamSynchronize)(NULL));
}

/* It allocates and frees this much, three times over. */
static CUgraphExec capture_scratch(size_t size)
{
    CUstream stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CUdeviceptr address;
    CUgraph graph;

    CU_MUST(CU(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    for (int i = 0; i < 3; i++) {
        CU_MUST(CU(cuMemAllocAsync)(&address, size, stream));
        CU_MUST(CU(cuMemFreeAsync)(address, stream));
    }
    CU_MUST(CU(cuStreamEndCapture)(stream, &graph));
    return instantiate(graph);
}

static CUDA_MEM_ALLOC_NODE_PARAMS allocation_on(int device, size_t size)
{
    return (CUDA_MEM_ALLOC_NODE_PARAMS){
        .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = memory_on(device).location},
        .bytesize = size};
}

TEST_IN_JOB(captured_graphs_share_their_memory_until_a_trim, "--max-size 64MiB")
{
    CUgraphExec first = capture_scratch(2 * CHUNK), second = capture_scratch(CHUNK);
    CUdeviceptr address;

    assert_out_of_memory(CU(cuMemAlloc)(&address, 1));
    launch(first);
    launch(second);
    assert_counted(2 * CHUNK);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_counted(0);
    launch(second);
    await_counted(CHUNK);
    must_allocate(CHUNK);
    assert_out_of_memory(CU(cuMemAlloc)(&address, 1));
}

TEST_IN_JOB(a_refusal_spoils_no_capture, "--max-size 64MiB")
{
    CUstream stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CUdeviceptr address, kept;
    CUgraph graph;

    /* This pool has to be trimmed in the middle of the capture. */
    CU_MUST(CU(cuMemAllocFromPoolAsync)(&address, 2 * CHUNK, pool_on(0, UINT64_MAX), stream));
    CU_MUST(CU(cuMemFreeAsync)(address, stream));
    CU_MUST(CU(cuStreamSynchronize)(stream));
    CU_MUST(CU(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CU_MUST(CU(cuMemAllocAsync)(&kept, MIB, stream));
    assert_out_of_memory(CU(cuMemAllocAsync)(&address, 2 * CHUNK, stream));
    CU_MUST(CU(cuStreamEndCapture)(stream, &graph));
    launch(instantiate(graph));
    await_counted(CHUNK);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_counted(CHUNK);
    CU_MUST(CU(cuMemFree)(kept));
    CU_MUST(CU(cuCtxSynchronize)());
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_counted(0);
}

TEST_IN_JOB(graphs_that_are_built_by_hand_count_by_each_call, "--max-size 64MiB")
{
    add_node_call *add = device_driver_symbol("cuGraphAddNode");
    cuGraphAddNode_v2_call *add_v2 = device_driver_symbol("cuGraphAddNode_v2");
    struct graph_node_parameters taking = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC, .alloc = allocation_on(1, 2 * CHUNK)};
    struct graph_node_parameters giving = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE};
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = taking.alloc;
    CUgraphNode nodes[7];
    CUgraph graph;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(CU(cuGraphAddMemAllocNode)(&nodes[0], graph, NULL, 0, &allocation));
    assert_int_equal(own_figures(1).used, 2 * CHUNK);
    assert_out_of_memory(add(&nodes[6], graph, NULL, 0, &taking));
    assert_out_of_memory(add_v2(&nodes[6], graph, NULL, NULL, 0, &taking));
    CU_MUST(CU(cuGraphAddMemFreeNode)(&nodes[1], graph, &nodes[0], 1, allocation.dptr));
    CU_MUST(add(&nodes[2], graph, &nodes[1], 1, &taking));
    assert_out_of_memory(CU(cuGraphAddMemAllocNode)(&nodes[6], graph, NULL, 0, &allocation));
    giving.freed = taking.alloc.dptr;
    CU_MUST(add(&nodes[3], graph, &nodes[2], 1, &giving));
    CU_MUST(add_v2(&nodes[4], graph, &nodes[3], NULL, 1, &taking));
    giving.freed = taking.alloc.dptr;
    CU_MUST(add_v2(&nodes[5], graph, &nodes[4], NULL, 1, &giving));
    assert_int_equal(add(&nodes[6], graph, NULL, 0, NULL), CUDA_ERROR_INVALID_VALUE);
    assert_int_equal(CU(cuGraphAddMemAllocNode)(&nodes[6], graph, NULL, 0, NULL), CUDA_ERROR_INVALID_VALUE);
    launch(instantiate(graph));
    assert_counted_on(0, 0);
    assert_counted_on(1, 2 * CHUNK);
    CU_MUST(CU(cuDeviceGraphMemTrim)(1));
    assert_counted_on(1, 0);
}

TEST_IN_JOB(a_graph_that_is_never_launched_counts_only_until_a_trim, "--max-size 128MiB")
{
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = allocation_on(0, 3 * CHUNK);
    CUgraphNode node;
    CUgraph graph;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(CU(cuGraphAddMemAllocNode)(&node, graph, NULL, 0, &allocation));
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_counted(0);
    launch(capture_scratch(2 * CHUNK));
    assert_counted(2 * CHUNK);
    CU_MUST(CU(cuGraphAddMemFreeNode)(&node, graph, &node, 1, allocation.dptr));
    launch(capture_scratch(CHUNK));
    assert_counted(2 * CHUNK);
}
