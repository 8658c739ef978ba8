/* What the pool costs when processes take turns, and when nothing happens. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/bench/workload.h"

enum {
    MAX_SIZES = 4096,
    TURNS = 8,
    IDLE_MS = 5000,
    QUICK_IDLE_MS = 100,
};

static void report_count(const char *work, double value, const char *unit, double at_most)
{
    bench_report((struct figure){
        .work = work, .value = value, .unit = unit, .goal = GOAL_AT_MOST, .target = at_most, .not_speed = true});
}

struct turn {
    int device;
    size_t n_sizes;
    size_t sizes[MAX_SIZES];
};

ROLE(turn_taker)
{
    static struct turn turn;
    static void *held[MAX_SIZES];
    gpupool *pool;
    gpupool_options options;
    bool trims;

    RECEIVE(parent, options);
    BENCH_OK(gpupool_connect(&options, &pool));
    for (;;) {
        RECEIVE(parent, turn);
        for (size_t i = 0; i < turn.n_sizes; i++)
            BENCH_OK(gpupool_alloc(pool, turn.device, turn.sizes[i], &held[i]));
        for (size_t i = 0; i < turn.n_sizes; i++)
            BENCH_OK(gpupool_free(pool, held[i]));
        child_signal(parent);
        RECEIVE(parent, trims);
        if (trims)
            BENCH_OK(gpupool_trim(pool));
        child_signal(parent);
    }
}

static void shuffle(struct turn *turn, uint64_t *seed)
{
    for (size_t i = 1; i < turn->n_sizes; i++) {
        size_t other = bench_random(seed) % (i + 1);
        size_t size = turn->sizes[i];

        turn->sizes[i] = turn->sizes[other];
        turn->sizes[other] = size;
    }
}

/* Returns the driver's allocations after the first turn. A refusal fails the benchmark. */
static double take_turns(const struct bench_args *args, bool shuffled)
{
    static struct turn turn;
    uint64_t total = args->quick ? GIB / 8 : GIB;
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.idle_timeout = "1h", .max_size = args->quick ? "160MiB" : "1.25GiB"});
    struct child *takers[] = {child_start("turn_taker", NULL), child_start("turn_taker", NULL)};
    /* A quick run shares the machine with other tests, which can keep a taker from answering a recall in time. */
    gpupool_options options = {.struct_size = sizeof(options), .alloc_timeout_ms = args->quick ? PATIENCE_MS : 0};
    uint64_t seed = 1, after_first = 0;

    SEND(takers[0], options);
    SEND(takers[1], options);
    turn = (struct turn){.device = args->device};
    for (uint64_t left = total; left > 0; left -= turn.sizes[turn.n_sizes++])
        turn.sizes[turn.n_sizes] = min_u64(random_size(&seed, 512, total / 16), left);
    for (unsigned i = 0; i < TURNS; i++) {
        SEND(takers[i % 2], turn);
        child_await(takers[i % 2]);
        /* IPC mappings go back only within a call of the program's. */
        bool trims = daemon_client(daemon, takers[i % 2]->pid).kinds & 1U << WIRE__KIND__KIND_IPC;
        SEND(takers[i % 2], trims);
        child_await(takers[i % 2]);
        if (i == 0)
            after_first = daemon_stats(daemon, args->device).driver_allocations;
        if (shuffled)
            shuffle(&turn, &seed);
    }
    uint64_t more = daemon_stats(daemon, args->device).driver_allocations - after_first;
    children_kill();
    daemon_finish(daemon);
    return (double)more;
}

static void turns(const struct bench_args *args)
{
    report_count("new nodes after the first of 8 turns", take_turns(args, false), "", 0);
    bench_report((struct figure){
        .work = "the same, in a new order each turn", .value = take_turns(args, true), .not_speed = true});
}
BENCHMARK(turns, "turns", BENCH_HOST | BENCH_GPU, "two processes take turns with 1 GiB under a cap of 1.25 GiB")

/* How often the threads of a process, but for this one, have gone to sleep. */
static uint64_t sleeps_of(pid_t pid)
{
    char pattern[PATH_SIZE];
    uint64_t sleeps = 0;
    glob_t threads;

    int prefix = snprintf(pattern, sizeof(pattern), "/proc/%d/task/*", pid) - 1;
    MUST(glob(pattern, 0, NULL, &threads) == 0);
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        pid_t thread = (pid_t)strtol(threads.gl_pathv[i] + prefix, NULL, 10);

        sleeps += thread == gettid() ? 0 : process_status(thread, "\nvoluntary_ctxt_switches:");
    }
    globfree(&threads);
    return sleeps;
}

static void idle(const struct bench_args *args)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "20ms"});
    struct contender ours = contender_gpupool(GPUPOOL_HOST, NULL);

    ours.alloc(&ours, 2 * MIB);
    ours.free(&ours, ours.alloc(&ours, 8 * MIB));
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).driver_frees == 1);
    sleep_ms(200); /* for the last timers to run out */

    uint64_t daemon_before = sleeps_of(daemon->pid), own_before = sleeps_of(getpid());
    sleep_ms(args->quick ? QUICK_IDLE_MS : IDLE_MS);
    report_count("wake-ups of the daemon in 5 s", (double)(sleeps_of(daemon->pid) - daemon_before), "", 0);
    report_count("wake-ups of the library in 5 s", (double)(sleeps_of(getpid()) - own_before), "", 0);
    if (process_mappings(daemon->pid, "libcuda") == 0)
        report_count("the daemon's resident memory", (double)process_status(daemon->pid, "VmRSS:") / KIB, "MiB", 5);
    gpupool_disconnect(ours.pool);
}
BENCHMARK(idle, "idle", BENCH_HOST, "an idle daemon with an idle client")
