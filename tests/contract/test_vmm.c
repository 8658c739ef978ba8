/* cuMemCreate blocks and their descriptors. */
#include <fcntl.h>

#include "tests/contract/contract.h"

CLAUSE(vmm_sizes_are_multiples_of_a_granule)
{
    CUmemAllocationProp properties = vmm_properties();
    size_t granule = 0;

    CU_MUST(CU(cuMemGetAllocationGranularity)(&granule, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    assert_int_equal(2 * MIB % granule, 0);
    item->size = granule + granule / 2;
    assert_cuda(vmm_create(item), CUDA_ERROR_INVALID_VALUE);
}

CLAUSE(a_descriptor_shares_the_bytes_both_ways_and_may_be_closed_once_imported)
{
    struct peer exporter = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    CU_MUST(vmm_open(item));
    MUST(close(item->fd) == 0);
    exporter.item.fd = -1;
    CU_MUST(memory_check(item));
    exporter.item.value = ++item->value;
    CU_MUST(memory_fill_by_kernel(item));
    CU_MUST(peer_do(&exporter, memory_check));
    CU_MUST(vmm_unmap(item));
}

CLAUSE_ON(ON_GPU | RUNS_ALONE, a_descriptor_alone_keeps_the_memory_and_its_last_close_frees_it)
{
    size_t free_before = device_free_memory(0);
    struct peer exporter = exporter_start(vmm_create_full, NOTICEABLE_SIZE, item);

    child_kill(exporter.child);
    assert_true(memory_is_charged(free_before));
    for (int round = 0; round < 2; round++) {
        CU_MUST(vmm_open(item));
        assert_true(device_is_filled(0, (void *)item->address, item->value, BLOCK_SIZE));
        CU_MUST(vmm_unmap(item));
    }
    close(item->fd);
    WAIT_UNTIL(!memory_is_charged(free_before));
}

CLAUSE(a_mapping_alone_keeps_the_memory)
{
    struct peer exporter = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    CU_MUST(vmm_open(item));
    close(item->fd);
    child_kill(exporter.child);
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

static CUresult forget_all_but_the_descriptor(struct item *item)
{
    TRY(vmm_unmap(item));
    TRY(vmm_release(item));
    return CU(cuDevicePrimaryCtxRelease)(0);
}

CLAUSE(a_descriptor_outlives_its_handle_and_its_context_and_its_exporter_can_import_it)
{
    struct peer exporter = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    CU_MUST(peer_do(&exporter, forget_all_but_the_descriptor));
    CU_MUST(peer_do(&exporter, context_start));
    CU_MUST(peer_do(&exporter, vmm_open));
    CU_MUST(peer_do(&exporter, memory_check));
    close(item->fd);
}

TEST_ON(ON_GPU | NEEDS_ROOT, a_descriptor_opens_for_another_user_in_a_container)
{
    struct item item = ITEM_INIT;

    exporter_start(vmm_create_full, BLOCK_SIZE, &item);
    struct peer guest = peer_start(&(struct process_options){.uid = UID_ALICE, .namespaces = CONTAINER});
    item_hand_over(&guest.item, &item);
    CU_MUST(peer_do(&guest, vmm_open));
    CU_MUST(peer_do(&guest, memory_check));
    close(item.fd);
}

CLAUSE(only_a_block_made_for_it_can_be_exported)
{
    CUmemAllocationProp properties = vmm_properties();

    properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
    CU_MUST(CU(cuMemCreate)(&item->vmm, item->size, &properties, 0));
    assert_refused(vmm_export(item));
    CU_MUST(vmm_map(item));
    CU_MUST(vmm_set_access(item));
    assert_refused(ipc_export(item));
    CU_MUST(vmm_unmap(item));
    CU_MUST(vmm_release(item));
}

CLAUSE(a_foreign_descriptor_is_refused)
{
    MUST((item->fd = open("/dev/null", O_RDWR | O_CLOEXEC)) >= 0);
    assert_refused(vmm_import(item));
}

CLAUSE(a_mapping_is_inaccessible_until_access_is_set)
{
    struct peer peer = peer_start(NULL);

    CU_MUST(peer_do(&peer, vmm_create));
    CU_MUST(peer_do(&peer, vmm_map));
    assert_refused(peer_do(&peer, memory_fill));
}

CLAUSE(a_mapping_made_read_only_can_be_read_and_not_written)
{
    struct peer exporter = exporter_start(vmm_create_full, BLOCK_SIZE, item);
    struct peer reader = peer_start(NULL);

    item_hand_over(&reader.item, item);
    CU_MUST(peer_do(&reader, vmm_open));
    reader.item.access = CU_MEM_ACCESS_FLAGS_PROT_READ;
    CU_MUST(peer_do(&reader, vmm_set_access));
    CU_MUST(peer_do(&reader, memory_check));
    reader.item.value++;
    assert_refused(peer_do(&reader, memory_fill_by_kernel));
    /* The fault stays in the process that caused it. */
    CU_MUST(peer_do(&exporter, memory_check));
    close(item->fd);
}

CLAUSE(a_mapping_survives_a_reset_of_the_context)
{
    exporter_start(vmm_create_full, BLOCK_SIZE, item);
    CU_MUST(vmm_open(item));
    close(item->fd);
    CU_MUST(CU(cuDevicePrimaryCtxReset)(0));
    CU_MUST(context_start(item));
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

CLAUSE(a_mapping_made_in_a_created_context_works_there_and_outlives_it)
{
    exporter_start(vmm_create_full, BLOCK_SIZE, item);
    void *created = device_context_create(0);
    CU_MUST(vmm_open(item));
    close(item->fd);
    assert_true(device_is_filled(DEVICE_CURRENT, (void *)item->address, item->value++, item->size));
    CU_MUST(memory_fill_by_kernel(item));
    device_context_destroy(created);

    CU_MUST(memory_check(item));
    item->value++;
    CU_MUST(memory_fill_by_kernel(item));
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

static CUresult create_for_rdma(struct item *item)
{
    CUmemAllocationProp properties = vmm_properties();

    properties.allocFlags.gpuDirectRDMACapable = 1;
    TRY(CU(cuMemCreate)(&item->vmm, item->size, &properties, 0));
    return vmm_export(item);
}

CLAUSE(memory_made_for_rdma_is_capable_of_it_in_its_importer)
{
    if (!gpu_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED))
        skip_because("the GPU has no RDMA");
    exporter_start(create_for_rdma, BLOCK_SIZE, item);
    CU_MUST(vmm_open(item));
    close(item->fd);
    assert_true(device_is_rdma_capable((void *)item->address));
    CU_MUST(vmm_unmap(item));
}

CLAUSE_ON(ON_FAKE, the_fake_gives_rdma_only_on_request_and_can_lack_it)
{
    CU_MUST(vmm_create_full(item));
    close(item->fd);
    assert_false(device_is_rdma_capable((void *)item->address));
    CU_MUST(vmm_unmap(item));
    CU_MUST(vmm_release(item));

    fake_set(FAKECUDA_NO_RDMA, 1);
    assert_false(gpu_attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
    assert_refused(create_for_rdma(item));
}

CLAUSE(the_driver_tells_the_gpu_of_an_imported_pointer_and_knows_no_pageable_one)
{
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = -1;

    exporter_start(vmm_create_full, BLOCK_SIZE, item);
    CU_MUST(vmm_open(item));
    close(item->fd);
    CU_MUST(CU(cuPointerGetAttributes)(2, wanted, (void *[]){&type, &ordinal}, item->address + 1));
    assert_int_equal(type, CU_MEMORYTYPE_DEVICE);
    assert_int_equal(ordinal, 0);
    CU_MUST(vmm_unmap(item));

    assert_refused(CU(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)item));
    CU_MUST(CU(cuPointerGetAttributes)(1, wanted, (void *[]){&type}, (uintptr_t)item));
    assert_int_equal(type, 0);
}

CLAUSE(a_sticky_error_in_its_exporter_harms_neither_a_descriptor_nor_a_new_process)
{
    struct peer exporter = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    assert_refused(peer_do(&exporter, context_fault));
    struct peer successor = peer_start(NULL);
    child_kill(exporter.child);
    item_hand_over(&successor.item, item);
    CU_MUST(peer_do(&successor, vmm_open));
    CU_MUST(peer_do(&successor, memory_check));
    CU_MUST(peer_do(&successor, ipc_create));
    close(item->fd);
}
