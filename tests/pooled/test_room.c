/* The job's limit, waiting for others, and a daemon that is away. */
#include "tests/fakecuda/nvml/nvml.h"
#include "tests/pooled/job.h"

/* ---- The limit ---- */

static uint64_t fill_limit(size_t size)
{
    static CUdeviceptr addresses[LIMIT / (16 << 10) + 1];
    size_t count = 0;
    CUresult result;

    while ((result = cuMemAlloc(&addresses[count], size)) == CUDA_SUCCESS)
        count++;
    assert_gives(result, CUDA_ERROR_OUT_OF_MEMORY);
    for (size_t i = 0; i < count; i++)
        assert_cu(cuMemFree(addresses[i]));
    return count * size;
}

JOB_TEST(each_size_in_turn_gets_nearly_the_whole_limit)
{
    static const size_t exact[] = {64 << 10, LIMIT, MIB, 32 * MIB, 2 * MIB};
    static const size_t odd[] = {100000, 3 * MIB + 1, 10 * MIB - 1000};

    for (size_t i = 0; i < ARRAY_SIZE(exact); i++)
        assert_int_equal(fill_limit(exact[i]), LIMIT);
    /* No worse than the driver, which rounds the second up to 4 MiB. */
    for (size_t i = 0; i < ARRAY_SIZE(odd); i++)
        assert_in_range(fill_limit(odd[i]), LIMIT / 100 * 75, LIMIT);
    assert_int_equal(driver_allocations(), 0);
}

JOB_TEST(a_small_allocation_keeps_no_large_lease_from_the_next)
{
    assert_cu(cuMemFree(allocate(200 * MIB)));
    allocate(10 * MIB);
    assert_cu(cuMemFree(allocate(LIMIT - 10 * MIB)));
    allocate(120 * MIB);
    allocate(126 * MIB);
}

ROLE(mixer)
{
    uint64_t kept = UINT64_MAX;
    CUdeviceptr address;
    CUmemoryPool pool;

    use_gpu(0);
    assert_cu(cuDeviceGetDefaultMemPool(&pool, 0));
    assert_cu(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept));
    size_t all = free_memory();
    for (unsigned round = 0; round < 2; round++) {
        assert_cu(cuMemFree(allocate(all)));
        assert_cu(cuMemAllocAsync(&address, all, NULL));
        assert_cu(cuMemFreeAsync(address, NULL));
        assert_cu(cuStreamSynchronize(NULL));
        assert_cu(cuMemFreeAsync(allocate(all), NULL));
        assert_cu(cuMemAllocManaged(&address, all, CU_MEM_ATTACH_GLOBAL));
        assert_cu(cuMemFree(address));
    }
    assert_cu(cuMemAllocManaged(&address, all / 2, CU_MEM_ATTACH_GLOBAL));
    allocate(all / 2);
    assert_int_equal(free_memory(), 0);
    assert_int_equal(driver_allocations(), 0);
}

TEST_ON(ON_FAKE, leases_and_the_drivers_pools_give_way_to_each_other)
{
    daemon_start(NULL);
    child_finish(job_run("mixer", POOLED, NULL));
}

ROLE(holder)
{
    use_gpu(0);
    CUdeviceptr address = allocate(128 * MIB);
    child_signal(parent);
    child_await(parent);
    assert_cu(cuMemFree(address));
}

static struct child *start_holder(void)
{
    struct child *holder = job_run("holder", NULL);

    child_await(holder);
    return holder;
}

TEST_ON(ON_FAKE, a_job_does_not_wait_in_line_for_its_own_spare_memory)
{
    daemon_start(&(struct daemon_options){.max_size = "256MiB"});
    struct child *holder = start_holder();

    child_finish(job_run("mixer", POOLED, "--wait", "1h", NULL));
    child_signal(holder);
    child_finish(holder);
}

static size_t free_by_nvml(void)
{
    struct nvml_memory memory;
    struct nvml_device *device;

    assert_int_equal(nvmlInit_v2(), 0);
    assert_int_equal(nvmlDeviceGetHandleByIndex_v2(0, &device), 0);
    assert_int_equal(nvmlDeviceGetMemoryInfo(device, &memory), 0);
    assert_true(memory.total == LIMIT && memory.used == LIMIT - memory.free);
    return memory.free;
}

JOB_TEST(the_free_figure_moves_with_each_allocation)
{
    static const size_t sizes[] = {512, 4096, 100 << 10, 3 * MIB, 3 * MIB, 40 * MIB};
    CUdeviceptr addresses[ARRAY_SIZE(sizes)];
    size_t expected = LIMIT;

    for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
        size_t n = i % ARRAY_SIZE(sizes);

        if (i == n)
            addresses[n] = allocate(sizes[n]);
        else
            assert_cu(cuMemFree(addresses[n]));
        expected += i == n ? -sizes[n] : sizes[n];
        assert_int_equal(free_memory(), expected);
        assert_int_equal(free_by_nvml(), expected);
    }
}

/* ---- Waiting ---- */

static void ignore_signal(int number)
{
    (void)number;
}

/* Reports the result of one allocation, and ends badly if that has failed. */
ROLE(asker)
{
    CUdeviceptr address;
    size_t size;

    MUST(signal(SIGINT, ignore_signal) != SIG_ERR);
    use_gpu(0);
    RECEIVE(parent, size);
    CUresult result = cuMemAlloc(&address, size);
    assert_int_equal(driver_allocations(), 0);
    SEND(parent, result);
    exit(result == CUDA_SUCCESS ? 0 : 3);
}

static struct child *ask(size_t size, const char *wait)
{
    struct child *asker = job_run("asker", POOLED, wait ? "--wait" : NULL, wait, NULL);

    SEND(asker, size);
    return asker;
}

static void assert_refused(struct child *asker)
{
    CUresult result;

    RECEIVE(asker, result);
    assert_gives(result, CUDA_ERROR_OUT_OF_MEMORY);
    assert_int_equal(child_wait(asker), 3);
    char *log = file_read(scratch_path("job.log").chars);
    assert_contains(log, "the job was refused memory");
    free(log);
    MUST(truncate(scratch_path("job.log").chars, 0) == 0);
}

TEST_ON(ON_FAKE, a_job_waits_for_others_but_never_for_its_own_limit)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "300MiB"});
    struct child *holder = start_holder();

    assert_refused(ask(LIMIT + 1, "1h"));
    assert_refused(ask(LIMIT, NULL));
    assert_refused(ask(LIMIT, "50ms"));

    struct child *interrupted = ask(LIMIT, "1h");
    WAIT_UNTIL(daemon_stats(daemon, 0).waiting == 1);
    MUST(kill(interrupted->pid, SIGINT) == 0);
    assert_refused(interrupted);

    struct child *patient = ask(LIMIT, "1h");
    WAIT_UNTIL(daemon_stats(daemon, 0).waiting == 1);
    child_signal(holder);
    child_finish(holder);
    child_finish(patient);
}

ROLE(looper)
{
    use_gpu(0);
    for (unsigned round = 0; round < 1000; round++) {
        CUdeviceptr small = allocate(100 + round), large = allocate(40 * MIB), medium = allocate(3 * MIB);

        assert_cu(cuMemFree(large));
        assert_cu(cuMemFree(small));
        assert_cu(cuMemFree(medium));
        if (round != 2)
            continue;
        child_signal(parent);
        child_await(parent);
    }
    assert_int_equal(driver_allocations(), 0);
    child_signal(parent);
}

TEST_ON(ON_FAKE, an_inner_loop_needs_neither_the_daemon_nor_the_driver)
{
    struct daemon *daemon = daemon_start(NULL);
    struct child *looper = job_run("looper", POOLED, NULL);

    child_await(looper);
    process_pause(daemon->pid);
    child_signal(looper);
    child_await(looper);
    process_resume(daemon->pid);
    child_finish(looper);
}

ROLE(busy)
{
    use_gpu(0);
    assert_cu(cuMemFree(allocate(200 * MIB)));
    child_signal(parent);
    WAIT_UNTIL(cuMemFree(allocate(512)) == CUDA_SUCCESS && child_has_spoken(parent));
}

TEST_ON(ON_FAKE, an_empty_lease_goes_to_another_job)
{
    daemon_start(&(struct daemon_options){.max_size = "300MiB"});
    struct child *busy = job_run("busy", POOLED, NULL);

    child_await(busy);
    child_finish(ask(LIMIT, "1h"));
    child_signal(busy);
    child_finish(busy);
}

/* ---- When the pool cannot serve ---- */

ROLE(survivor)
{
    CUdeviceptr unused;

    use_gpu(0);
    CUdeviceptr kept = allocate_filled(MIB, 1), large = allocate(200 * MIB);
    child_signal(parent);
    child_await(parent);

    /* The limit holds without a daemon, and the lease that is given up makes room under it. */
    assert_cu(cuMemFree(large));
    WAIT_UNTIL(cuMemFree(allocate(200 * MIB)) == CUDA_SUCCESS && driver_allocations() > 0);
    large = allocate(200 * MIB);
    assert_gives(cuMemAlloc(&unused, 100 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    child_signal(parent);
    child_await(parent);

    assert_cu(cuMemFree(large));
    uint64_t before;
    WAIT_UNTIL((before = driver_allocations(), cuMemFree(allocate(200 * MIB)), driver_allocations() == before));
    assert_true(is_filled(kept, 1, MIB));
    assert_gives(cuIpcGetMemHandle(&(CUipcMemHandle){0}, kept), CUDA_ERROR_INVALID_HANDLE);
    assert_cu(cuMemFree(kept));
    allocate(LIMIT);
}

TEST_ON(ON_FAKE, a_job_runs_on_while_the_daemon_is_away)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct child *survivor = job_run("survivor", POOLED, NULL);

    child_await(survivor);
    daemon_kill(daemon);
    child_signal(survivor);
    child_await(survivor);
    daemon_launch(daemon);
    child_signal(survivor);
    child_finish(survivor);
}

JOB_TEST(the_driver_serves_if_a_node_cannot_be_mapped)
{
    const char *call = test_variant == ON_IPC ? "cuIpcOpenMemHandle_v2" : "cuMemMap";
    CUdeviceptr unused;

    fakecuda_inject(&(struct fakecuda_fault){.call = call, .error = CUDA_ERROR_UNKNOWN});
    CUdeviceptr address = allocate_filled(2 * MIB, 1);
    assert_int_equal(driver_allocations(), 1);
    assert_gives(cuMemAlloc(&unused, LIMIT), CUDA_ERROR_OUT_OF_MEMORY);
    assert_cu(cuMemFree(address));
    assert_int_equal(free_memory(), LIMIT);
}

ROLE(on_second_gpu)
{
    CUdeviceptr unused;

    use_gpu(1);
    allocate(LIMIT - 2 * MIB);
    assert_int_equal(driver_allocations(), 1);
    assert_gives(cuMemAlloc(&unused, 4 * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    use_gpu(0);
    allocate(LIMIT);
    assert_int_equal(driver_allocations(), 1);
}

TEST_ON(ON_FAKE, the_driver_serves_a_gpu_that_the_daemon_does_not)
{
    daemon_start(&(struct daemon_options){.process.env = {"CUDA_VISIBLE_DEVICES=0"}});
    child_finish(job_run("on_second_gpu", POOLED, NULL));
}
