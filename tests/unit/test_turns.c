/*
 * Many jobs on the daemon's real core, for hours of a clock that the test turns. The pool is always oversubscribed, so
 * a rule that lets a waiter be overtaken without end, or that keeps a job from finishing, shows as a wait without end.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include <cmocka.h>

#include "daemon/core/claim.h"
#include "daemon/core/hold.h"
#include "tests/support/check.h"

#define UNIT (2 * MIB / CAP)
#define TICK_NS (250 * NS_PER_MS)
#define RUN_NS (3600 * NS_PER_S)
#define STEP_NS (20 * NS_PER_S) /* the longest that a job works between two requests */
#define JOB_NS (MAX_STEPS * STEP_NS)

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SEEDS 1
#else
#define SEEDS 6
#endif

enum {
    CAP = 64, /* in units, like all sizes here */
    MAX_STEPS = 3,
    FIRST_UID = 1000,
};

enum kind {
    SMALL,
    LARGE,     /* needs most of the pool */
    IMPATIENT, /* a small job without a timeout, which ends if it is refused */
    LOOPER,    /* never ends: it keeps one unit, and takes and frees more in a loop */
    RESTLESS,  /* the same without a timeout: it tries again later if it is refused */
    SERVER,    /* starts late, and never frees anything */
    KINDS
};

static const enum kind cast[] = {LARGE,  LARGE,    SMALL,    SMALL,     SMALL,     SMALL,     SMALL,
                                 SMALL,  SMALL,    SMALL,    IMPATIENT, IMPATIENT, IMPATIENT, LOOPER,
                                 LOOPER, RESTLESS, RESTLESS, SERVER,    SERVER};

/* A place in which one job follows another. */
struct sim_job {
    struct world *world;
    enum kind kind;
    struct session *session; /* NULL between two jobs */
    struct claim *claim;
    struct hold holds[MAX_STEPS];
    unsigned n_holds, n_steps;
    uint64_t next_at, asked_at, asked_size;
};

struct outcome {
    unsigned served[KINDS], refused, killed;
    uint64_t longest_wait, longest_standstill;
};

struct world {
    struct core *core;
    struct device *device;
    struct sim_job jobs[ARRAY_SIZE(cast)];
    uint64_t room; /* the cap or, if all jobs are of one user, that user's quota */
    bool one_user;
    uint64_t random, standstill;
    uint64_t last_kept; /* when the latest memory that will never come back was lent */
    pid_t last_pid;
    struct outcome outcome;
};

/* The daemon's core and libevent both read this clock. No two readings are equal, as with the real one. */
static _Atomic uint64_t clock_ns = NS_PER_S;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *out)
{
    (void)clock;
    *out = timespec_from_ns(++clock_ns);
    return 0;
}

static uint64_t draw(struct world *world, uint64_t least, uint64_t most)
{
    world->random = world->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return least + (world->random >> 20) % (most - least + 1);
}

/* ---- Jobs ---- */

static bool loops(const struct sim_job *job)
{
    return job->kind == LOOPER || job->kind == RESTLESS;
}

static bool has_timeout(const struct sim_job *job)
{
    return job->kind != IMPATIENT && job->kind != RESTLESS;
}

static void end_lease(struct hold *hold, enum hold_end how)
{
    (void)how;
    node_unref(hold->node);
}

static const struct hold_type lease_type = {.end = end_lease, .is_lease = true};

static void end_job(struct sim_job *job)
{
    claim_cancel(job->claim);
    job->claim = NULL;
    session_free(job->session);
    job->session = NULL;
    job->n_holds = 0;
    job->next_at = now_ns() + draw(job->world, 0, NS_PER_S);
}

static void on_answer(void *arg, struct node *node, const struct error *err)
{
    struct sim_job *job = arg;
    struct outcome *outcome = &job->world->outcome;

    job->claim = NULL;
    if (!node) {
        assert_false(has_timeout(job));
        assert_true(err->status == GPUPOOL_E_NO_MEMORY || err->status == GPUPOOL_E_QUOTA);
        outcome->refused++;
        if (job->n_holds == 0 || !loops(job))
            end_job(job);
        return;
    }
    struct hold *hold = &job->holds[job->n_holds++];
    *hold = (struct hold){.node = node};
    hold_begin(hold, &lease_type, job->session, core_new_id(job->world->core));
    outcome->served[job->kind]++;
    if (job->kind == SERVER || (loops(job) && job->n_holds == 1))
        job->world->last_kept = now_ns();
    job->next_at = job->kind == SERVER ? NEVER : now_ns() + draw(job->world, NS_PER_S, STEP_NS);
}

static void ask(struct sim_job *job, uint64_t least, uint64_t most)
{
    struct claim_spec spec = {.device = job->world->device,
                              .tenant = job->session->tenant,
                              .asker = job->session,
                              .kind = NODE_HOST,
                              .use = NODE_LEASED,
                              .min_size = draw(job->world, least, most) * UNIT,
                              .timeout_ms = has_timeout(job) ? -1 : 0,
                              .done = on_answer,
                              .arg = job};
    struct error err;

    spec.max_size = spec.min_size;
    job->asked_at = now_ns();
    job->asked_size = spec.min_size;
    assert_int_equal(claim_start(&spec, &job->claim, &err), 0);
}

static void begin_job(struct sim_job *job)
{
    static const uint64_t first_sizes[KINDS][2] = {[SMALL] = {1, 12}, [LARGE] = {30, 42},  [IMPATIENT] = {1, 12},
                                                   [LOOPER] = {1, 1}, [RESTLESS] = {1, 1}, [SERVER] = {4, 6}};
    struct world *world = job->world;
    uid_t uid = FIRST_UID + (world->one_user ? 0 : (uid_t)draw(world, 0, 2));
    struct error err;

    /* An eventfd that nobody writes stands for the pidfd. */
    assert_int_equal(session_new(world->core, core_new_id(world->core), uid, eventfd(0, EFD_CLOEXEC),
                                 SESSION_OF_PROGRAM, &job->session, &err),
                     0);
    job->session->state = SESSION_CONNECTED;
    job->session->peer.pid = ++world->last_pid;
    job->n_steps = (unsigned)draw(world, 1, MAX_STEPS);
    ask(job, first_sizes[job->kind][0], first_sizes[job->kind][1]);
}

static void go_on(struct sim_job *job)
{
    if (!job->session) {
        begin_job(job);
    } else if (loops(job)) {
        if (job->n_holds > 1)
            hold_end(&job->holds[--job->n_holds], HOLD_RELEASED);
        ask(job, 6, 12);
    } else if (job->n_holds < job->n_steps) {
        ask(job, 1, job->kind == LARGE ? 3 : 8);
    } else {
        end_job(job);
    }
}

/* ---- The world ---- */

static void settle(struct world *world)
{
    struct device *device = world->device;
    struct error why;

    do {
        assert_true(event_base_loop(world->core->loop, EVLOOP_NONBLOCK) >= 0);
        core_drain(world->core);
    } while (evtimer_pending(device->advance, NULL));
    if (!claims_are_valid(device, &why))
        die("%s", why.text);
}

static bool will_end(const struct sim_job *job)
{
    return job->n_holds > 0 && job->kind != SERVER && (!loops(job) || job->n_holds > 1);
}

/*
 * In a standstill no job is at work, so no memory will come back by itself. If the jobs that hold memory all wait for
 * room that is free, the line is to blame. If none fits, they have taken too much between them, and one is killed.
 *
 * The rule allows a standstill when a job that never ends has gone ahead of a request that still waits. Nothing but
 * time can tell that job from one that is about to end. The bound on every wait covers that case, and the one where
 * some fit.
 */
static void watch_for_standstill(struct world *world)
{
    uint64_t free_bytes = world->room - device_bytes_in_use(world->device);
    struct sim_job *too_large = NULL;
    bool any_at_work = false, any_fits = false, is_allowed = false;

    for (struct sim_job *job = world->jobs; job < world->jobs + ARRAY_SIZE(cast); job++) {
        any_at_work |= will_end(job) && !job->claim;
        if (!job->claim)
            continue;
        any_fits |= will_end(job) && job->asked_size <= free_bytes;
        too_large = will_end(job) && job->asked_size > free_bytes ? job : too_large;
        is_allowed |= job->asked_at < world->last_kept;
        world->outcome.longest_wait = max_u64(world->outcome.longest_wait, now_ns() - job->asked_at);
    }
    world->standstill = !any_at_work && any_fits && !too_large && !is_allowed ? world->standstill + TICK_NS : 0;
    world->outcome.longest_standstill = max_u64(world->outcome.longest_standstill, world->standstill);
    if (!any_at_work && !any_fits && too_large) {
        world->outcome.killed++;
        end_job(too_large);
    }
}

static void spill_nothing(void *arg, struct demand *demand)
{
    (void)arg, (void)demand;
}

static struct outcome simulate(uint64_t seed, bool one_user)
{
    struct world world = {.random = seed, .one_user = one_user, .room = CAP * UNIT};
    struct path path = scratch_path("gpupool.conf");
    struct event_base *loop = event_base_new();
    struct config *config;
    struct ledger *ledger;
    struct error err;

    file_write(path.chars, one_user ? "[daemon]\ngpus = none\n[users]\nmax_size = 2MiB\n"
                                    : "[daemon]\ngpus = none\n[device host]\nmax_size = 2MiB\n");
    assert_int_equal(config_load(&(struct config_flags){.file = path.chars}, &config, &err), 0);
    assert_int_equal(ledger_open(&(struct passed_fds){0}, &ledger, &err), 0);
    assert_int_equal(core_new(loop, config, ledger, (struct core_hooks){.make_room = spill_nothing}, &world.core, &err),
                     0);
    world.device = world.core->devices[0];
    world.device->granularity = UNIT;
    for (size_t i = 0; i < ARRAY_SIZE(cast); i++)
        world.jobs[i] =
            (struct sim_job){.world = &world,
                             .kind = cast[i],
                             .next_at = now_ns() + draw(&world, 0, cast[i] == SERVER ? RUN_NS / 2 : JOB_NS)};

    for (uint64_t end = now_ns() + RUN_NS; now_ns() < end; clock_ns += TICK_NS) {
        for (struct sim_job *job = world.jobs; job < world.jobs + ARRAY_SIZE(cast); job++)
            if (!job->claim && job->next_at <= now_ns())
                go_on(job);
        settle(&world);
        watch_for_standstill(&world);
    }

    for (struct sim_job *job = world.jobs; job < world.jobs + ARRAY_SIZE(cast); job++)
        if (job->session)
            end_job(job);
    settle(&world);
    core_stop(world.core);
    core_drain(world.core);
    core_free(world.core);
    config_free(config);
    event_base_free(loop);
    return world.outcome;
}

static void check_runs(bool one_user)
{
    for (uint64_t seed = 1; seed <= SEEDS; seed++) {
        struct outcome outcome = simulate(seed, one_user);

        print_message("seed %ju: served %u small, %u large, %u impatient and %u looping requests; refused %u; killed "
                      "%u; longest wait %.0f s, longest standstill %.1f s\n",
                      (uintmax_t)seed, outcome.served[SMALL], outcome.served[LARGE], outcome.served[IMPATIENT],
                      outcome.served[LOOPER], outcome.refused, outcome.killed, (double)outcome.longest_wait / NS_PER_S,
                      (double)outcome.longest_standstill / NS_PER_S);
        for (enum kind kind = 0; kind < KINDS; kind++)
            assert_true(outcome.served[kind] > 0);
        assert_in_range(outcome.longest_wait, JOB_NS / 2, 10 * JOB_NS);
        assert_in_range(outcome.longest_standstill, 0, NS_PER_S);
    }
}

static void at_the_cap_nobody_starves_and_the_line_stops_no_job(void **state)
{
    (void)state;
    check_runs(false);
}

static void within_one_users_quota_nobody_starves_and_the_line_stops_no_job(void **state)
{
    (void)state;
    check_runs(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(at_the_cap_nobody_starves_and_the_line_stops_no_job),
        cmocka_unit_test(within_one_users_quota_nobody_starves_and_the_line_stops_no_job),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
