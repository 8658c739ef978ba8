/* What a job has reserved is there when it asks. */
#include "tests/jobs/worker.h"
#include "tests/support/bundles.h"
#include "tests/support/raw.h"

#define RESERVED (200 * MIB)
#define REST (100 * MIB)

/* The pool can have RESERVED and REST: by its cap, or since a program outside it has the remainder. */
static struct daemon *start_tight(bool by_cap)
{
    struct daemon *daemon =
        machine_start(&(struct daemon_options){.max_size = by_cap ? "300MiB" : NULL, .idle_timeout = "1h"});

    if (!by_cap)
        worker_holding(NULL, GPU_SIZE - RESERVED - REST);
    return daemon;
}

static void check_guarantee(bool by_cap)
{
    struct daemon *daemon = start_tight(by_cap);
    struct job job = job_run("--reserve 200MiB"), other = job_run(""), patient = job_run("--wait forever");
    struct child *owner = worker_start(&job), *rival = worker_start(&other), *waiter = worker_start(&patient);
    struct raw raw = raw_session(daemon->socket.chars);
    gpupool_bundle *bundle;

    assert_int_equal(worker_sizes(rival).free, REST);
    assert_int_equal(worker_sizes(owner).free, RESERVED + REST);
    assert_int_equal(raw_lease(&raw, 0, REST + 2 * MIB).status, GPUPOOL_E_NO_MEMORY);
    assert_status(sample_create(test_connect(NULL), "model", REST + 2 * MIB, NULL, &bundle), GPUPOOL_E_NO_MEMORY);
    assert_gets_exactly(rival, REST);
    worker_wait_for(waiter, &patient, RESERVED);
    for (int i = 0; i < 10; i++)
        assert_gets(owner, RESERVED / 10);
    for (int i = 0; i < 10; i++)
        worker_free(owner);
    assert_refused(rival, 2 * MIB);
    assert_true(worker_do(owner, WORKER_LEASE, RESERVED));
    assert_false(child_has_spoken(waiter));
    child_kill(owner);
    job_kill_runner(&job);
    assert_true(worker_answer(waiter));
    raw_close(&raw);
}

JOB_TEST(a_reservation_is_kept_from_leases_bundles_jobs_and_waiters)
{
    check_guarantee(true);
}

JOB_TEST(a_reservation_is_kept_on_a_gpu_that_an_outsider_has_part_of)
{
    check_guarantee(false);
}

JOB_TEST(a_reservation_waits_for_an_outsider_and_says_so)
{
    struct daemon *daemon = machine_start(NULL);
    struct child *outsider = worker_holding(NULL, 900 * MIB);
    struct job job = job_queue("--reserve 200MiB");

    WAIT_UNTIL(daemon_stats(daemon, 0).waiting == 1);
    assert_false(job_has_started(&job.run));
    worker_free(outsider);
    job_await_start(&job);
    assert_int_equal(job_figures(&job, 0).reserved, RESERVED);
    job_fail(&job, "other programs and CUDA contexts the rest");
}

JOB_TEST(a_reservation_that_is_in_use_is_not_promised_to_another_job)
{
    start_tight(false);
    struct job job = job_run("--reserve 200MiB"), other = job_run("");
    struct child *owner = worker_holding(&job, RESERVED), *rival = worker_holding(&other, REST);

    worker_free(owner);
    assert_refused(rival, 2 * MIB);
    assert_gets(owner, RESERVED);
}

JOB_TEST(a_node_that_was_made_of_a_reservation_is_lent_to_nobody_else)
{
    struct daemon *daemon = start_tight(false);
    struct job job = job_run("--reserve 200MiB");
    struct child *owner = worker_start(&job);

    assert_true(worker_do(owner, WORKER_LEASE, 128 * MIB));
    assert_true(worker_do(owner, WORKER_UNLEASE, 0) && worker_do(owner, WORKER_TRIM, 0));
    WAIT_UNTIL(daemon_stats(daemon, 0).leased_bytes == 0);
    assert_false(worker_do(worker_start(NULL), WORKER_LEASE, 128 * MIB));
    assert_gets(owner, RESERVED);
}

JOB_TEST(a_reservation_outlasts_a_lower_cap_but_not_a_lower_limit)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--reserve 200MiB"), other = job_run("");
    struct child *owner = worker_start(&job), *rival = worker_start(&other);

    daemon_reload(daemon, "[device gpus]\nmax_size = 100MiB\n");
    WAIT_UNTIL(daemon_stats(daemon, 0).limit == 100 * MIB);
    assert_sees(owner, RESERVED, RESERVED);
    assert_gets_exactly(owner, RESERVED);
    worker_free(owner);
    job_set_limit(&job, "40MiB");
    assert_gets_exactly(rival, 60 * MIB);
    assert_gets_exactly(owner, 40 * MIB);
}
