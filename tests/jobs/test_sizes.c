/* How large a GPU looks to a job. worker_sizes() checks that all the calls agree. */
#include "tests/jobs/worker.h"

/* What it is told is free is what it can allocate. */
static void check_size(const struct daemon_options *machine, const char *options, uint64_t total)
{
    struct daemon *daemon = machine_start(machine);
    struct job job = job_run(options);
    struct child *worker = worker_start(&job);

    assert_sees(worker, total, total);
    assert_gets(worker, 6 * MIB);
    assert_sees(worker, total, total - 6 * MIB);
    assert_gets_exactly(worker, total - 6 * MIB);
    assert_sees(worker, total, 0);
    assert_int_equal(job_figures(&job, 0).limit, total);
    children_kill();
    runners_kill();
    daemon_finish(daemon);
}

JOB_TEST(a_gpu_is_as_large_as_the_least_of_limit_quota_and_cap)
{
    static const char quota[] = "[users on gpus]\nmax_size = 25%\n";

    MUST(setenv("FAKECUDA_NVML_RESERVED", "100M", 1) == 0);
    check_size(NULL, "", GPU_SIZE);
    check_size(NULL, "--max-size 100MiB", 100 * MIB);
    check_size(NULL, "--max-size 50%", GPU_SIZE / 2);
    check_size(NULL, "--max-size 4GiB", GPU_SIZE);
    check_size(&(struct daemon_options){.config = quota}, "--max-size 50%", GPU_SIZE / 4);
    check_size(&(struct daemon_options){.config = quota, .max_size = "200MiB"}, "--max-size 50%", 200 * MIB);
}

TEST_IN_JOB(either_size_may_be_left_out, "--max-size 64MiB")
{
    size_t size;

    must_allocate(4 * MIB);
    CU_MUST(CU(cuMemGetInfo)(&size, NULL));
    assert_int_equal(size, 60 * MIB);
    CU_MUST(CU(cuMemGetInfo)(NULL, &size));
    assert_int_equal(size, 64 * MIB);
    CU_MUST(CU(cuMemGetInfo)(NULL, NULL));
    assert_int_equal(CU(cuDeviceTotalMem)(NULL, 0), CUDA_ERROR_INVALID_VALUE);
    assert_int_equal(CU(cuDeviceTotalMem)(&size, 7), CUDA_ERROR_INVALID_DEVICE);
}

JOB_TEST(what_others_use_is_not_free_and_what_they_leave_unused_is)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--max-size 900MiB"), other = job_run("");
    struct child *worker = worker_start(&job), *leaser = worker_start(NULL);

    worker_holding(&job, 100 * MIB);
    assert_sees(worker, 900 * MIB, 800 * MIB);
    worker_holding(&other, 200 * MIB);
    assert_sees(worker, 900 * MIB, 724 * MIB);
    worker_holding(NULL, 300 * MIB);
    assert_sees(worker, 900 * MIB, 424 * MIB);
    assert_true(worker_do(leaser, WORKER_LEASE, 128 * MIB));
    assert_sees(worker, 900 * MIB, 296 * MIB);
    assert_true(worker_do(leaser, WORKER_UNLEASE, 0) && worker_do(leaser, WORKER_TRIM, 0));
    WAIT_UNTIL(daemon_stats(daemon, 0).leased_bytes == 0);
    assert_sees(worker, 900 * MIB, 424 * MIB);
    assert_gets_exactly(worker, 424 * MIB);
}

ROLE(monitor)
{
    assert_int_equal(nvml_sizes(1).total, 64 * MIB);
    assert_int_equal(nvml_sizes(0).free, 24 * MIB);
    assert_int_equal(fake_calls(FAKECUDA_SELF, "cuInit"), 0);
}

JOB_TEST(nvml_shows_the_limit_to_a_program_without_cuda)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 64MiB");

    worker_holding(&job, 40 * MIB);
    child_finish(job_spawn(&job, "monitor", NULL));
}

JOB_TEST(a_gpu_that_the_daemon_does_not_serve_has_the_limit_too)
{
    MUST(setenv("FAKECUDA_NVML_RESERVED", "100M", 1) == 0);
    machine_start(&(struct daemon_options){.process.env = {"CUDA_VISIBLE_DEVICES=1"}});
    struct job job = job_run("--max-size 25%");
    struct child *worker = worker_start(&job);

    assert_sees(worker, 256 * MIB, 256 * MIB);
    assert_gets(worker, 56 * MIB);
    assert_sees(worker, 256 * MIB, 200 * MIB);
    assert_gets_exactly(worker, 200 * MIB);
    job_set_limit(&job, "300MiB");
    WAIT_UNTIL(worker_do(worker, WORKER_ALLOCATE, 44 * MIB));
    assert_sees(worker, 300 * MIB, 0);
}
