/* When others are in a job's way: the daemon makes room, and then the call waits its turn. */
#include "tests/jobs/worker.h"
#include "tests/support/models.h"
#include "tests/support/raw.h"

#define ROOM (256 * MIB)

enum obstacle {
    CAP,
    QUOTA,
    DRIVER
};

/* A machine on which the pool can have ROOM. */
static struct daemon *start_with(enum obstacle obstacle)
{
    struct daemon *daemon = machine_start(
        &(struct daemon_options){.max_size = obstacle == CAP ? "256MiB" : NULL,
                                 .idle_timeout = "1h",
                                 .config = obstacle == QUOTA ? "[users on gpus]\nmax_size = 256MiB\n" : ""});

    if (obstacle == DRIVER)
        worker_holding(NULL, GPU_SIZE - ROOM);
    return daemon;
}

static void check_making_room(enum obstacle obstacle)
{
    struct daemon *daemon = start_with(obstacle);
    struct job job = job_run("");
    struct child *worker = worker_start(&job), *leaser = worker_start(NULL);
    gpupool *pool = test_connect(NULL);

    assert_true(worker_do(leaser, WORKER_LEASE, 128 * MIB));
    assert_true(worker_do(leaser, WORKER_UNLEASE, 0) && worker_do(leaser, WORKER_TRIM, 0));
    WAIT_UNTIL(daemon_stats(daemon, 0).leased_bytes == 0);
    assert_gets(worker, ROOM);
    worker_free(worker);

    assert_true(worker_do(leaser, WORKER_LEASE, 128 * MIB) && worker_do(leaser, WORKER_UNLEASE, 0));
    assert_gets(worker, ROOM);
    worker_free(worker);

    sample_publish(pool, "model", 4 * MIB, 7, BUNDLE_OPTIONS(.flags = GPUPOOL_BUNDLE_SPILLABLE));
    assert_gets_exactly(worker, ROOM);
    assert_int_equal(job_figures(&job, 0).refusals, 1);
    worker_free(worker);
    assert_named_sample(pool, "model", 7);

    gpupool_bundle *sleeper = model_new(pool, "sleeper", MODEL_SIZE);
    assert_gets(worker, ROOM);
    assert_loaded(pool, "");
    worker_free(worker);
    model_use(sleeper);
    bundles_remove_all(pool);
}

static void check_waiting(enum obstacle obstacle, const char *reason)
{
    start_with(obstacle);
    struct job hog = job_run("--label hog"), hasty = job_run(""), brief = job_run("--wait 100ms");
    struct job patient = job_run("--wait forever");
    struct child *holder = worker_holding(&hog, 200 * MIB), *waiter = worker_start(&patient);

    assert_refused(worker_start(&hasty), 100 * MIB);
    job_fail(&hasty, reason);
    assert_runner_said(&hasty, "job hog (pid");
    assert_runner_said(&hasty, "holds the most, 200 MiB");
    assert_refused(worker_start(&brief), 100 * MIB);
    job_fail(&brief, "holds the most, 200 MiB");
    assert_runner_said(&brief, "(waited ");
    worker_wait_for(waiter, &patient, 100 * MIB);
    worker_free(holder);
    assert_true(worker_answer(waiter));
    assert_int_equal(job_figures(&patient, 0).refusals, 0);
}

JOB_TEST(idle_nodes_empty_leases_and_bundles_make_room_under_the_cap)
{
    check_making_room(CAP);
}

JOB_TEST(idle_nodes_empty_leases_and_bundles_make_room_under_the_quota)
{
    check_making_room(QUOTA);
}

JOB_TEST(idle_nodes_empty_leases_and_bundles_make_room_in_the_driver)
{
    check_making_room(DRIVER);
}

JOB_TEST(a_job_waits_for_the_cap_or_is_told_who_has_it)
{
    check_waiting(CAP, "200 MiB of its cap of 256 MiB is in use");
}

JOB_TEST(a_job_waits_for_the_quota_or_is_told_who_has_it)
{
    check_waiting(QUOTA, "uses 200 MiB of its quota of 256 MiB");
}

JOB_TEST(a_job_waits_for_the_driver_or_is_told_who_has_it)
{
    check_waiting(DRIVER, "and other programs and CUDA contexts the rest");
}

JOB_TEST(a_wait_that_runs_out_in_the_driver_is_still_told)
{
    start_with(DRIVER);
    struct job hog = job_run(""), job = job_run("--wait 20ms");
    struct child *worker = worker_start(&job);

    worker_holding(&hog, 200 * MIB);
    fake_inject((struct fakecuda_fault){.pid = worker->pid, .call = "cuMemAlloc", .delay_ms = 40});
    assert_refused(worker, 100 * MIB);
    job_fail(&job, "(waited ");
}

JOB_TEST(a_job_waits_for_a_program_outside_the_pool)
{
    machine_start(NULL);
    struct job job = job_run("--wait forever");
    struct child *outsider = worker_holding(NULL, 800 * MIB), *worker = worker_holding(&job, 100 * MIB);

    worker_wait_for(worker, &job, 400 * MIB);
    assert_int_equal(job_figures(&job, 0).used, 100 * MIB);
    child_kill(outsider);
    assert_true(worker_answer(worker));
    assert_int_equal(job_figures(&job, 0).peak, 500 * MIB);
}

/* A program that sizes itself by trying starts with all that the GPU has, beside which no CUDA context would fit. */
JOB_TEST(a_first_allocation_of_the_whole_gpu_does_not_wait)
{
    machine_start(NULL);
    struct job job = job_run("--wait forever");
    struct child *worker = worker_start(&job);

    worker_holding(NULL, 8 * MIB); /* stands for the job's own CUDA context */
    assert_refused(worker, GPU_SIZE);
    assert_gets(worker, GPU_SIZE - 8 * MIB);
}

TEST_ON(ON_VMM | NEEDS_FAKE | NEEDS_ROOT, a_refusal_names_another_user_but_not_their_job)
{
    start_with(CAP);
    struct job hog = job_run("--label secret"), job = job_run("");
    struct process_options options = job_member_options(&job.run, NULL);

    worker_holding(&hog, ROOM);
    options.uid = UID_ALICE;
    struct child *stranger = child_start("worker", &options);
    assert_true(worker_answer(stranger));
    assert_refused(stranger, MIB);
    assert_contains(program_run(NULL, "gpupoolctl", "clients", "--json", NULL).output,
                    "is in use; uid 0 holds the most, 256 MiB");
    runners_kill();
}

JOB_TEST(jobs_and_leases_wait_in_one_line)
{
    struct daemon *daemon = start_with(CAP);
    struct job hog = job_run(""), early = job_run("--wait forever"), late = job_run("--wait forever");
    struct child *holder = worker_holding(&hog, ROOM), *first = worker_start(&early), *third = worker_start(&late);
    struct raw second = raw_session(daemon->socket.chars);

    worker_wait_for(first, &early, 200 * MIB);
    uint64_t hold = raw_ask_lease(&second, 0, 180 * MIB, -1);
    WAIT_UNTIL(daemon_stats(daemon, 0).waiting == 2);
    worker_wait_for(third, &late, 160 * MIB);
    worker_free(holder);
    assert_true(worker_answer(first));
    assert_int_equal(daemon_stats(daemon, 0).waiting, 2);
    worker_free(first);
    assert_int_equal(raw_await_lease(&second).status, GPUPOOL_OK);
    assert_false(child_has_spoken(third));
    raw_release(&second, hold);
    assert_true(worker_answer(third));
    raw_close(&second);
}

JOB_TEST(a_signal_a_lower_limit_and_a_kill_each_end_a_wait)
{
    struct daemon *daemon = start_with(CAP);
    struct job hog = job_run(""), job = job_run("--wait forever");
    struct child *worker = worker_start(&job), *killed = worker_start(&job);

    worker_holding(&hog, ROOM);
    worker_wait_for(killed, &job, 100 * MIB);
    child_kill(killed);
    WAIT_UNTIL(daemon_stats(daemon, 0).waiting == 0);
    worker_wait_for(worker, &job, 100 * MIB);
    job_set_limit(&job, "50MiB");
    assert_false(worker_answer(worker));
    worker_wait_for(worker, &job, 50 * MIB);
    MUST(kill(job.run.runner, SIGINT) == 0);
    assert_false(worker_answer(worker));
}

JOB_TEST(a_new_process_waits_for_what_a_raised_limit_allows)
{
    start_with(CAP);
    struct job hog = job_run(""), job = job_run("--max-size 10MiB --wait forever");
    struct child *holder = worker_holding(&hog, ROOM), *worker = worker_start(&job);

    job_set_limit(&job, "100MiB");
    worker_wait_for(worker, &job, 100 * MIB);
    sleep_ms(1300); /* longer than a process gives the daemon to refuse what is beyond its limit */
    worker_free(holder);
    assert_true(worker_answer(worker));
}
