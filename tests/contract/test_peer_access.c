/* Kernels on one GPU that use the memory of another. */
#include "tests/contract/contract.h"

/* Makes GPU 0's primary context current, and gives a GPU whose kernels can reach GPU 0. */
static int start_with_peer_gpu(struct item *item)
{
    MUST(setenv("FAKECUDA_PEER_ACCESS", "1", 1) == 0);
    CU_MUST(context_start(item));
    for (int gpu = 1; gpu < device_count(); gpu++)
        if (device_can_access_peer(gpu, 0))
            return gpu;
    skip_because("it needs two GPUs that are peers");
}

static CUresult grant_access(const struct item *item, int gpu, CUmemAccess_flags flags)
{
    CUmemAccessDesc both[] = {{.location = vmm_properties().location, .flags = item->access},
                              {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu}, .flags = flags}};

    return CU(cuMemSetAccess)(item->address, item->size, both, ARRAY_SIZE(both));
}

static void fill_from(int gpu, struct item *item)
{
    device_make_current(gpu);
    item->value++;
    CU_MUST(memory_fill_by_kernel(item));
    device_make_current(0);
    CU_MUST(memory_check(item));
}

TEST_ON(ON_GPU, a_peer_reaches_an_imported_mapping_once_its_access_is_set)
{
    struct item item = ITEM_INIT;
    int gpu = start_with_peer_gpu(&item);

    exporter_start(vmm_create_full, BLOCK_SIZE, &item);
    CU_MUST(vmm_open(&item));
    close(item.fd);
    CU_MUST(grant_access(&item, gpu, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    fill_from(gpu, &item);
    CU_MUST(vmm_unmap(&item));
}

TEST_ON(ON_GPU, a_peer_reaches_ipc_memory_that_was_opened_before_or_after_access_was_enabled)
{
    struct item before = ITEM_INIT, after = ITEM_INIT;
    int gpu = start_with_peer_gpu(&before);

    exporter_start(ipc_create, BLOCK_SIZE, &before);
    exporter_start(ipc_create, BLOCK_SIZE, &after);
    CU_MUST(ipc_open(&before));
    device_enable_peer_access(gpu, 0);
    CU_MUST(ipc_open(&after));
    fill_from(gpu, &before);
    fill_from(gpu, &after);
    CU_MUST(ipc_close(&before));
    CU_MUST(ipc_close(&after));
}

CLAUSE_ON(ON_FAKE, the_fake_refuses_access_between_gpus_that_are_no_peers)
{
    void *context = device_current_context();

    assert_false(device_can_access_peer(1, 0));
    CU_MUST(vmm_create_full(item));
    close(item->fd);
    assert_refused(grant_access(item, 1, CU_MEM_ACCESS_FLAGS_PROT_READ));
    assert_true(device_is_filled(1, (void *)item->address, item->value, item->size));

    device_make_current(1);
    assert_cuda(CU(cuCtxEnablePeerAccess)(context, 0), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    assert_cuda(memory_fill_by_kernel(item), CUDA_ERROR_ILLEGAL_ADDRESS);
    CU_MUST(vmm_unmap(item));
    CU_MUST(vmm_release(item));
}

CLAUSE_ON(ON_FAKE, the_fake_gives_a_peer_only_the_access_that_was_asked_for)
{
    struct item plain = ITEM_INIT;
    void *context = device_current_context();

    fake_set(FAKECUDA_PEER_ACCESS, 1);
    CU_MUST(ipc_create(&plain));
    CU_MUST(vmm_create_full(item));
    close(item->fd);
    assert_false(device_kernel_can_read(1, (void *)plain.address));
    device_enable_peer_access(1, 0);
    assert_true(device_kernel_can_write(1, (void *)plain.address));
    assert_false(device_kernel_can_read(1, (void *)item->address));

    CU_MUST(grant_access(item, 1, CU_MEM_ACCESS_FLAGS_PROT_READ));
    assert_true(device_kernel_can_read(1, (void *)item->address));
    assert_false(device_kernel_can_write(1, (void *)item->address));
    assert_true(device_kernel_can_write(0, (void *)item->address));

    device_make_current(1);
    assert_cuda(CU(cuCtxEnablePeerAccess)(context, 0), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    CU_MUST(CU(cuCtxDisablePeerAccess)(context));
    assert_false(device_kernel_can_read(1, (void *)plain.address));
    CU_MUST(vmm_unmap(item));
    CU_MUST(vmm_release(item));
    CU_MUST(ipc_free(&plain));
}
