#include <inttypes.h>
#include <sys/resource.h>

#include "tests/chaos/exec.h"
#include "tests/chaos/jobs.h"
#include "tests/chaos/worker.h"

static const char usage[] = "usage: gpupool-chaos [--clients 64] [--kills 10000] [--daemon-kills 100] [--seed 1]\n"
                            "Kills clients that do random work on checked data, and their daemon. GPUPOOL_TEST_DEVICE "
                            "is host, ipc, vmm or auto.\n"
                            "With --daemon-kills 0 it also checks that the daemon's resident size stays flat.\n";

enum {
    MAX_LIFE = 80, /* in actions */
    MAX_EXTRA_KILLS = 2000,
    KILLS_PER_EXEC = 8,
    DAEMON_KILLS_PER_OUTAGE = 2,
    CAP_MIB_PER_CLIENT = 10,
    RESIDENT_SAMPLES = 20,
    RESIDENT_SLACK_KIB = 1024,
};

struct slot {
    struct child *worker;
    uint64_t doomed_at; /* it is killed once it is seen to have finished this many actions */
    uint64_t actions, progress_deadline;
    bool has_called_exec; /* or has been told to */
};

static unsigned n_clients = 64, wanted_kills = 10000, wanted_daemon_kills = 100, seed = 1;
static struct slot slots[MAX_WORKERS];
static uint64_t random_state;

static void start_worker(unsigned index)
{
    struct orders orders = {.slot = index, .seed = random_next(&random_state)};

    board->actions[index] = 0;
    slots[index] = (struct slot){
        .worker = child_start("worker", NULL),
        .doomed_at = 1 + random_next(&random_state) % MAX_LIFE,
        .progress_deadline = deadline_after(PATIENCE_MS),
    };
    SEND(slots[index].worker, orders);
}

/* A kill waits for progress, so that it cannot hide a hang. It lands wherever the worker has got to since. */
static bool is_due(const struct daemon *daemon, unsigned index)
{
    struct slot *slot = &slots[index];
    uint64_t actions = board->actions[index];

    if (process_has_ended(slot->worker->pid))
        die("a worker ended with status %d", child_wait(slot->worker));
    if (actions != slot->actions)
        slot->progress_deadline = deadline_after(PATIENCE_MS);
    else if (now_ns() > slot->progress_deadline)
        die("HANG: worker %d %s for %d s", slot->worker->pid,
            slot->has_called_exec ? "has called exec, and kept its session" : "has finished no action",
            PATIENCE_MS / 1000);
    slot->actions = actions;
    if (slot->has_called_exec)
        return exec_has_been_seen(daemon, slot->worker);
    if (actions < slot->doomed_at)
        return false;
    slot->has_called_exec = random_next(&random_state) % KILLS_PER_EXEC == 0;
    if (slot->has_called_exec)
        exec_order(slot->worker);
    return !slot->has_called_exec;
}

static void kill_a_worker(const struct daemon *daemon)
{
    static unsigned next;

    for (; !is_due(daemon, next); next = (next + 1) % n_clients) {
        if (process_has_ended(daemon->pid))
            die("the daemon has ended by itself");
        sleep_ms(next == 0);
    }
    board->tallies[TALLY_EXECS] += slots[next].has_called_exec;
    child_kill(slots[next].worker);
    start_worker(next);
}

static void verify_bundles(gpupool *pool)
{
    for (unsigned index = 0; index < BUNDLES; index++)
        WAIT_UNTIL(bundle_verify(pool, index));
}

/* The new daemon finds the driver failing, is perhaps killed once more, and has to get the GPU back by itself. */
static void restart_into_outage(struct daemon *daemon, gpupool *pool)
{
    for (unsigned index = 0; index < n_clients; index++)
        WAIT_UNTIL(board->actions[index] > 0);
    board->outages++;
    fake_set(FAKECUDA_NOT_READY, 1);
    for (uint64_t runs = 1 + random_next(&random_state) % 2; runs > 0; runs--)
        daemon_restart(daemon, SIGKILL);
    assert_true(daemon_unavailable(daemon).unavailable);
    fake_set(FAKECUDA_NOT_READY, 0);
    WAIT_UNTIL(gpupool_mem_info(pool, test_device, NULL, NULL) == GPUPOOL_OK);
    board->outages++;
}

static void kill_the_daemon(struct daemon *daemon, gpupool *pool)
{
    static unsigned count;

    if (test_variant != ON_HOST && device_is_fake() && ++count % DAEMON_KILLS_PER_OUTAGE == 0)
        restart_into_outage(daemon, pool);
    else
        daemon_restart(daemon, SIGKILL);
    verify_bundles(pool);
}

/* Whether the `done`th of `total` steps is due for one of `wanted` evenly spaced events. */
static bool is_turn(uint64_t done, uint64_t total, uint64_t wanted)
{
    return done * wanted / total != (done - 1) * wanted / total;
}

/* The heap keeps its high-water mark, so the first quarter is for warming up. */
static void check_resident_size(const uint64_t kib[RESIDENT_SAMPLES])
{
    uint64_t warm = kib[RESIDENT_SAMPLES / 4 - 1], last = kib[RESIDENT_SAMPLES - 1];

    printf("the daemon's anonymous resident KiB:");
    for (size_t i = 0; i < RESIDENT_SAMPLES; i++)
        printf(" %" PRIu64, kib[i]);
    putchar('\n');
    if (last > warm + RESIDENT_SLACK_KIB)
        die("the daemon has grown from %" PRIu64 " KiB to %" PRIu64, warm, last);
}

static void report(uint64_t started)
{
    static const char *const names[TALLIES] = {"actions",        "bytes compared",          "allocations",
                                               "tickets opened", "bundles committed",       "bundles read",
                                               "cells received", "jobs processed",          "jobs delivered again",
                                               "jobs dropped",   "allocations that waited", "execs"};

    printf("%u clients, %u client kills, %u daemon kills, seed %u, %.1f s\n", n_clients, wanted_kills,
           wanted_daemon_kills, seed, (double)(now_ns() - started) / NS_PER_S);
    for (size_t i = 0; i < TALLIES; i++) {
        printf("%14" PRIu64 " %s\n", (uint64_t)board->tallies[i], names[i]);
        if (board->tallies[i] == 0)
            die("the run was too short to show anything of that");
    }
    printf("%14" PRIu64 " restarts at which the driver failed\n", (uint64_t)board->outages / 2);
}

static void run(void)
{
    static char cap[16];

    (void)snprintf(cap, sizeof(cap), "%uM", 64 + CAP_MIB_PER_CLIENT * n_clients);
    /* With sharing forced to ipc, bundles would not survive. Under auto the leases still travel that way. */
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true,
                                                                  .store_capacity = 4096,
                                                                  .max_size = cap,
                                                                  .idle_timeout = "200ms",
                                                                  .sharing = test_variant == ON_IPC ? "auto" : NULL});
    gpupool *pool = test_connect(NULL);
    uint64_t resident_kib[RESIDENT_SAMPLES], started = now_ns();

    board_map();
    jobs_begin(pool);
    for (unsigned index = 0; index < BUNDLES; index++)
        assert_true(bundle_publish(pool, index, random_next(&random_state)));
    for (unsigned index = 0; index < n_clients; index++)
        start_worker(index);
    for (unsigned kills = 1, samples = 0; kills <= wanted_kills; kills++) {
        kill_a_worker(daemon);
        if (is_turn(kills, wanted_kills, RESIDENT_SAMPLES))
            resident_kib[samples++] = process_status(daemon->pid, "RssAnon:");
        if (is_turn(kills, wanted_kills, wanted_daemon_kills))
            kill_the_daemon(daemon, pool);
    }
    /* A short run may have missed something by chance. */
    for (unsigned extra = 0; extra < MAX_EXTRA_KILLS && !(board->tallies[TALLY_WAITS] && board->tallies[TALLY_EXECS]);
         extra++)
        kill_a_worker(daemon);
    children_kill();
    jobs_account(pool, daemon);
    verify_bundles(pool);
    for (unsigned index = 0; index <= BUNDLES; index++)
        WORKED(gpupool_bundle_remove(pool, bundle_name(index)), GPUPOOL_E_NOT_FOUND);
    report(started);
    if (wanted_daemon_kills == 0)
        check_resident_size(resident_kib);
}

static bool parse_arguments(int argc, char **argv)
{
    static const struct number_option options[] = {
        {"clients", &n_clients}, {"kills", &wanted_kills}, {"daemon-kills", &wanted_daemon_kills}, {"seed", &seed}};

    return numbers_parse(argc, argv, options, ARRAY_SIZE(options)) && n_clients > 0 && n_clients <= MAX_WORKERS &&
           wanted_kills >= RESIDENT_SAMPLES && wanted_kills >= wanted_daemon_kills;
}

int main(int argc, char **argv)
{
    struct rlimit files;

    test_choose_variant();
    roles_dispatch(argc, argv);
    if (!parse_arguments(argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    MUST(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0 && getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max; /* for the descriptor store */
    MUST(setrlimit(RLIMIT_NOFILE, &files) == 0);
    random_state = seed;
    test_run(&(struct test){.name = "chaos", .where = ON_ALL, .run = run});
    puts("no wrong byte, no hang, no lost bundle and no lost job; every byte and descriptor came back");
    return 0;
}
