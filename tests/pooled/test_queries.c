/* Questions about a pointer are answered for its allocation, and not for its node. */
#include "tests/pooled/job.h"

/* Asks in both ways. */
static uint64_t attribute_of(CUdeviceptr address, CUpointer_attribute attribute)
{
    CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, attribute};
    uint64_t alone = 0, type = 0, together = 0;

    assert_cu(cuPointerGetAttribute(&alone, attribute, address));
    assert_cu(cuPointerGetAttributes(2, attributes, (void *[]){&type, &together}, address));
    assert_int_equal(type, CU_MEMORYTYPE_DEVICE);
    assert_int_equal(alone, together);
    return alone;
}

JOB_TEST(any_address_in_an_allocation_describes_it)
{
    CUcontext context = use_gpu(1);
    CUdeviceptr before = allocate(1000), address = allocate(1000), base;
    size_t size;

    use_gpu(0);
    for (CUdeviceptr inside = address; inside < address + 1000; inside += 333) {
        assert_cu(cuMemGetAddressRange(&base, &size, inside));
        assert_true(base == address && size == 1000);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR), address);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_RANGE_SIZE), 1000);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_CONTEXT), (uintptr_t)context);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL), 1);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_DEVICE_POINTER), inside);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE), 1);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE), 1);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_MAPPED), 1);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_IS_MANAGED), 0);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE), 0);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 0);
        assert_int_equal(attribute_of(inside, CU_POINTER_ATTRIBUTE_BUFFER_ID),
                         attribute_of(address, CU_POINTER_ATTRIBUTE_BUFFER_ID));
    }
    assert_int_not_equal(attribute_of(before, CU_POINTER_ATTRIBUTE_BUFFER_ID),
                         attribute_of(address, CU_POINTER_ATTRIBUTE_BUFFER_ID));
    assert_cu(cuMemGetAddressRange(NULL, NULL, address));
    assert_gives(cuPointerGetAttribute(NULL, CU_POINTER_ATTRIBUTE_CONTEXT, address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_HOST_POINTER, address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuPointerGetAttributes(0, NULL, NULL, address), CUDA_ERROR_INVALID_VALUE);
}

JOB_TEST(an_address_that_is_used_again_has_another_id)
{
    CUdeviceptr address = allocate(MIB), managed;
    uint64_t id = attribute_of(address, CU_POINTER_ATTRIBUTE_BUFFER_ID);

    assert_cu(cuMemFree(address));
    assert_int_equal(allocate(MIB), address);
    assert_int_not_equal(attribute_of(address, CU_POINTER_ATTRIBUTE_BUFFER_ID), id);

    assert_cu(cuMemAllocManaged(&managed, MIB, CU_MEM_ATTACH_GLOBAL));
    assert_int_equal(attribute_of(managed, CU_POINTER_ATTRIBUTE_IS_MANAGED), 1);
    assert_true(attribute_of(managed, CU_POINTER_ATTRIBUTE_BUFFER_ID) < id);
}

JOB_TEST(free_room_in_a_node_is_unknown_memory)
{
    CUdeviceptr freed = allocate(1000), kept = allocate(1000);
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MAPPED;
    const CUdeviceptr unknown[] = {freed, kept + 1000};
    CUipcMemHandle handle;

    assert_cu(cuMemFree(freed));
    for (size_t i = 0; i < ARRAY_SIZE(unknown); i++) {
        unsigned value = 1;

        assert_gives(cuMemGetAddressRange(NULL, NULL, unknown[i]), CUDA_ERROR_NOT_FOUND);
        assert_gives(cuPointerSetAttribute(&value, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, unknown[i]),
                     CUDA_ERROR_INVALID_VALUE);
        assert_gives(cuIpcGetMemHandle(&handle, unknown[i]), CUDA_ERROR_INVALID_VALUE);
        assert_gives(cuPointerGetAttribute(&value, attribute, unknown[i]), CUDA_ERROR_INVALID_VALUE);
        assert_cu(cuPointerGetAttributes(1, &attribute, (void *[]){&value}, unknown[i]));
        assert_int_equal(value, 0);
    }
}

JOB_TEST(sync_memops_can_be_set_for_each_allocation)
{
    CUdeviceptr address = allocate(512), neighbour = allocate(512);
    unsigned flags;

    assert_cu(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address + 8));
    assert_int_equal(attribute_of(address, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 1);
    assert_int_equal(attribute_of(neighbour, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 0);
    assert_cu(cuCtxGetFlags(&flags));
    assert_int_equal(flags, test_variant == ON_VMM ? 0x80 : 0);

    assert_cu(cuPointerSetAttribute(&(unsigned){0}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
    assert_int_equal(attribute_of(address, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS), 0);
    assert_gives(cuPointerSetAttribute(&flags, CU_POINTER_ATTRIBUTE_CONTEXT, address), CUDA_ERROR_INVALID_VALUE);
}

JOB_TEST(a_nodes_handle_cannot_be_retained)
{
    CUmemGenericAllocationHandle handle;

    assert_gives(cuMemRetainAllocationHandle(&handle, (void *)allocate(2 * MIB)), CUDA_ERROR_INVALID_VALUE);
}
