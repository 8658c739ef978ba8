/* The end of a context frees its allocations, and no others. */
#include "tests/pooled/job.h"

static bool is_active(int ordinal)
{
    unsigned flags;
    int active;

    assert_cu(cuDevicePrimaryCtxGetState(ordinal, &flags, &active));
    return active;
}

/* Most of the limit, with work queued on it. */
static CUdeviceptr allocate_most(void)
{
    CUdeviceptr address = allocate(LIMIT - 8 * MIB);

    queue_fill(address, 1, 4096);
    return address;
}

static void assert_freed(CUdeviceptr address)
{
    assert_gives(cuMemGetAddressRange(NULL, NULL, address), CUDA_ERROR_NOT_FOUND);
    assert_gives(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
}

JOB_TEST(the_last_release_ends_the_primary_context)
{
    for (unsigned round = 0; round < 3; round++) {
        CUdeviceptr kept = allocate_filled(512, 5), address = allocate_most();

        assert_cu(cuMemFreeAsync(allocate(512), create_stream()));
        use_gpu(0);
        assert_cu(cuDevicePrimaryCtxRelease(0));
        assert_true(is_filled(kept, 5, 512));

        assert_cu(cuDevicePrimaryCtxRelease(0));
        assert_false(is_active(0));
        WAIT_UNTIL(gpu_stats().leased_bytes == 0);
        use_gpu(0);
        assert_freed(address);
    }
    assert_int_equal(driver_allocations(), 0);
}

JOB_TEST(a_reset_frees_only_the_primary_contexts_memory)
{
    CUcontext created = create_context(0);
    CUdeviceptr of_created = allocate_filled(512, 6);
    CUcontext second = use_gpu(1);
    CUdeviceptr of_second = allocate_filled(512, 7);

    for (unsigned round = 0; round < 3; round++) {
        use_gpu(0);
        CUdeviceptr address = allocate_most();
        assert_cu(cuDevicePrimaryCtxReset(0));
        assert_false(is_active(0));
        use_gpu(0);
        assert_freed(address);
    }
    assert_true(is_filled(allocate_filled(512, 8), 8, 512));
    assert_cu(cuCtxSetCurrent(created));
    assert_true(is_filled(of_created, 6, 512));
    assert_cu(cuMemFree(of_created));
    assert_cu(cuCtxSetCurrent(second));
    assert_true(is_filled(of_second, 7, 512));
    assert_cu(cuMemFree(of_second));
}

JOB_TEST(destroying_or_detaching_a_context_frees_its_memory)
{
    CUresult (*attach)(CUcontext *, unsigned) = device_driver_symbol("cuCtxAttach");
    CUresult (*detach)(CUcontext) = device_driver_symbol("cuCtxDetach");
    CUcontext other = create_context(0);
    CUdeviceptr kept = allocate_filled(512, 9);

    for (unsigned round = 0; round < 4; round++) {
        CUcontext context = create_context(0);
        CUdeviceptr small = allocate_filled(512, 1), address = allocate_most();

        assert_cu(attach(&context, 0));
        assert_cu(detach(context));
        assert_true(is_filled(small, 1, 512));
        assert_cu(round % 2 ? detach(context) : cuCtxDestroy(context));
        assert_cu(cuCtxSetCurrent(other));
        assert_freed(small);
        assert_freed(address);
    }
    assert_true(is_filled(kept, 9, 512));
    assert_int_equal(driver_allocations(), test_variant == ON_IPC ? 9 : 0);
}

ROLE(without_primary)
{
    assert_cu(cuInit(0));
    create_context(0);
    assert_cu(cuMemFree(allocate_filled(MIB, 1)));
    assert_false(is_active(0) || is_active(1));
}

TEST_ON(ON_FAKE, no_primary_context_is_made)
{
    daemon_start(NULL);
    child_finish(job_run("without_primary", POOLED, NULL));
}

JOB_TEST(after_a_green_context_only_primary_ones_are_served)
{
    CUresult (*from_green)(CUcontext *, void *) = NULL;
    CUcontext unused;

    assert_cu(cuGetProcAddress("cuCtxFromGreenCtx", (void **)&from_green, 12040, 0, NULL));
    assert_gives(from_green(&unused, NULL), CUDA_ERROR_NOT_SUPPORTED);
    allocate(512);
    assert_int_equal(driver_allocations(), 0);
    create_context(0);
    allocate(512);
    assert_int_equal(driver_allocations(), 1);
}

ROLE(ends_under_a_peer)
{
    CUcontext peer = use_gpu(1), owner = create_context(0);
    CUdeviceptr address = allocate(MIB);

    assert_cu(cuCtxSetCurrent(peer));
    assert_cu(cuCtxEnablePeerAccess(owner, 0));
    struct work work = queue_fill(address, 1, MIB);
    assert_cu(cuCtxDestroy(owner));
    assert_true(has_run(work));
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_peers_work_ends_before_the_memory_is_reused)
{
    fake_set(FAKECUDA_PEER_ACCESS, 1);
    daemon_start(NULL);
    child_finish(job_run("ends_under_a_peer", POOLED, NULL));
}

/* The library's thread hands back each lease as soon as its free has run, and is slow about it. */
ROLE(ends_contexts_under_upkeep)
{
    fakecuda_inject(&(struct fakecuda_fault){.call = "cuCtxPushCurrent", .delay_ms = 3});
    for (unsigned round = 0; round < 20; round++) {
        use_gpu(0);
        CUdeviceptr address = allocate(MIB);
        uint64_t pushes = fakecuda_calls(FAKECUDA_SELF, "cuCtxPushCurrent");
        assert_cu(cuMemFreeAsync(address, create_stream()));
        WAIT_UNTIL(fakecuda_calls(FAKECUDA_SELF, "cuCtxPushCurrent") > pushes);
        assert_cu(cuDevicePrimaryCtxRelease(0));
        assert_false(is_active(0));
    }
}

TEST_ON(ON_FAKE, the_librarys_thread_is_out_of_a_context_that_ends)
{
    daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    child_finish(job_run("ends_contexts_under_upkeep", POOLED, NULL));
}
