/*
 * Jobs of `gpupoolctl run` allocate and free at random, while their processes, whole jobs and the daemon are killed. No
 * job may ever have more than its limit, nor all of them more than the cap, and none may be refused what it has
 * reserved.
 */
#include <inttypes.h>

#include "tests/chaos/board.h"
#include "tests/support/job.h"

#define CAP (256 * MIB)
#define LIMIT (96 * MIB)
#define RESERVED (80 * MIB) /* by every second job. Three of those fit, so a fourth has to queue */

enum {
    JOBS = 8,
    MEMBERS = 2, /* in each */
    LIVE = 12,   /* allocations of a member, at most */
    MAX_LIFE = 400,
    KILLS_PER_JOB = 5,
    KILLS_PER_DAEMON = 25,
    CUDA_OUT_OF_MEMORY = 2,
};

/* A member counts an allocation after the driver has made it, and uncounts it before it frees it. */
static struct figures {
    _Atomic uint64_t held[JOBS][MEMBERS], actions[JOBS][MEMBERS];
    _Atomic uint64_t total, of_job[JOBS];
    _Atomic uint64_t allocations, refusals, guaranteed;
} * figures;

struct assignment {
    unsigned job, member;
    uint64_t seed;
};

static bool reserves(unsigned job)
{
    return job % 2 == 0;
}

/* ---- A job's process ---- */

/* It can be killed only between steps, or inside the driver's calls, so that the figures stay exact. */
static void count(const struct assignment *self, int64_t bytes)
{
    sigset_t fatal, before;

    sigemptyset(&fatal);
    sigaddset(&fatal, SIGUSR1);
    pthread_sigmask(SIG_BLOCK, &fatal, &before);
    figures->held[self->job][self->member] += (uint64_t)bytes;
    uint64_t of_job = atomic_fetch_add(&figures->of_job[self->job], (uint64_t)bytes) + (uint64_t)bytes;
    uint64_t total = atomic_fetch_add(&figures->total, (uint64_t)bytes) + (uint64_t)bytes;
    if (of_job > LIMIT || total > CAP)
        die("a job has %" PRIu64 " MiB, and all of them %" PRIu64, of_job / MIB, total / MIB);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static struct assignment assignment;

static void uncount_and_die(int number)
{
    uint64_t held = atomic_exchange(&figures->held[assignment.job][assignment.member], 0);

    (void)number;
    figures->of_job[assignment.job] -= held;
    figures->total -= held;
    raise(SIGKILL);
}

/* The members of a job with a reservation share it evenly, so neither may be refused. */
static uint64_t allocate(uint64_t size)
{
    int (*alloc)(uint64_t *, size_t) = (int (*)(uint64_t *, size_t))device_driver_symbol("cuMemAlloc_v2");
    bool is_guaranteed = reserves(assignment.job);
    uint64_t address = 0;

    if (is_guaranteed && figures->held[assignment.job][assignment.member] + size > RESERVED / MEMBERS)
        return 0;
    int result = alloc(&address, size);
    if (result != 0 && (result != CUDA_OUT_OF_MEMORY || is_guaranteed)) {
        fputs(program_run(NULL, "gpupoolctl", "clients", "--json", NULL).output, stderr);
        die("pid %d was given the error %d for %" PRIu64 " MiB", getpid(), result, size / MIB);
    }
    ++*(result != 0 ? &figures->refusals : is_guaranteed ? &figures->guaranteed : &figures->allocations);
    if (result == 0)
        count(&assignment, (int64_t)size);
    return result == 0 ? address : 0;
}

ROLE(member)
{
    uint64_t addresses[LIVE] = {0}, sizes[LIVE] = {0};

    RECEIVE(parent, assignment);
    figures = shared_map("figures", sizeof(*figures));
    signal(SIGUSR1, uncount_and_die);
    device_make_current(0);
    int (*release)(uint64_t) = (int (*)(uint64_t))device_driver_symbol("cuMemFree_v2");
    for (uint64_t random = assignment.seed;; figures->actions[assignment.job][assignment.member]++) {
        size_t i = random_next(&random) % LIVE;

        if (addresses[i]) {
            count(&assignment, -(int64_t)sizes[i]);
            assert_int_equal(release(addresses[i]), 0);
            addresses[i] = 0;
        } else {
            sizes[i] = (1 + random_next(&random) % 8) * 2 * MIB;
            addresses[i] = allocate(sizes[i]);
        }
        sleep_ms(random_next(&random) % 8 == 0); /* leaves the daemon a core */
    }
}

/* ---- The process that kills ---- */

static struct {
    struct test_job job;
    struct child *members[MEMBERS];
} jobs[JOBS];

static unsigned wanted_kills = 5000;
static uint64_t random_state = 1;

static void start_job(unsigned job)
{
    job_start(&jobs[job].job, reserves(job) ? (const char *[]){"--max-size", "96MiB", "--reserve", "80MiB", NULL}
                                            : (const char *[]){"--max-size", "96MiB", "--wait", "5ms", NULL});
}

static void start_member(unsigned job, unsigned member)
{
    struct process_options options = job_member_options(&jobs[job].job, NULL);
    struct assignment given = {job, member, random_next(&random_state)};

    figures->actions[job][member] = 0;
    jobs[job].members[member] = child_start("member", &options);
    SEND(jobs[job].members[member], given);
}

/* A kill waits for progress, so that it cannot hide a hang. */
static void kill_member(unsigned job, unsigned member, uint64_t life)
{
    struct child *child = jobs[job].members[member];

    if (!child)
        return;
    WAIT_UNTIL(figures->actions[job][member] >= life || process_has_ended(child->pid));
    MUST(kill(child->pid, SIGUSR1) == 0);
    assert_int_equal(child_wait(child), 128 + SIGKILL);
    jobs[job].members[member] = NULL;
}

/* The processes that the daemon knows keep the job and its reservation without the runner. */
static void kill_job(unsigned job)
{
    for (unsigned member = 0; member < MEMBERS; member++)
        WAIT_UNTIL(!jobs[job].members[member] || figures->actions[job][member] > 0);
    job_kill(&jobs[job].job);
    for (unsigned member = 0; member < MEMBERS; member++)
        kill_member(job, member, 2);
}

static bool fill_jobs(void)
{
    bool any = false;

    for (unsigned job = 0; job < JOBS; job++) {
        for (unsigned member = 0; member < MEMBERS && job_has_started(&jobs[job].job); member++) {
            if (!jobs[job].members[member])
                start_member(job, member);
            any = true;
        }
    }
    return any;
}

static void run(void)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true, .max_size = "256MiB"});
    unsigned kills = 0, job_kills = 0, daemon_kills = 0;

    figures = shared_map("figures", sizeof(*figures));
    for (unsigned job = 0; job < JOBS; job++)
        start_job(job);
    while (kills < wanted_kills || figures->guaranteed == 0) {
        unsigned job = random_next(&random_state) % JOBS, member = random_next(&random_state) % MEMBERS;

        WAIT_UNTIL(fill_jobs());
        if (!jobs[job].members[member])
            continue;
        kill_member(job, member, 1 + random_next(&random_state) % (reserves(job) ? MAX_LIFE : MAX_LIFE / 20));
        if (++kills % KILLS_PER_JOB == 0) {
            kill_job(job);
            start_job(job);
            job_kills++;
        }
        if (kills % KILLS_PER_DAEMON == 0 && kills < wanted_kills && figures->guaranteed > 0) {
            daemon_restart(daemon, SIGKILL);
            daemon_kills++;
        }
    }
    for (unsigned job = 0; job < JOBS; job++)
        kill_job(job);
    printf("%u kills of processes, %u of jobs and %u of the daemon; %" PRIu64
           " allocations within a reservation, %" PRIu64 " others, %" PRIu64 " refusals\n",
           kills, job_kills, daemon_kills, figures->guaranteed, figures->allocations, figures->refusals);
    assert_true(figures->allocations > 0 && figures->refusals > 0);
}

int main(int argc, char **argv)
{
    test_choose_variant();
    roles_dispatch(argc, argv);
    if (argc > 1 && (wanted_kills = (unsigned)strtoul(argv[1], NULL, 10)) == 0) {
        fputs("usage: gpupool-chaos-limits [KILLS]\n", stderr);
        return 2;
    }
    MUST(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0);
    test_run(&(struct test){.name = "limits", .where = ON_FAKE, .run = run});
    return 0;
}
