/* IPC handles of pooled memory, between jobs. */
#include "tests/pooled/job.h"

#define SIZE (MIB / 2 + 3)
#define LAZY CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

static CUdeviceptr open_handle(CUipcMemHandle handle)
{
    CUdeviceptr address;

    assert_cu(cuIpcOpenMemHandle(&address, handle, LAZY));
    return address;
}

static CUipcMemHandle receive_handle(struct child *parent)
{
    CUipcMemHandle handle;

    RECEIVE(parent, handle);
    return handle;
}

/* Exports bytes of 1, and expects the importer to have made them 2. */
ROLE(exporter)
{
    CUipcMemHandle handle, again, neighbours;
    CUdeviceptr unused;

    use_gpu(0);
    CUdeviceptr neighbour = allocate_filled(SIZE, 9), address = allocate_filled(SIZE, 1);
    assert_cu(cuIpcGetMemHandle(&handle, address));
    assert_cu(cuIpcGetMemHandle(&again, address + 100));
    assert_cu(cuIpcGetMemHandle(&neighbours, neighbour));
    assert_memory_equal(&handle, &again, sizeof(handle));
    assert_memory_not_equal(&handle, &neighbours, sizeof(handle));
    assert_gives(cuIpcOpenMemHandle(&unused, handle, LAZY), CUDA_ERROR_INVALID_CONTEXT);
    assert_gives(cuIpcGetMemHandle(NULL, address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuIpcCloseMemHandle(neighbour), CUDA_ERROR_INVALID_VALUE);
    SEND(parent, handle);

    child_await(parent);
    assert_true(is_filled(address, 2, SIZE) && is_filled(neighbour, 9, SIZE));
    assert_cu(cuMemFree(address));
    assert_cu(cuMemFree(neighbour));
    /* This needs both ranges back, and so every open to have ended. */
    WAIT_UNTIL(cuMemAlloc(&unused, LIMIT) == CUDA_SUCCESS);
}

/* The exporter goes on once the importer has signalled, and the importer once the exporter has ended. */
static void pass_handle(struct child *exporter, struct child *importer)
{
    CUipcMemHandle handle = receive_handle(exporter);

    SEND(importer, handle);
    child_await(importer);
    child_signal(exporter);
    child_finish(exporter);
    child_signal(importer);
    child_finish(importer);
}

/* The importer signals once it has written and let go. */
static void hand_over(const char *importer_role, bool importer_uses_pool)
{
    daemon_start(NULL);
    struct child *exporter = job_run("exporter", POOLED, NULL);

    pass_handle(exporter, job_run(importer_role, importer_uses_pool ? "--pool" : NULL, NULL));
}

static void have_let_go(struct child *parent)
{
    child_signal(parent);
    child_await(parent);
}

ROLE(importer)
{
    CUresult (*open_old)(CUdeviceptr *, CUipcMemHandle, unsigned) = device_driver_symbol("cuIpcOpenMemHandle");
    CUipcMemHandle handle = receive_handle(parent), other;
    CUdeviceptr base, again;
    size_t size;

    assert_cu(cuInit(0));
    assert_gives(cuIpcOpenMemHandle(&base, handle, LAZY), CUDA_ERROR_INVALID_CONTEXT);
    use_gpu(0);
    assert_gives(cuIpcOpenMemHandle(&base, handle, 0), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuIpcOpenMemHandle(NULL, handle, LAZY), CUDA_ERROR_INVALID_VALUE);
    CUdeviceptr address = open_handle(handle);
    assert_cu(open_old(&again, handle, LAZY));
    assert_int_equal(again, address);

    assert_cu(cuMemGetAddressRange(&base, &size, address + SIZE - 1));
    assert_true(base == address && size == SIZE);
    assert_gives(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuIpcGetMemHandle(&other, address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuIpcCloseMemHandle(address + 512), CUDA_ERROR_INVALID_VALUE);

    assert_cu(cuIpcCloseMemHandle(address));
    assert_true(is_filled(address, 1, SIZE));
    struct work work = queue_fill(address, 2, SIZE);
    assert_cu(cuIpcCloseMemHandle(address));
    assert_true(has_run(work));
    assert_gives(cuIpcCloseMemHandle(address), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemGetAddressRange(&base, &size, address), CUDA_ERROR_NOT_FOUND);
    have_let_go(parent);
}

TEST_ON(ON_FAKE, a_pooled_job_opens_a_handle)
{
    hand_over("importer", true);
}

TEST_ON(ON_FAKE, a_counted_job_opens_a_handle)
{
    hand_over("importer", false);
}

ROLE(resetting_importer)
{
    CUipcMemHandle handle = receive_handle(parent);

    for (unsigned char value = 1; value <= 2; value++) {
        use_gpu(0);
        queue_fill(open_handle(handle), value, SIZE);
        assert_cu(cuDevicePrimaryCtxReset(0));
    }
    have_let_go(parent);
}

TEST_ON(ON_FAKE, the_end_of_a_context_closes_its_handles)
{
    hand_over("resetting_importer", false);
}

/* As a rank of vLLM opens the other ranks' buffers. */
ROLE(peer_importer)
{
    CUipcMemHandle handle = receive_handle(parent);
    CUcontext own = use_gpu(1);
    CUdeviceptr address = open_handle(handle);
    unsigned flags;
    int active;

    assert_cu(cuDevicePrimaryCtxGetState(0, &flags, &active));
    assert_int_equal(active, test_variant == ON_IPC);
    use_gpu(0);
    assert_cu(cuDevicePrimaryCtxRelease(0));
    assert_cu(cuCtxSetCurrent(own));
    assert_true(fakecuda_kernel_can_reach(address, SIZE, true));
    queue_fill(address, 2, SIZE);
    assert_cu(cuIpcCloseMemHandle(address));
    assert_cu(cuDevicePrimaryCtxGetState(0, &flags, &active));
    assert_false(active);

    fakecuda_set(FAKECUDA_PEER_ACCESS, 0);
    assert_gives(cuIpcOpenMemHandle(&address, handle, LAZY), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    have_let_go(parent);
}

TEST_ON(ON_FAKE, a_peer_gpu_opens_a_handle)
{
    fake_set(FAKECUDA_PEER_ACCESS, 1);
    hand_over("peer_importer", true);
}

ROLE(hasty_exporter)
{
    CUipcMemHandle handle;

    use_gpu(0);
    CUdeviceptr address = allocate_filled(2 * MIB, 1);
    assert_cu(cuIpcGetMemHandle(&handle, address));
    SEND(parent, handle);
    child_await(parent);
    if (driver_allocations() > 0)
        return;
    assert_cu(cuMemFree(address));
    allocate_filled(2 * MIB, 3);
}

ROLE(slow_importer)
{
    CUipcMemHandle handle = receive_handle(parent);
    CUdeviceptr unused;

    use_gpu(0);
    allocate(512);
    CUdeviceptr address = open_handle(handle);
    child_signal(parent);
    child_await(parent);
    assert_true(is_filled(address, 1, 2 * MIB));
    assert_cu(cuIpcCloseMemHandle(address));
    assert_gives(cuIpcOpenMemHandle(&unused, handle, LAZY), CUDA_ERROR_INVALID_HANDLE);
}

static void outlive_exporter(bool exporter_uses_pool)
{
    daemon_start(NULL);
    struct child *exporter = job_run("hasty_exporter", exporter_uses_pool ? "--pool" : NULL, NULL);

    pass_handle(exporter, job_run("slow_importer", POOLED, NULL));
}

TEST_ON(ON_FAKE, an_open_outlasts_the_exporters_free_and_exit)
{
    outlive_exporter(true);
}

TEST_ON(ON_FAKE, the_drivers_own_handles_go_to_the_driver)
{
    outlive_exporter(false);
}
