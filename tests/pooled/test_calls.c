/* Allocating and freeing, as the driver does it. */
#include <pthread.h>
#include <sys/wait.h>

#include "tests/pooled/job.h"

JOB_TEST(allocations_are_aligned_apart_and_from_the_pool)
{
    static const size_t sizes[] = {1, 255, 257, 513, 16 << 10, (16 << 10) + 1, 700000, MIB + 1, 3 * MIB + 256};
    CUdeviceptr addresses[3 * ARRAY_SIZE(sizes)];

    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
        addresses[i] = allocate_filled(sizes[i % ARRAY_SIZE(sizes)], (unsigned char)i);
        assert_int_equal(addresses[i] % 512, 0);
    }
    for (size_t i = 0; i < ARRAY_SIZE(addresses); i++) {
        assert_true(is_filled(addresses[i], (unsigned char)i, sizes[i % ARRAY_SIZE(sizes)]));
        assert_cu(cuMemFree(addresses[i]));
    }
    assert_int_equal(driver_allocations(), 0);
    assert_true(gpu_stats().leased_bytes > 0);
}

JOB_TEST(rows_get_the_drivers_pitch)
{
    CUdeviceptr address, base;
    size_t pitch, size;

    assert_cu(cuMemAllocPitch(&address, &pitch, 1000, 7, 4));
    assert_int_equal(pitch, 1024);
    assert_cu(cuMemGetAddressRange(&base, &size, address));
    assert_int_equal(size, 7 * 1024);
    assert_int_equal(driver_allocations(), 0);
    assert_cu(cuMemFree(address));

    assert_gives(cuMemAllocPitch(&address, &pitch, 1000, 7, 3), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAllocPitch(&address, NULL, 1000, 7, 4), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAllocPitch(&address, &pitch, 0, 7, 4), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAllocPitch(&address, &pitch, 1000, 0, 4), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAllocPitch(&address, &pitch, SIZE_MAX, 1, 4), CUDA_ERROR_OUT_OF_MEMORY);
    assert_gives(cuMemAllocPitch(&address, &pitch, GIB, SIZE_MAX / 4, 4), CUDA_ERROR_OUT_OF_MEMORY);
}

JOB_TEST(mistakes_get_the_drivers_errors_and_do_no_harm)
{
    CUdeviceptr freed = allocate(4096), kept = allocate_filled(4096, 7), unused;

    assert_gives(cuMemAlloc(&unused, 0), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAlloc(NULL, 1), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAlloc(&unused, SIZE_MAX), CUDA_ERROR_OUT_OF_MEMORY);
    assert_cu(cuMemFree(0));
    assert_cu(cuMemFree(freed));
    const CUdeviceptr wrong[] = {freed, kept + 512, (uintptr_t)&unused, UINT64_MAX};
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
        assert_gives(cuMemFree(wrong[i]), CUDA_ERROR_INVALID_VALUE);
        assert_gives(cuMemFreeAsync(wrong[i], NULL), CUDA_ERROR_INVALID_VALUE);
        assert_gives(cuIpcCloseMemHandle(wrong[i]), CUDA_ERROR_INVALID_VALUE);
    }
    assert_true(is_filled(kept, 7, 4096));

    assert_cu(cuCtxSetCurrent(NULL));
    assert_gives(cuMemAlloc(&unused, 1), CUDA_ERROR_INVALID_CONTEXT);
}

JOB_TEST(the_drivers_own_memory_is_freed_by_the_driver)
{
    CUdeviceptr managed, ordered;

    allocate(512);
    size_t before = free_memory();
    assert_cu(cuMemAllocManaged(&managed, 8 * MIB, CU_MEM_ATTACH_GLOBAL));
    assert_int_equal(free_memory(), before - 8 * MIB);
    assert_cu(cuMemFree(managed));
    assert_int_equal(free_memory(), before);
    assert_cu(cuMemAllocAsync(&ordered, MIB, NULL));
    assert_cu(cuMemFreeAsync(ordered, NULL));
    assert_gives(cuMemFreeAsync(ordered, NULL), CUDA_ERROR_INVALID_VALUE);
}

JOB_TEST(a_sticky_error_is_reported)
{
    CUdeviceptr address = allocate(512), unused;

    fakecuda_inject(&(struct fakecuda_fault){.call = "cuCtxSynchronize", .nth = 1, .error = 700, .sticky = 1});
    assert_gives(cuMemFree(address), CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_gives(cuMemAlloc(&unused, 512), CUDA_ERROR_ILLEGAL_ADDRESS);
}

/* ---- Captures ---- */

static CUresult end_capture(CUstream stream)
{
    CUgraph graph;

    return cuStreamEndCapture(stream, &graph);
}

static void relax(void)
{
    assert_cu(cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED}));
}

JOB_TEST(a_global_capture_forbids_allocating_and_freeing)
{
    CUdeviceptr address = allocate_filled(512, 1), unused;
    CUstream stream = create_stream();

    assert_cu(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    assert_gives(cuMemFreeAsync(address, stream), CUDA_ERROR_INVALID_VALUE);
    assert_gives(cuMemAlloc(&unused, 512), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_gives(cuMemFree(address), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_gives(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_true(is_filled(address, 1, 512));
    assert_cu(cuMemFree(address));
}

/* PyTorch empties its cache, and then allocates during the capture. */
JOB_TEST(allocating_in_relaxed_mode_spoils_no_capture)
{
    CUstream stream = create_stream();

    assert_cu(cuMemFree(allocate(32 * MIB)));
    assert_cu(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    relax();
    allocate(64 * MIB);
    allocate(512);
    assert_cu(end_capture(stream));
    assert_int_equal(driver_allocations(), 0);
}

JOB_TEST(a_free_that_cannot_wait_keeps_its_memory_until_one_can)
{
    CUdeviceptr address = allocate(MIB);
    CUstream stream = create_stream();
    size_t before = free_memory();

    queue_fill(address, 1, MIB);
    assert_cu(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    assert_cu(cuMemFree(address));
    assert_gives(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
    CUdeviceptr next = allocate(MIB);
    assert_int_not_equal(next, address);
    assert_gives(end_capture(stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_cu(cuMemFree(next));
    assert_int_equal(free_memory(), before + MIB);
}

/* ---- What a free waits for ---- */

JOB_TEST(a_free_waits_in_the_owning_context_whichever_is_current)
{
    CUcontext owners[] = {use_gpu(0), create_context(0)}, other = use_gpu(1), current;

    for (unsigned round = 0; round < 6; round++) {
        CUcontext owner = owners[round % 2], callers[] = {owner, other, NULL};

        /* With IPC a created context has the driver's own memory. */
        if (owner != owners[0] && test_variant == ON_IPC)
            continue;
        assert_cu(cuCtxSetCurrent(owner));
        CUdeviceptr address = allocate(MIB);
        struct work work = queue_fill(address, 1, MIB);
        assert_cu(cuCtxSetCurrent(callers[round / 2]));
        assert_cu(cuMemFree(address));
        assert_cu(cuCtxGetCurrent(&current));
        assert_ptr_equal(current, callers[round / 2]);
        assert_cu(cuCtxSetCurrent(owner));
        assert_true(has_run(work));
    }
}

static bool free_waits_for(CUcontext busy, CUcontext freeing)
{
    assert_cu(cuCtxSetCurrent(busy));
    struct work work = queue_fill(allocate(512), 1, 512);
    assert_cu(cuCtxSetCurrent(freeing));
    assert_cu(cuMemFree(allocate(512)));
    return has_run(work);
}

ROLE(with_peers)
{
    CUcontext owner = use_gpu(0);
    CUdeviceptr early = allocate(512);
    CUcontext peer = use_gpu(1), brief = create_context(1);

    assert_cu(cuCtxEnablePeerAccess(owner, 0));
    assert_true(free_waits_for(brief, owner));
    assert_cu(cuCtxDestroy(brief));
    assert_false(free_waits_for(peer, owner));

    assert_cu(cuCtxSetCurrent(peer));
    assert_cu(cuCtxEnablePeerAccess(owner, 0));
    assert_true(free_waits_for(peer, owner));
    assert_false(free_waits_for(owner, peer));

    assert_cu(cuCtxSetCurrent(owner));
    CUdeviceptr later = allocate(8 * MIB);
    assert_cu(cuCtxSetCurrent(peer));
    assert_true(fakecuda_kernel_can_reach(early, 512, true) && fakecuda_kernel_can_reach(later, 8 * MIB, true));
}

TEST_ON(ON_FAKE, a_free_waits_only_for_gpus_that_have_enabled_access)
{
    fake_set(FAKECUDA_PEER_ACCESS, 1);
    daemon_start(NULL);
    child_finish(job_run("with_peers", POOLED, NULL));
}

JOB_TEST(an_async_free_is_in_the_order_of_its_stream)
{
    CUdeviceptr address = allocate(MIB);
    CUstream stream = create_stream();
    struct device_gate *gate = device_gate_close(0, stream);

    assert_cu(cuMemsetD8Async(address, 1, MIB, stream));
    assert_cu(cuMemFreeAsync(address, stream));
    assert_gives(cuMemFree(address), CUDA_ERROR_INVALID_VALUE);
    CUdeviceptr next = allocate_filled(MIB, 2);
    device_gate_open(gate);
    assert_cu(cuStreamSynchronize(stream));
    assert_true(is_filled(next, 2, MIB));

    for (unsigned round = 0; round < 20; round++)
        assert_cu(cuMemFreeAsync(allocate(LIMIT / 2 + MIB), round % 2 ? stream : NULL));
    assert_int_equal(driver_allocations(), 0);
}

/* ---- Threads, forks and the exit ---- */

static void *churn(void *arg)
{
    CUdeviceptr held[8] = {0};
    size_t sizes[ARRAY_SIZE(held)];
    unsigned seed = *(unsigned *)arg;
    unsigned char value = (unsigned char)seed;
    CUcontext own = seed % 2 ? create_context(0) : use_gpu(0);
    CUstream stream = create_stream();

    for (unsigned round = 0; round < test_rounds(300); round++) {
        size_t i = (size_t)rand_r(&seed) % ARRAY_SIZE(held), size; // NOLINT(cert-msc30-c,cert-msc50-cpp)
        CUdeviceptr base;

        if (held[i]) {
            assert_true(is_filled(held[i], value, sizes[i]));
            assert_cu(cuMemGetAddressRange(&base, &size, held[i] + sizes[i] - 1));
            assert_true(base == held[i] && size == sizes[i]);
            assert_cu(round % 3 ? cuMemFree(held[i]) : cuMemFreeAsync(held[i], stream));
        }
        sizes[i] = 1 + ((size_t)rand_r(&seed) % (2 * MIB) >> round % 12); // NOLINT(cert-msc30-c,cert-msc50-cpp)
        held[i] = allocate_filled(sizes[i], value);
    }
    for (size_t i = 0; value % 2 == 0 && i < ARRAY_SIZE(held); i++)
        assert_cu(cuMemFree(held[i]));
    assert_cu(cuStreamSynchronize(stream));
    assert_cu(value % 2 ? cuCtxDestroy(own) : cuDevicePrimaryCtxRelease(0));
    return NULL;
}

JOB_TEST(threads_and_their_contexts_keep_apart)
{
    unsigned seeds[] = {1, 2, 3, 4, 5, 6};
    pthread_t threads[ARRAY_SIZE(seeds)];

    for (size_t i = 0; i < ARRAY_SIZE(seeds); i++)
        MUST(pthread_create(&threads[i], NULL, churn, &seeds[i]) == 0);
    for (size_t i = 0; i < ARRAY_SIZE(seeds); i++)
        MUST(pthread_join(threads[i], NULL) == 0);
    WAIT_UNTIL(free_memory() == LIMIT);
    allocate(LIMIT);
}

JOB_TEST(a_forked_child_is_refused_and_frees_nothing)
{
    CUdeviceptr address = allocate_filled(MIB, 3), other;
    CUipcMemHandle handle;

    pid_t pid = fork();
    MUST(pid >= 0);
    if (pid == 0) {
        assert_gives(cuMemAlloc(&other, MIB), CUDA_ERROR_NOT_INITIALIZED);
        assert_gives(cuMemFree(address), CUDA_ERROR_NOT_INITIALIZED);
        assert_gives(cuMemGetAddressRange(&other, NULL, address), CUDA_ERROR_NOT_INITIALIZED);
        assert_gives(cuIpcGetMemHandle(&handle, address), CUDA_ERROR_NOT_INITIALIZED);
        assert_gives(cuDevicePrimaryCtxReset(0), CUDA_ERROR_NOT_INITIALIZED);
        _exit(0);
    }
    assert_int_equal(process_wait(pid), 0);
    allocate_filled(MIB, 4);
    assert_true(is_filled(address, 3, MIB));
}

static CUdeviceptr left_for_exit[3];

static void free_while_the_driver_lives(void)
{
    assert_cu(cuMemFree(left_for_exit[0]));
    assert_cu(cuMemFreeAsync(left_for_exit[1], NULL));
    assert_cu(cuMemFree(allocate_filled(MIB, 1)));
}

static void free_after_the_driver(void)
{
    assert_gives(cuMemFree(left_for_exit[2]), CUDA_ERROR_DEINITIALIZED);
    assert_gives(cuDevicePrimaryCtxRelease(0), CUDA_ERROR_DEINITIALIZED);
}

ROLE(exiting)
{
    MUST(atexit(free_after_the_driver) == 0);
    use_gpu(0);
    MUST(atexit(free_while_the_driver_lives) == 0);
    for (size_t i = 0; i < ARRAY_SIZE(left_for_exit); i++)
        left_for_exit[i] = allocate(MIB);
}

TEST_ON(ON_FAKE, exit_handlers_get_the_drivers_answers)
{
    daemon_start(NULL);
    child_finish(job_run("exiting", POOLED, NULL));
}
