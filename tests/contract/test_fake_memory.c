/* The exact amounts that the fake charges, and what it does where a driver is free to choose. */
#include <stdatomic.h>

#include "tests/contract/contract.h"
#include "tests/contract/nvml.h"

#define CHUNK (32 * MIB)
#define ON_HOST_NUMA ((CUmemLocation){.type = (CUmemLocationType)3}) /* which the headers of 12.0 lack */

FAKE_TEST(the_fake_rounds_small_allocations_to_512_bytes_and_others_to_2_mib)
{
    size_t pitch = 0;

    CU_MUST(CU(cuMemAlloc)(&item->address, 1));
    CU_MUST(CU(cuMemAlloc)(&item->address, MIB));
    assert_int_equal(fake_bytes_in_use(0), 512 + MIB);
    CU_MUST(CU(cuMemAllocManaged)(&item->address, MIB + 1, CU_MEM_ATTACH_GLOBAL));
    CU_MUST(CU(cuMemAllocPitch)(&item->address, &pitch, 513, 3, 4));
    assert_int_equal(pitch, 1024);
    assert_int_equal(fake_bytes_in_use(0), 512 + 3 * MIB + 3 * pitch);
    CU_MUST(CU(cuDevicePrimaryCtxReset)(0));
}

FAKE_TEST(the_fake_charges_an_array_for_the_texels_of_all_its_levels)
{
    CUDA_ARRAY_DESCRIPTOR flat = {.Width = 256, .Height = 4, .Format = CU_AD_FORMAT_HALF, .NumChannels = 4};
    CUDA_ARRAY3D_DESCRIPTOR layered = array_shape(4, 2);
    CUmipmappedArray mipmapped = NULL;
    CUarray array = NULL;

    CU_MUST(CU(cuArrayCreate)(&array, &flat));
    assert_int_equal(fake_bytes_in_use(0), 256 * 4 * 8);
    CU_MUST(CU(cuArrayDestroy)(array));

    layered.Depth = 128;
    layered.Flags = CUDA_ARRAY3D_LAYERED;
    CU_MUST(CU(cuMipmappedArrayCreate)(&mipmapped, &layered, 100));
    assert_int_equal(fake_bytes_in_use(0), (8 + 2 + 1) * 128 * 4);
    CU_MUST(CU(cuMipmappedArrayDestroy)(mipmapped));

    layered.Flags |= CUDA_ARRAY3D_SPARSE;
    CU_MUST(CU(cuMipmappedArrayCreate)(&mipmapped, &layered, 1));
    assert_int_equal(fake_bytes_in_use(0), 0);
}

FAKE_TEST(the_fake_grows_a_pool_in_chunks_and_shrinks_it_only_after_a_wait)
{
    CUdeviceptr second = 0;

    fake_set(FAKECUDA_MEMORY_0, 2 * CHUNK);
    CU_MUST(CU(cuMemAllocAsync)(&item->address, 1, NULL));
    assert_int_equal(fake_bytes_in_use(0), CHUNK);
    assert_cuda(CU(cuMemAllocAsync)(&second, 2 * CHUNK, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    CU_MUST(CU(cuMemAllocAsync)(&second, CHUNK, NULL));
    CU_MUST(CU(cuMemFreeAsync)(second, NULL));
    CU_MUST(CU(cuMemAllocAsync)(&second, CHUNK, NULL));
    CU_MUST(CU(cuMemFreeAsync)(second, NULL));
    CU_MUST(CU(cuMemPoolTrimTo)(pool_current(), 0));
    assert_int_equal(device_free_memory(0), 0);
    device_sync(0);
    assert_int_equal(fake_bytes_in_use(0), CHUNK);

    fake_set(FAKECUDA_POOL_CHUNK, 2 * MIB);
    device_sync(0);
    assert_int_equal(fake_bytes_in_use(0), 2 * MIB);
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
}

FAKE_TEST(the_fake_frees_in_stream_order_and_refuses_a_second_free_meanwhile)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CUdeviceptr pooled = 0;

    CU_MUST(CU(cuMemAlloc)(&item->address, item->size));
    CU_MUST(CU(cuMemAllocAsync)(&pooled, item->size, stream));
    CU_MUST(CU(cuMemcpyDtoDAsync)(pooled, item->address, item->size, stream));
    CU_MUST(CU(cuMemFreeAsync)(item->address, stream));
    CU_MUST(CU(cuMemFreeAsync)(pooled, stream));
    assert_cuda(CU(cuMemFreeAsync)(pooled, stream), CUDA_ERROR_INVALID_VALUE);
    assert_cuda(CU(cuMemFree)(item->address), CUDA_ERROR_INVALID_VALUE);
    CU_MUST(CU(cuStreamSynchronize)(NULL));
    assert_int_equal(fake_bytes_in_use(0), item->size + CHUNK);
    device_stream_sync(0, stream);
    assert_int_equal(fake_bytes_in_use(0), 0);
}

FAKE_TEST(the_fake_reports_a_plain_free_of_pooled_memory_that_work_still_uses)
{
    CU_MUST(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    CU_MUST(CU(cuMemsetD8)(item->address, 0, item->size));
    CU_MUST(CU(cuMemFree)(item->address));
    assert_misuse("this free does not wait");
    assert_cuda(CU(cuCtxSynchronize)(), CUDA_ERROR_ILLEGAL_ADDRESS);
}

FAKE_TEST(the_fake_takes_no_gpu_memory_for_a_host_location)
{
    CUmemPoolProps of_pool = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_HOST_NUMA};
    CUmemAllocationProp of_handle = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = ON_HOST_NUMA};
    CUmemoryPool pool = NULL;
    CUdeviceptr pooled = 0;

    fake_set(FAKECUDA_MEMORY_0, 0);
    CU_MUST(CU(cuMemCreate)(&item->vmm, item->size, &of_handle, 0));
    CU_MUST(vmm_map(item));
    CU_MUST(vmm_set_access(item));
    CU_MUST(memory_fill(item));
    CU_MUST(CU(cuMemPoolCreate)(&pool, &of_pool));
    CU_MUST(CU(cuMemAllocFromPoolAsync)(&pooled, item->size, pool, NULL));
    CU_MUST(CU(cuMemcpyDtoH)((void *)pooled, item->address, item->size));
    assert_true(device_is_filled(DEVICE_HOST, (void *)pooled, item->value, item->size));
    assert_int_equal(pool_reserved(pool), CHUNK);
    assert_int_equal(fake_bytes_in_use(0), 0);
}

/* Two allocations of one chunk each, of which the first is freed before the second is made. */
static CUgraphExec graph_of_two_allocations(struct item *item, unsigned long long flags)
{
    CUDA_MEM_ALLOC_NODE_PARAMS wanted = {.poolProps = pool_properties(), .bytesize = CHUNK};
    CUgraphExec runnable = NULL;
    CUgraphNode nodes[3];
    CUgraph graph = NULL;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(CU(cuGraphAddMemAllocNode)(&nodes[0], graph, NULL, 0, &wanted));
    CU_MUST(CU(cuGraphAddMemFreeNode)(&nodes[1], graph, &nodes[0], 1, wanted.dptr));
    assert_cuda(CU(cuGraphAddMemFreeNode)(&nodes[2], graph, &nodes[1], 1, wanted.dptr), CUDA_ERROR_INVALID_VALUE);
    CU_MUST(CU(cuGraphAddMemAllocNode)(&nodes[2], graph, &nodes[1], 1, &wanted));
    CU_MUST(CU(cuGraphInstantiateWithFlags)(&runnable, graph, flags));
    CU_MUST(CU(cuGraphDestroy)(graph));
    item->address = wanted.dptr;
    return runnable;
}

FAKE_TEST(the_fake_reserves_the_most_that_a_launch_holds_at_a_time)
{
    CUgraphExec graph = graph_of_two_allocations(item, CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);

    fake_set(FAKECUDA_MEMORY_0, CHUNK - 1);
    assert_cuda(CU(cuGraphLaunch)(graph, NULL), CUDA_ERROR_OUT_OF_MEMORY);
    fake_set(FAKECUDA_MEMORY_0, CHUNK);
    for (int launch = 0; launch < 3; launch++)
        CU_MUST(CU(cuGraphLaunch)(graph, NULL));
    CU_MUST(memory_fill(item));
    CU_MUST(CU(cuMemFreeAsync)(item->address, NULL));
    device_sync(0);
    assert_int_equal(fake_bytes_in_use(0), CHUNK);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
}

FAKE_TEST(the_fake_faults_on_a_graphs_allocation_before_its_launch)
{
    graph_of_two_allocations(item, 0);
    assert_cuda(memory_fill(item), CUDA_ERROR_ILLEGAL_ADDRESS);
}

static void note_end(void *has_ended)
{
    *(atomic_bool *)has_ended = true;
}

FAKE_TEST(the_fake_ends_a_user_object_after_the_last_launch_of_its_graph)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    static atomic_bool has_ended, has_run;
    CUuserObject object = NULL;
    CUgraphExec runnable = NULL;
    CUgraph graph = NULL;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(CU(cuUserObjectCreate)(&object, &has_ended, note_end, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    CU_MUST(CU(cuGraphRetainUserObject)(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    CU_MUST(CU(cuGraphInstantiateWithFlags)(&runnable, graph, 0));
    CU_MUST(CU(cuGraphReleaseUserObject)(graph, object, 1));
    CU_MUST(CU(cuGraphDestroy)(graph));
    struct device_gate *gate = device_gate_close(0, stream);
    CU_MUST(CU(cuGraphLaunch)(runnable, stream));
    CU_MUST(CU(cuGraphExecDestroy)(runnable));

    /* Host functions run one at a time and oldest first, so a destructor that was due would run before this one. */
    CU_MUST(CU(cuLaunchHostFunc)(NULL, note_end, &has_run));
    CU_MUST(CU(cuStreamSynchronize)(NULL));
    assert_false(has_ended);
    device_gate_open(gate);
    WAIT_UNTIL(has_ended);
}

#if CUDA_VERSION >= 12020
FAKE_TEST(the_fake_adds_memory_nodes_by_type_in_both_forms)
{
    CUresult (*add)(CUgraphNode *, CUgraph, const CUgraphNode *, size_t, CUgraphNodeParams *) =
        look_up("cuGraphAddNode", 12020, 0);
    CUresult (*add_v2)(CUgraphNode *, CUgraph, const CUgraphNode *, const void *, size_t, CUgraphNodeParams *) =
        look_up("cuGraphAddNode", 12030, 0);
    CUgraphNodeParams allocation = {.type = CU_GRAPH_NODE_TYPE_MEM_ALLOC};
    CUgraphExec runnable = NULL;
    CUgraphNode first = NULL, second = NULL;
    CUgraph graph = NULL;

    allocation.alloc = (CUDA_MEM_ALLOC_NODE_PARAMS_v2){.poolProps = pool_properties(), .bytesize = CHUNK + 1};
    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CU_MUST(add(&first, graph, NULL, 0, &allocation));
    CUgraphNodeParams release = {.type = CU_GRAPH_NODE_TYPE_MEM_FREE, .free = {allocation.alloc.dptr}};
    CU_MUST(add_v2(&second, graph, &first, NULL, 1, &release));
    CU_MUST(CU(cuGraphInstantiateWithFlags)(&runnable, graph, 0));
    CU_MUST(CU(cuGraphLaunch)(runnable, NULL));
    assert_int_equal(fake_bytes_in_use(0), 2 * CHUNK);
    device_sync(0);
    CU_MUST(CU(cuDeviceGraphMemTrim)(0));
}
#endif

FAKE_TEST(the_fake_refuses_to_make_the_copies_of_a_mapping_synchronous)
{
    unsigned syncs = 0;

    CU_MUST(ipc_create(item));
    CU_MUST(CU(cuPointerSetAttribute)(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, item->address));
    CU_MUST(CU(cuPointerGetAttribute)(&syncs, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, item->address));
    assert_int_equal(syncs, 1);
    CU_MUST(ipc_free(item));
    CU_MUST(vmm_create(item));
    CU_MUST(vmm_map(item));
    assert_cuda(CU(cuPointerSetAttribute)(&syncs, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, item->address),
                CUDA_ERROR_NOT_SUPPORTED);
    CU_MUST(vmm_release(item));
    assert_refused(vmm_release(item));
    assert_misuse("has been released");
    CU_MUST(vmm_unmap(item));
}

FAKE_TEST(the_fake_nvml_counts_what_the_system_reserves_as_used_only_in_its_first_form)
{
    struct nvml_device *device = NULL;
    struct nvml_memory first;
    struct nvml_memory_v2 second = {0};

    fake_set(FAKECUDA_MEMORY_0, GIB);
    fake_set(FAKECUDA_NVML_RESERVED, MIB);
    CU_MUST(ipc_create(item));
    assert_int_equal(NVML(nvmlDeviceGetHandleByIndex_v2)(0, &device), NVML_ERROR_UNINITIALIZED);
    assert_int_equal(NVML(nvmlInitWithFlags)(0), NVML_SUCCESS);
    assert_int_equal(NVML(nvmlDeviceGetHandleByIndex_v2)(FAKECUDA_GPUS, &device), NVML_ERROR_INVALID_ARGUMENT);
    assert_int_equal(NVML(nvmlDeviceGetHandleByIndex_v2)(0, &device), NVML_SUCCESS);
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo)(device, &first), NVML_SUCCESS);
    assert_true(first.total == GIB + MIB && first.used == item->size + MIB && first.free == GIB - item->size);
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo_v2)(device, &second), NVML_ERROR_ARGUMENT_VERSION_MISMATCH);
    second.version = NVML_MEMORY_V2;
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo_v2)(device, &second), NVML_SUCCESS);
    assert_true(second.total == first.total && second.free == first.free);
    assert_true(second.used == item->size && second.reserved == MIB);
    assert_int_equal(NVML(nvmlShutdown)(), NVML_SUCCESS);
    assert_int_equal(NVML(nvmlDeviceGetMemoryInfo)(device, &first), NVML_ERROR_UNINITIALIZED);
    CU_MUST(ipc_free(item));
}
