/*
 * Servers take turns with four models on a GPU that holds two, while they are killed and stopped, the daemon is
 * restarted, its copies fail, and the models are replaced. docs/contributing/testing.md says what is checked.
 */
#include <inttypes.h>

#include "tests/chaos/turns/model.h"
#include "tests/chaos/turns/server.h"
#include "tests/chaos/turns/waits.h"
#include "tests/support/bundles.h"

static const char usage[] = "usage: gpupool-chaos-turns [--requests 10000] [--seed 1]\n"
                            "Needs the fake driver, and GPUPOOL_TEST_DEVICE=vmm.\n";

#define QUICK_TURNS "[daemon]\nswitch_after = 2ms\n"

/* What keeps a third model off the GPU. The seeds take these in turn. */
static const struct limit {
    const char *name, *config;
    bool is_driver;
} limits[] = {
    {"a quota", QUICK_TURNS "[users on cuda:0]\nmax_size = 4M\n"},
    {"the cap", QUICK_TURNS "[device gpus]\nmax_size = 4M\n"},
    {"the driver", QUICK_TURNS, .is_driver = true},
};

enum {
    REQUESTS_PER_BLOW = 40, /* on average */
    LONG_STOP_MS = 1000,    /* twice what the daemon allows a holder for its answer */
    REQUESTS_PER_LONG_STOP = 5000,
    MAX_EXTRA_BLOWS = 200,
    CUDA_UNKNOWN_ERROR = 999,
};

static unsigned wanted_requests = 10000, seed = 1;
static uint64_t random_state;
static struct daemon *turns_daemon;
static gpupool *pool;
static struct child *servers[SERVERS];

static struct {
    uint64_t kills, stops, silences, switches_beside_silence, restarts, failed_copies, replacements, spills;
    uint64_t switches, evictions; /* over all runs of the daemon */
} done;

static unsigned below(unsigned limit)
{
    return (unsigned)(random_next(&random_state) % limit);
}

static void start_server(unsigned slot)
{
    struct orders orders = {.slot = slot, .seed = random_next(&random_state)};

    figures->requests[slot] = 0;
    servers[slot] = child_start("server", NULL);
    SEND(servers[slot], orders);
}

static void check_alive(void)
{
    if (process_has_ended(turns_daemon->pid))
        die("the daemon has ended by itself");
    for (unsigned slot = 0; slot < SERVERS; slot++)
        if (process_has_ended(servers[slot]->pid))
            die("server %u has ended with status %d", slot, child_wait(servers[slot]));
}

static bool has_reached(const _Atomic uint64_t *count, uint64_t goal)
{
    check_alive();
    waits_watch(pool);
    sleep_ms(2);
    return *count >= goal;
}

/* A blow waits until each thread of its victim has been served, so that it cannot hide a hang. */
static unsigned choose_victim(void)
{
    unsigned slot = below(SERVERS);
    uint64_t goal = figures->requests[slot] + 1;

    WAIT_UNTIL(has_reached(&figures->requests[slot], goal));
    return slot;
}

static void replace_server(unsigned slot)
{
    child_kill(servers[slot]);
    start_server(slot);
    done.kills++;
}

/* Now and then its successor is killed too, while it connects and opens. */
static void kill_server(void)
{
    unsigned slot = choose_victim();

    replace_server(slot);
    if (below(4) == 0) {
        sleep_ms(below(20));
        replace_server(slot);
    }
}

static void end_stop(unsigned slot)
{
    if (below(4) == 0)
        replace_server(slot);
    else
        process_resume(servers[slot]->pid);
    done.stops++;
}

/* A stopped server may hold the fake driver's lock, so nothing that needs the driver is waited for meanwhile. */
static void stop_server_briefly(void)
{
    unsigned slot = choose_victim();

    process_pause(servers[slot]->pid);
    sleep_ms(below(10));
    end_stop(slot);
    waits_forget();
}

/* If it holds a model's room it must be named, and the other models must go on taking turns in what is left. */
static void stop_server_for_long(void)
{
    unsigned slot = choose_victim();
    uint64_t deadline = deadline_after(LONG_STOP_MS);
    bool is_named = false;

    process_pause(servers[slot]->pid);
    for (; !is_named && now_ns() < deadline; sleep_ms(5)) {
        waits_forget();
        is_named = waits_watch(pool) == servers[slot]->pid;
    }
    if (is_named) {
        uint64_t before = daemon_stats(turns_daemon, test_device).switches;
        sleep_ms(LONG_STOP_MS / 5);
        done.switches_beside_silence += daemon_stats(turns_daemon, test_device).switches - before;
        done.silences++;
    }
    end_stop(slot);
    waits_forget();
}

static void count_switches(void)
{
    struct device_stats stats = daemon_stats(turns_daemon, test_device);

    done.switches += stats.switches;
    done.evictions += stats.evictions;
}

static bool can_list(void)
{
    gpupool_bundle_listing *listing = NULL;
    gpupool_status status = gpupool_bundle_list(pool, NULL, &listing);

    gpupool_bundle_listing_free(listing);
    return status == GPUPOOL_OK;
}

/* A server may die while there is no daemon to see it, or be stopped until the next one has been at work for a while.
 */
static void restart_daemon(void)
{
    unsigned slot = choose_victim();
    bool stops = below(3) == 0;

    count_switches();
    if (stops)
        process_pause(servers[slot]->pid);
    if (!stops && below(3) == 0)
        daemon_terminate(turns_daemon);
    else
        daemon_kill(turns_daemon);
    if (!stops && below(3) == 0)
        replace_server(slot);
    daemon_spawn(turns_daemon);
    if (stops) {
        sleep_ms(below(150));
        end_stop(slot);
    }
    WAIT_UNTIL(can_list());
    waits_forget();
    done.restarts++;
}

/* A replacement that was made on the GPU has no host copy yet, so its first eviction copies it out. */
static void replace_model(void)
{
    assert_ok(model_publish(pool, below(MODELS), random_next(&random_state)));
    done.replacements++;
}

static void fail_copies(void)
{
    static const char *const calls[] = {"cuMemcpyHtoD", "cuMemcpyHtoDAsync", "cuMemcpyDtoH", "cuMemcpyDtoHAsync"};
    uint64_t goal = figures->tallies[SERVED_REQUESTS] + REQUESTS_PER_BLOW;
    bool sticky = below(4) == 0;

    replace_model();
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
        fake_inject((struct fakecuda_fault){
            .pid = turns_daemon->pid, .call = calls[i], .nth = 1, .error = CUDA_UNKNOWN_ERROR, .sticky = sticky});
    WAIT_UNTIL(has_reached(&figures->tallies[SERVED_REQUESTS], goal));
    done.failed_copies += fake_clear_faults();
}

static void spill_model(void)
{
    gpupool_status status = gpupool_bundle_spill(pool, model_name(below(MODELS)));

    if (status != GPUPOOL_E_DENIED && status != GPUPOOL_E_DRIVER)
        assert_ok(status);
    done.spills += status == GPUPOOL_OK;
}

static void strike(void)
{
    static void (*const blows[])(void) = {kill_server,         kill_server,         kill_server,    kill_server,
                                          stop_server_briefly, stop_server_briefly, restart_daemon, fail_copies,
                                          replace_model,       spill_model};
    uint64_t goal = figures->tallies[SERVED_REQUESTS] + 1 + below(2 * REQUESTS_PER_BLOW);

    WAIT_UNTIL(has_reached(&figures->tallies[SERVED_REQUESTS], goal));
    blows[below(ARRAY_SIZE(blows))]();
}

/* Says whether the run has had some of each. */
static bool go_through_counts(bool print)
{
    const struct {
        uint64_t count;
        const char *name;
    } counts[] = {
#define X(name, text) {figures->tallies[SERVED_##name], text},
        SERVER_TALLIES(X)
#undef X
            {board->tallies[TALLY_BYTES], "bytes compared"},
        {done.switches, "switches"},
        {done.evictions, "evictions"},
        {done.kills, "kills of servers"},
        {done.stops, "stops of servers"},
        {done.silences, "stopped servers that were named as silent"},
        {done.switches_beside_silence, "switches beside those"},
        {done.restarts, "restarts of the daemon"},
        {done.failed_copies, "failed copies"},
        {done.replacements, "models replaced"},
        {done.spills, "models spilled"},
        {waits.seen, "looks at a wake that was still waiting"},
    };
    bool has_all = true;

    for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
        if (print)
            printf("%12" PRIu64 " %s\n", counts[i].count, counts[i].name);
        has_all &= counts[i].count > 0;
    }
    return has_all;
}

static void end_servers(void)
{
    figures->is_ending = true;
    for (unsigned slot = 0; slot < SERVERS; slot++)
        child_finish(servers[slot]);
}

static void check_and_remove_models(void)
{
    for (unsigned index = 0; index < MODELS; index++) {
        struct model model;

        assert_ok(model_open(pool, index, 0, &model));
        for (unsigned block = 0; block < MODEL_BLOCKS; block++)
            model_check(&model, block);
        gpupool_bundle_close(model.bundle);
    }
    bundles_remove_all(pool);
}

/* The pool may take three models' room, but a little of that is another program's, as on a real GPU. */
static void leave_room_for_two(void)
{
    int (*allocate)(void **, size_t) = device_driver_symbol("cuMemAlloc_v2");
    void *memory;

    fake_set(FAKECUDA_MEMORY_0, 3 * MODEL_NODE);
    device_make_current(test_device);
    assert_int_equal(allocate(&memory, BLOCK_SIZE), 0);
}

static void run(void)
{
    const struct limit *limit = &limits[seed % ARRAY_SIZE(limits)];
    uint64_t started = now_ns();

    if (limit->is_driver)
        leave_room_for_two();
    turns_daemon = daemon_start(&(struct daemon_options){.managed = true, .config = limit->config});
    pool = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS});
    figures_map();
    for (unsigned index = 0; index < MODELS; index++)
        assert_ok(model_publish(pool, index, random_next(&random_state)));
    for (unsigned slot = 0; slot < SERVERS; slot++)
        start_server(slot);
    for (unsigned long_stops = 0; figures->tallies[SERVED_REQUESTS] < wanted_requests; strike()) {
        if (figures->tallies[SERVED_REQUESTS] / REQUESTS_PER_LONG_STOP >= long_stops) {
            stop_server_for_long();
            long_stops++;
        }
    }
    /* A short run may have missed something by chance. */
    for (unsigned extra = 0; extra < MAX_EXTRA_BLOWS && !go_through_counts(false); extra++) {
        if (done.switches_beside_silence == 0 && extra < MAX_EXTRA_BLOWS / 4)
            stop_server_for_long();
        strike();
    }
    end_servers();
    waits_forget();
    count_switches();
    check_and_remove_models();
    device_reset(test_device);

    printf("seed %u, limited by %s, %.1f s; the longest wait took %.2f s, and at most %" PRIu64
           " switches passed a waiting wake\n",
           seed, limit->name, (double)(now_ns() - started) / NS_PER_S, (double)figures->longest_wait_ns / NS_PER_S,
           waits.most_passed);
    if (!go_through_counts(true))
        die("the run has shown nothing of what it counted 0 times");
}

int main(int argc, char **argv)
{
    static const struct number_option options[] = {{"requests", &wanted_requests}, {"seed", &seed}};

    test_choose_variant();
    roles_dispatch(argc, argv);
    if (!numbers_parse(argc, argv, options, ARRAY_SIZE(options)) || test_variant != ON_VMM) {
        fputs(usage, stderr);
        return 2;
    }
    MUST(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0);
    random_state = seed;
    test_run(&(struct test){.name = "turns", .where = ON_FAKE, .run = run});
    puts("no wrong byte, no moved block, no misuse and no hang; every byte and descriptor came back");
    return 0;
}
