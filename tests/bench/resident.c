/* A wake and a sleep of a bundle that stays on its GPU, while the daemon is stopped. */
#include <dirent.h>
#include <linux/sockios.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/bench/driver_calls.h"
#include "tests/bench/resident/thin_driver.h"

#define BUNDLE_NAME "resident"
enum {
    PAIRS = 20000, /* in a turn */
    QUICK_PAIRS = 100,
    TARGET_NS = 2000,
    EVENT_FLAGS = 3, /* CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING, as the library's events have */
    DECIMAL = 10,
};

enum work {
    WORK_PAIRS,
    WORK_PAIRS_ON_IDLE_DRIVER,
    WORK_RECORDS, /* the one call that a sleep cannot do without */
    WORK_NO_MORE,
};

struct order {
    enum work work;
    unsigned times;
};

struct outcome {
    double ns;     /* each time */
    uint64_t sent; /* memory that the messages sent meanwhile take up in their sockets */
};

/* What this process has sent and nobody has read, other than to its parent. A stopped daemon reads nothing. */
static uint64_t unread_bytes(const struct child *parent)
{
    DIR *folder = opendir("/proc/self/fd");
    uint64_t sum = 0;

    MUST(folder);
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, DECIMAL), bytes = 0;

        if (fd > STDERR_FILENO && fd != parent->socket &&
            getsockopt(fd, SOL_SOCKET, SO_TYPE, &(int){0}, &(socklen_t){sizeof(int)}) == 0 &&
            ioctl(fd, SIOCOUTQ, &bytes) == 0)
            sum += (uint64_t)bytes;
    }
    closedir(folder);
    return sum;
}

static double time_pairs(gpupool_bundle *bundle, unsigned times)
{
    uint64_t start = now_ns();

    for (unsigned i = 0; i < times; i++) {
        if (gpupool_bundle_wake(bundle, 0) != GPUPOOL_OK || gpupool_bundle_sleep(bundle) != GPUPOOL_OK)
            die("a wake or a sleep failed: %s", gpupool_last_error());
    }
    return (double)(now_ns() - start) / times;
}

static double time_pairs_on_idle_driver(gpupool_bundle *bundle, unsigned times)
{
    __typeof__(&thin_driver_begin_idling) begin_idling = device_driver_symbol("thin_driver_begin_idling");
    __typeof__(&thin_driver_end_idling) end_idling = device_driver_symbol("thin_driver_end_idling");
    uint64_t before = fake_calls(FAKECUDA_SELF, NULL);

    time_pairs(bundle, 1);
    uint64_t calls_of_a_pair = fake_calls(FAKECUDA_SELF, NULL) - before;
    begin_idling();
    double ns = time_pairs(bundle, times);
    /* With fewer, either the fake was timed too, or a wrong answer has let the library leave work out. */
    if (end_idling() != calls_of_a_pair * times)
        die("the thin driver did not answer exactly the calls that a wake and a sleep make on the fake");
    return ns;
}

static double time_records(unsigned times)
{
    int (*create)(void **, unsigned) = device_driver_symbol("cuEventCreate");
    int (*record)(void *, void *) = device_driver_symbol("cuCtxRecordEvent");
    int (*destroy)(void *) = device_driver_symbol("cuEventDestroy_v2");
    void *context = device_current_context(), *event = NULL;
    int failed = create(&event, EVENT_FLAGS);
    uint64_t start = now_ns();

    for (unsigned i = 0; i < times; i++)
        failed |= record(context, event);
    uint64_t end = now_ns();
    if (failed || destroy(event) != 0)
        die("the driver cannot record an event for the context");
    return (double)(end - start) / times;
}

ROLE(resident_holder)
{
    gpupool_bundle_options options = {.struct_size = sizeof(options), .flags = GPUPOOL_BUNDLE_SPILLABLE};
    gpupool_block_spec spec = {.tag = "weights", .ndim = 1, .shape = {MIB}};
    gpupool_bundle *bundle;
    gpupool *pool;
    int device;

    RECEIVE(parent, device);
    device_make_current(device);
    BENCH_OK(gpupool_connect(NULL, &pool));
    BENCH_OK(gpupool_bundle_create(pool, BUNDLE_NAME, device, &spec, 1, &options, &bundle));
    BENCH_OK(gpupool_bundle_commit(bundle, NULL));
    BENCH_OK(gpupool_bundle_sleep(bundle));
    time_pairs(bundle, 1);
    child_signal(parent);
    for (struct order order; RECEIVE(parent, order), order.work != WORK_NO_MORE;) {
        uint64_t unread = unread_bytes(parent);
        struct outcome outcome = {
            .ns = order.work == WORK_PAIRS     ? time_pairs(bundle, order.times)
                  : order.work == WORK_RECORDS ? time_records(order.times)
                                               : time_pairs_on_idle_driver(bundle, order.times),
        };
        outcome.sent = unread_bytes(parent) - unread;
        SEND(parent, outcome);
    }
    gpupool_bundle_close(bundle);
    BENCH_OK(gpupool_bundle_remove(pool, BUNDLE_NAME));
    gpupool_disconnect(pool);
}

struct trial {
    struct child *holder;
    struct order order;
};

static double run_trial(void *arg)
{
    struct trial *trial = arg;
    struct outcome outcome;

    SEND(trial->holder, trial->order);
    RECEIVE(trial->holder, outcome);
    if (outcome.sent > 0)
        bench_fail("a wake or a sleep sent something to the daemon");
    return outcome.ns;
}

static void time_on_idle_driver(struct trial trial)
{
    struct side side = {run_trial, &trial};

    trial.order.work = WORK_PAIRS_ON_IDLE_DRIVER;
    bench_alternate(&side, 1);
    bench_report((struct figure){"wake and sleep, on a driver that does nothing", side.median, "ns",
                                 .goal = GOAL_AT_MOST, .target = TARGET_NS, .not_speed = true});
}

static void time_beside_records(struct trial pairs)
{
    struct trial records = {pairs.holder, {WORK_RECORDS, pairs.order.times}};
    struct side sides[] = {{run_trial, &pairs}, {run_trial, &records}};

    bench_alternate(sides, ARRAY_SIZE(sides));
    bench_report((struct figure){"wake and sleep", sides[0].median, "ns", "cuCtxRecordEvent", sides[1].median});
    bench_report((struct figure){"the difference, with the driver's calls for state", sides[0].median - sides[1].median,
                                 "ns", .goal = GOAL_AT_MOST, .target = TARGET_NS});
}

static void resident(const struct bench_args *args)
{
    struct path thin_driver = program_path("../thin-driver");
    bool is_thin = device_is_fake() && access(thin_driver.chars, X_OK) == 0;
    char search_path[PATH_SIZE + sizeof("LD_LIBRARY_PATH=")];

    if (!device_has_context_events())
        bench_skip("before driver 555 a sleep waits for the GPU");
    (void)snprintf(search_path, sizeof(search_path), "LD_LIBRARY_PATH=%s", thin_driver.chars);
    struct daemon *daemon = daemon_start(&(struct daemon_options){.sharing = "vmm"});
    struct child *holder =
        child_start("resident_holder", &(struct process_options){.env = {is_thin ? search_path : NULL}});
    struct trial trial = {holder, {WORK_PAIRS, args->quick ? QUICK_PAIRS : PAIRS}};

    SEND(holder, args->device);
    child_await(holder);
    process_pause(daemon->pid);
    struct driver_calls before = driver_calls_of(holder->pid);
    run_trial(&trial);
    driver_calls_report("wake and sleep", driver_calls_since(holder->pid, before), trial.order.times);
    if (is_thin)
        time_on_idle_driver(trial);
    else
        time_beside_records(trial);
    process_resume(daemon->pid);
    trial.order.work = WORK_NO_MORE;
    SEND(holder, trial.order);
    child_finish(holder);
}
BENCHMARK(resident, "resident", BENCH_GPU, "a wake and a sleep of a bundle that stays on its GPU")
