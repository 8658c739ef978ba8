/* A job runs on when the daemon or its driver fails, and keeps its limit. */
#include "tests/jobs/worker.h"

static void check_restart(bool has_store, int signal)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = has_store});
    struct job job = job_run("--max-size 50MiB --label train");
    struct child *first = worker_holding(&job, 20 * MIB), *second = worker_holding(&job, 20 * MIB);

    job_set_limit(&job, "200MiB");
    assert_gets(first, 20 * MIB);
    daemon_restart(daemon, signal);
    WAIT_UNTIL(job_figures(&job, 0).used == 60 * MIB && job_figures(&job, 0).limit == 200 * MIB);
    assert_sees(first, 200 * MIB, 140 * MIB);
    assert_gets(worker_start(&job), 40 * MIB);
    assert_gets_exactly(second, 100 * MIB);
    child_kill(first);
    assert_gets_exactly(second, 40 * MIB);
    job_fail(&job, "job train (pid");
}

JOB_TEST(a_job_keeps_its_count_and_a_changed_limit_through_a_killed_daemon)
{
    check_restart(true, SIGKILL);
}

JOB_TEST(a_job_keeps_its_count_and_a_changed_limit_through_an_orderly_restart)
{
    check_restart(true, SIGTERM);
}

JOB_TEST(a_job_tells_a_daemon_without_a_store_what_a_killed_one_knew)
{
    check_restart(false, SIGKILL);
}

JOB_TEST(a_job_tells_a_daemon_without_a_store_what_a_stopped_one_knew)
{
    check_restart(false, SIGTERM);
}

JOB_TEST(a_restart_leaves_the_peak_as_it_was)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = true});
    struct job job = job_run("");
    struct child *worker = worker_holding(&job, 20 * MIB);

    assert_gets(worker, 100 * MIB);
    worker_free(worker);
    assert_gets(worker, 2 * MIB);
    assert_int_equal(job_figures(&job, 0).peak, 120 * MIB);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(job_figures(&job, 0).used == 22 * MIB);
    assert_int_equal(job_figures(&job, 0).peak, 120 * MIB);
}

JOB_TEST(the_store_keeps_a_stopped_jobs_memory_limit_and_reservation)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = true, .max_size = "300MiB"});
    struct job job = job_run("--reserve 200MiB --max-size 200MiB"), other = job_run("");
    struct child *owner = worker_holding(&job, 100 * MIB), *rival = worker_start(&other);

    process_pause(job.run.runner);
    process_pause(owner->pid);
    job_set_limit(&job, "250MiB");
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(job_figures(&job, 0).limit, 250 * MIB);
    assert_gets_exactly(rival, 100 * MIB);
    worker_free(rival);
    process_resume(job.run.runner);
    process_resume(owner->pid);
    assert_gets_exactly(owner, 150 * MIB);
}

JOB_TEST(a_job_that_is_killed_while_the_daemon_is_down_leaves_nothing)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = true});
    struct job job = job_run("");

    worker_holding(&job, 100 * MIB);
    daemon_kill(daemon);
    children_kill();
    runners_kill();
    daemon_launch(daemon);
    WAIT_UNTIL(daemon_stats(daemon, 0).reserved_bytes == 0);
}

JOB_TEST(a_wait_goes_on_through_a_restart)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = true, .max_size = "256MiB"});
    struct job hog = job_run(""), job = job_run("--wait forever");
    struct child *holder = worker_holding(&hog, 200 * MIB), *waiter = worker_start(&job);

    worker_wait_for(waiter, &job, 100 * MIB);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(job_figures(&job, 0).waiting == 100 * MIB);
    worker_free(holder);
    assert_true(worker_answer(waiter));
}

JOB_TEST(the_first_job_to_come_back_does_not_get_what_the_others_have)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.max_size = "256MiB"});
    struct job hog = job_run(""), job = job_run("--wait forever");
    struct child *holder = worker_holding(&hog, 200 * MIB), *waiter = worker_holding(&job, 2 * MIB);

    worker_wait_for(waiter, &job, 100 * MIB);
    process_pause(holder->pid);
    daemon_restart(daemon, SIGKILL);
    uint64_t restarted = now_ns();
    WAIT_UNTIL(job_figures(&job, 0).used > 0);
    sleep_ms(100);
    process_resume(holder->pid);
    WAIT_UNTIL(job_figures(&hog, 0).used == 200 * MIB);
    if (now_ns() - restarted > 800 * NS_PER_MS)
        skip_because("the machine is too busy for a job to come back within the daemon's first second");
    WAIT_UNTIL(job_figures(&job, 0).waiting == 100 * MIB || child_has_spoken(waiter));
    assert_false(child_has_spoken(waiter));
}

JOB_TEST(a_runner_renews_its_reservation_with_a_daemon_that_has_no_store)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.max_size = "300MiB"});
    struct job job = job_run("--reserve 200MiB");
    struct child *owner = worker_holding(&job, 50 * MIB);

    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(job_figures(&job, 0).reserved == 200 * MIB);
    struct job other = job_run("");
    assert_gets_exactly(worker_start(&other), 100 * MIB);
    assert_gets_exactly(owner, 150 * MIB);
}

static void check_absence(bool socket_stays)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = socket_stays});
    struct job job = job_run("--max-size 300MiB");
    struct child *worker = worker_holding(&job, 100 * MIB);

    daemon_kill(daemon);
    assert_sees(worker, 300 * MIB, 200 * MIB);
    assert_refused(worker, 202 * MIB);
    assert_gets(worker, 100 * MIB);
    assert_gets_exactly(worker, 100 * MIB);
    worker_free(worker);
    daemon_launch(daemon);
    WAIT_UNTIL(job_figures(&job, 0).used == 200 * MIB);
    assert_gets_exactly(worker_start(&job), 100 * MIB);
}

JOB_TEST(without_a_daemon_a_job_goes_on_within_its_limit)
{
    check_absence(false);
}

JOB_TEST(a_job_goes_on_while_only_the_daemons_socket_is_there)
{
    check_absence(true);
}

JOB_TEST(without_a_daemon_each_process_has_a_share_of_what_the_limit_leaves)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.managed = true});
    struct job job = job_run("--max-size 600MiB --wait forever");
    struct child *first = worker_holding(&job, 100 * MIB), *second = worker_holding(&job, 100 * MIB);

    daemon_kill(daemon);
    worker_order(second, WORKER_ALLOCATE, 300 * MIB);
    assert_gets(first, 150 * MIB);
    assert_false(child_has_spoken(second));
    daemon_launch(daemon);
    assert_false(worker_answer(second));
    assert_gets_exactly(second, 250 * MIB);
}

JOB_TEST(a_stopped_daemon_holds_up_no_refusal)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--max-size 100MiB --wait forever");
    struct child *worker = worker_holding(&job, 100 * MIB);

    process_pause(daemon->pid);
    assert_refused(worker, 1);
    worker_free(worker);
    assert_gets(worker, 100 * MIB);
    process_resume(daemon->pid);
}

JOB_TEST(a_job_is_counted_again_on_a_gpu_that_comes_late)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--max-size 300MiB");
    struct child *worker = worker_holding(&job, 100 * MIB);

    fake_set(FAKECUDA_NOT_READY, 1);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(daemon_client(daemon, worker->pid).session != 0);
    assert_gets(worker, 100 * MIB);
    fake_set(FAKECUDA_NOT_READY, FAKECUDA_UNSET);
    daemon_reload(daemon, "");
    WAIT_UNTIL(job_figures(&job, 0).used == 200 * MIB);
    assert_gets_exactly(worker, 100 * MIB);
}

JOB_TEST(a_job_goes_on_while_the_daemons_driver_fails)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--reserve 100MiB --max-size 300MiB"), other = job_run("--wait forever");
    struct child *owner = worker_holding(&job, 50 * MIB), *rival = worker_start(&other);
    struct child *outsider = worker_holding(NULL, 500 * MIB);
    gpupool *pool = test_connect(NULL);

    fake_inject((struct fakecuda_fault){.pid = daemon->pid, .onward = 1, .nth = 1, .error = CUDA_ERROR_UNKNOWN});
    assert_gets(rival, 100 * MIB);
    assert_int_not_equal(gpupool_alloc(pool, 0, MIB, &(void *){NULL}), GPUPOOL_OK);
    WAIT_UNTIL(daemon_unavailable(daemon).unavailable);
    assert_gets_exactly(owner, 250 * MIB);
    assert_sees(owner, 300 * MIB, 0);
    worker_order(rival, WORKER_ALLOCATE, 400 * MIB);
    WAIT_UNTIL(job_figures(&other, 0).waiting == 400 * MIB);
    worker_free(outsider);
    assert_true(worker_answer(rival));
}

JOB_TEST(a_runner_that_comes_back_late_reserves_only_what_the_cap_has_left)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.max_size = "300MiB"});
    struct job late = job_run("--reserve 200MiB");

    process_pause(late.run.runner);
    daemon_restart(daemon, SIGKILL);
    struct job other = job_run("");
    worker_holding(&other, 250 * MIB);
    process_resume(late.run.runner);
    WAIT_UNTIL(job_figures(&late, 0).reserved > 0);
    assert_int_equal(job_figures(&late, 0).reserved, 50 * MIB);
}
