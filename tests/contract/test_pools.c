/* The driver's own pools, and the memory of graphs. Their figures are the process's own, so these tests share a GPU. */
#include "tests/contract/contract.h"

static void keep_everything(CUmemoryPool pool)
{
    CU_MUST(CU(cuMemPoolSetAttribute)(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){UINT64_MAX}));
}

static CUmemoryPool pool_create(void)
{
    CUmemPoolProps properties = pool_properties();
    CUmemoryPool pool = NULL;

    CU_MUST(CU(cuMemPoolCreate)(&pool, &properties));
    return pool;
}

CLAUSE(a_pool_has_reserved_an_allocation_on_return_and_gives_it_back_at_a_wait)
{
    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    assert_true(pool_reserved(pool_current()) >= item->size);
    CU_MUST(memory_fill(item));
    CU_MUST(memory_check(item));
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    CU_MUST(CU(cuStreamSynchronize)(NULL));
    assert_int_equal(pool_reserved(pool_current()), 0);
}

CLAUSE(a_pool_keeps_freed_memory_up_to_its_threshold_until_a_trim)
{
    CUmemoryPool pool = pool_current();

    keep_everything(pool);
    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    uint64_t reserved = pool_reserved(pool);
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
    assert_int_equal(pool_reserved(pool), reserved);
    CU_MUST(CU(cuMemPoolTrimTo)(pool, 1));
    assert_in_range(pool_reserved(pool), 1, reserved);
    CU_MUST(CU(cuMemPoolTrimTo)(pool, 0));
    assert_int_equal(pool_reserved(pool), 0);
}

CLAUSE(allocations_come_from_the_current_pool_and_destroying_it_restores_the_default)
{
    CUmemoryPool by_default = NULL, pool = pool_create();

    CU_MUST(CU(cuDeviceGetDefaultMemPool)(&by_default, 0));
    assert_ptr_equal(pool_current(), by_default);
    CU_MUST(CU(cuDeviceSetMemPool)(0, pool));
    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    assert_true(pool_reserved(pool) >= item->size);
    assert_int_equal(pool_reserved(by_default), 0);
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
    CU_MUST(CU(cuMemPoolDestroy)(pool));
    assert_ptr_equal(pool_current(), by_default);
    assert_refused(CU(cuMemPoolDestroy)(by_default));
}

CLAUSE_ON(ON_GPU | RUNS_ALONE, a_destroyed_pool_keeps_its_memory_until_its_last_allocation_is_freed)
{
    size_t free_before = device_free_memory(0);
    CUmemoryPool pool = pool_create();

    CU_MUST(CU(cuMemAllocFromPoolAsync)(&item->address, NOTICEABLE_SIZE, pool, NULL));
    CU_MUST(CU(cuMemPoolDestroy)(pool));
    CU_MUST(memory_fill(item));
    CU_MUST(memory_check(item));
    assert_true(memory_is_charged(free_before));
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
    WAIT_UNTIL(!memory_is_charged(free_before));
}

CLAUSE(a_pools_memory_outlives_the_context_that_allocated_it)
{
    void *created = device_context_create(0);

    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    CU_MUST(memory_fill(item));
    device_context_destroy(created);
    assert_true(pool_reserved(pool_current()) >= item->size);
    CU_MUST(memory_check(item));
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
}

CLAUSE(each_free_takes_what_the_other_allocator_gave)
{
    cuuint64_t used = 1;

    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    device_sync(0);
    CU_MUST(CU(cuMemFree)(item->address));
    CU_MUST(CU(cuMemAlloc)(&item->address, item->size));
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
    assert_refused(CU(cuMemGetAddressRange)(NULL, &item->size, item->address));
    CU_MUST(CU(cuMemPoolGetAttribute)(pool_current(), CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used));
    assert_int_equal(used, 0);
}

CLAUSE(what_pools_and_graphs_have_reserved_can_be_read_without_a_context)
{
    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    device_make_current(DEVICE_HOST);
    assert_true(pool_reserved(pool_current()) >= item->size);
    assert_int_equal(graphs_reserved(), 0);
    device_make_current(0);
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
}

CLAUSE(a_captured_allocation_takes_memory_from_its_launch_until_a_trim)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CUdeviceptr scratch = 0;
    CUcontext context = NULL;

    CU_MUST(ipc_create(item));
    item->value++;
    device_capture_begin(0, stream);
    CU_MUST(CU(cuStreamGetCtx)(stream, &context));
    assert_ptr_equal(context, device_current_context());
    CU_MUST(CU(cuMemAllocAsync)(&scratch, item->size, stream));
    CU_MUST(CU(cuMemsetD8Async)(scratch, item->value, item->size, stream));
    CU_MUST(CU(cuMemcpyDtoDAsync)(item->address, scratch, item->size, stream));
    CU_MUST(CU(cuMemFreeAsync)(scratch, stream));
    void *graph = graph_of_capture(stream);
    assert_int_equal(graphs_reserved(), 0);

    device_graph_launch(0, graph, stream);
    assert_true(graphs_reserved() >= item->size);
    device_sync(0);
    CU_MUST(memory_check(item));
    assert_int_equal(pool_reserved(pool_current()), 0);
    device_graph_destroy(0, graph);
    assert_true(graphs_reserved() >= item->size);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_int_equal(graphs_reserved(), 0);
    CU_MUST(ipc_free(item));
}

CLAUSE(a_nodes_allocation_outlives_its_graph_and_an_ordinary_free_ends_it)
{
    CUDA_MEM_ALLOC_NODE_PARAMS wanted = {.poolProps = pool_properties(), .bytesize = item->size};
    CUgraph graph = NULL;
    CUgraphExec runnable = NULL;
    CUgraphNode node = NULL;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(CU(cuGraphAddMemAllocNode)(&node, graph, NULL, 0, &wanted));
    item->address = wanted.dptr;
    CU_MUST(CU(cuGraphInstantiateWithFlags)(&runnable, graph, 0));
    CU_MUST(CU(cuGraphLaunch)(runnable, NULL));
    assert_cuda(CU(cuGraphLaunch)(runnable, NULL), CUDA_ERROR_INVALID_VALUE);
    CU_MUST(memory_fill(item));
    CU_MUST(CU(cuGraphExecDestroy)(runnable));
    CU_MUST(CU(cuGraphDestroy)(graph));
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_true(graphs_reserved() >= item->size);
    CU_MUST(memory_check(item));

    CU_MUST(CU(cuMemFree)(item->address));
    device_sync(0);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
    assert_int_equal(graphs_reserved(), 0);
}
