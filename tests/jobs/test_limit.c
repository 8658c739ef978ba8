/* One limit over all the processes of a job. */
#include <fcntl.h>
#include <sys/mman.h>

#include "tests/jobs/worker.h"

JOB_TEST(processes_share_one_limit_and_a_refusal_names_the_largest)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 100MiB --wait forever --label train");
    struct child *first = worker_holding(&job, 60 * MIB), *second = worker_holding(&job, 10 * MIB);
    struct child *third = worker_start(&job);
    char expected[128];

    assert_gets_exactly(third, 30 * MIB);
    assert_refused(first, 1);
    worker_free(second);
    assert_gets_exactly(first, 10 * MIB);
    (void)snprintf(expected, sizeof(expected), "(pid %d, uid %u) holds the most, 70 MiB; raise --max-size", first->pid,
                   geteuid());
    job_fail(&job, expected);
}

JOB_TEST(the_jobs_own_leases_count_under_its_limit)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 256MiB");
    struct child *worker = worker_holding(&job, 128 * MIB);

    assert_false(worker_do(worker, WORKER_LEASE, 130 * MIB));
    assert_true(worker_do(worker, WORKER_LEASE, 128 * MIB));
    assert_refused(worker, 1);
    assert_int_equal(job_figures(&job, 0).used, 256 * MIB);
    assert_int_equal(fake_bytes_in_use(0), 256 * MIB);
    assert_true(worker_do(worker, WORKER_UNLEASE, 0));
    assert_gets_exactly(worker, 128 * MIB);
}

JOB_TEST(a_stopped_process_keeps_no_unused_charge_from_anyone)
{
    machine_start(&(struct daemon_options){.max_size = "512MiB"});
    struct job job = job_run("--max-size 300MiB"), other = job_run("");
    struct child *stopped = worker_holding(&job, 100 * MIB), *sibling = worker_start(&job);

    assert_gets(stopped, 100 * MIB);
    worker_free(stopped);
    process_pause(stopped->pid);
    assert_gets_exactly(sibling, 200 * MIB);
    worker_free(sibling);
    process_pause(sibling->pid);
    struct child *stranger = worker_holding(&other, 412 * MIB);
    worker_free(stranger);
    process_pause(stranger->pid);
    assert_true(worker_do(worker_start(NULL), WORKER_LEASE, 412 * MIB));
    process_resume(stopped->pid);
    assert_refused(stopped, 1);
}

/* Each request to the daemon changes what the job holds. */
static unsigned count_requests(const char *options)
{
    struct job job = job_run(options);
    struct child *worker = worker_start(&job);
    unsigned n_requests = 0;
    uint64_t held = 0;

    for (int i = 0; i < 128; i++) {
        assert_gets(worker, 128 * KIB);
        uint64_t now_held = job_figures(&job, 0).held;
        n_requests += now_held > held;
        held = now_held;
    }
    return n_requests;
}

JOB_TEST(most_allocations_ask_the_daemon_nothing)
{
    machine_start(NULL);
    assert_in_range(count_requests(""), 1, 32);
}

JOB_TEST(most_allocations_ask_nothing_close_to_the_limit_either)
{
    machine_start(NULL);
    assert_in_range(count_requests("--max-size 16MiB"), 1, 32);
}

JOB_TEST(use_and_peak_are_exact_and_an_unused_charge_goes_back)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("");
    struct child *first = worker_holding(&job, 100 * MIB), *second = worker_holding(&job, 50 * MIB);

    assert_gets(first, 4 * MIB);
    worker_free(first);
    worker_free(first);
    assert_int_equal(job_figures(&job, 0).used, 50 * MIB);
    assert_in_range(job_figures(&job, 0).peak, 150 * MIB, 154 * MIB);
    assert_gets(second, 200 * MIB);
    worker_free(second);
    WAIT_UNTIL(daemon_stats(daemon, 0).reserved_bytes == 50 * MIB);
    child_kill(second);
    WAIT_UNTIL(job_figures(&job, 0).held == 0);
    assert_int_equal(job_figures(&job, 0).peak, 250 * MIB);
}

JOB_TEST(a_new_limit_holds_at_once_and_takes_nothing_away)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 100MiB");
    struct child *worker = worker_holding(&job, 20 * MIB);

    assert_gets(worker, 20 * MIB);
    job_set_limit(&job, "30MiB");
    assert_refused(worker, 1);
    assert_sees(worker, 30 * MIB, 0);
    assert_int_equal(job_figures(&job, 0).used, 40 * MIB);
    worker_free(worker);
    assert_gets_exactly(worker, 10 * MIB);
    job_set_limit(&job, "50%");
    assert_gets_exactly(worker_start(&job), 482 * MIB);
    job_set_limit(&job, "unlimited");
    assert_sees(worker, GPU_SIZE, 512 * MIB);
}

JOB_TEST(a_killed_process_or_job_leaves_its_memory_to_the_next_call)
{
    struct daemon *daemon = machine_start(&(struct daemon_options){.max_size = "256MiB"});
    struct job job = job_run(""), other = job_run("");
    struct child *next = worker_start(&job), *last = worker_start(&other);

    child_kill(worker_holding(&job, 256 * MIB));
    assert_gets(next, 256 * MIB);
    job_kill_runner(&job);
    assert_refused(last, 1);
    child_kill(next);
    assert_gets(last, 256 * MIB);
    child_kill(last);
    WAIT_UNTIL(daemon_stats(daemon, 0).reserved_bytes == 0);
}

JOB_TEST(a_new_program_in_the_same_process_has_the_whole_limit)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 100MiB");
    struct child *worker = worker_holding(&job, 100 * MIB);

    for (int i = 0; i < 3; i++) {
        assert_true(worker_do(worker, WORKER_EXEC, 0));
        assert_gets_exactly(worker, 100 * MIB);
    }
    assert_int_equal(job_figures(&job, 0).peak, 100 * MIB);
}

static void run_forked(void (*run)(void))
{
    pid_t pid = fork();

    MUST(pid >= 0);
    if (pid == 0) {
        run();
        _exit(0);
    }
    assert_int_equal(process_wait(pid), 0);
}

static CUdeviceptr inherited;

static void use_the_whole_limit(void)
{
    device_make_current(0);
    inherited = must_allocate(64 * MIB);
    assert_out_of_memory(CU(cuMemAlloc)(&(CUdeviceptr){0}, 1));
}

static void use_the_parents_memory(void)
{
    assert_int_equal(CU(cuMemFree)(inherited), CUDA_ERROR_NOT_INITIALIZED);
    assert_int_equal(CU(cuMemAlloc)(&inherited, MIB), CUDA_ERROR_NOT_INITIALIZED);
    assert_int_equal(nvml_sizes(0).total, 64 * MIB);
}

/* PyTorch asks NVML before it forks, so that its children can still use CUDA. */
ROLE(forker)
{
    assert_int_equal(nvml_sizes(0).free, 64 * MIB);
    run_forked(use_the_whole_limit);
    use_the_whole_limit();
    run_forked(use_the_parents_memory);
    assert_counted(64 * MIB);
    CU_MUST(CU(cuMemFree)(inherited));
    assert_counted(0);
}

JOB_TEST(a_forked_child_counts_for_itself_and_never_for_its_parent)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 64MiB");

    child_finish(job_spawn(&job, "forker", NULL));
}

static struct child *tester;

/* Its own shared memory takes the numbers of the descriptors that the fork has closed, the account's among them. */
static void watch_through_a_restart(void)
{
    pid_t pid = getpid();

    for (int i = 0; i < 16; i++) {
        int fd = memfd_create("own", MFD_ALLOW_SEALING);
        MUST(fd >= 0 && ftruncate(fd, 4096) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) == 0);
    }
    assert_int_equal(nvml_sizes(0).free, 24 * MIB);
    SEND(tester, pid);
    child_await(tester);
    WAIT_UNTIL(nvml_free(0) == 24 * MIB);
    assert_int_equal(nvml_sizes(0).free, 24 * MIB);
    child_signal(tester);
    child_await(tester);
}

ROLE(watched)
{
    tester = parent;
    device_make_current(0);
    must_allocate(40 * MIB);
    run_forked(watch_through_a_restart);
    must_allocate(24 * MIB);
}

JOB_TEST(a_forked_child_that_reconnects_leaves_its_parents_account_alone)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--max-size 64MiB");
    struct child *watched = job_spawn(&job, "watched", NULL);
    pid_t watcher;

    RECEIVE(watched, watcher);
    MUST(kill(watcher, SIGSTOP) == 0);
    daemon_restart(daemon, SIGKILL);
    WAIT_UNTIL(job_figures(&job, 0).used == 40 * MIB);
    MUST(kill(watcher, SIGCONT) == 0);
    WAIT_UNTIL(daemon_client(daemon, watcher).session != 0);
    child_signal(watched);
    child_await(watched);
    assert_int_equal(process_mappings(daemon->pid, "memfd:own"), 0);
    child_signal(watched);
    child_finish(watched);
}

JOB_TEST(a_daemon_that_a_job_starts_is_no_part_of_it)
{
    struct daemon *outer = machine_start(NULL);
    struct job job = job_run("--max-size 64MiB");
    struct daemon *inner = daemon_start(&(struct daemon_options){.process = job_member_options(&job.run, NULL)});

    assert_true(worker_do(worker_start(NULL), WORKER_LEASE, 128 * MIB));
    assert_int_equal(daemon_stats(inner, 0).limit, GPU_SIZE);
    MUST(setenv("GPUPOOL_SOCKET", outer->socket.chars, 1) == 0);
    assert_int_equal(job_figures(&job, 0).peak, 0);
}

JOB_TEST(a_changed_limit_holds_for_a_process_that_comes_after_all_others_have_ended)
{
    struct daemon *daemon = machine_start(NULL);
    struct job job = job_run("--max-size 300MiB");

    job_set_limit(&job, "100MiB");
    job_kill_runner(&job);
    WAIT_UNTIL(daemon_clients(daemon, NULL, 0) == 0);
    assert_gets_exactly(worker_start(&job), 100 * MIB);
}
