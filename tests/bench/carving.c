/* The speed of allocating and freeing inside leases. */
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text.h"
#include "common/units.h"
#include "tests/bench/driver_calls.h"
#include "tests/bench/workload.h"

enum {
    SMALLEST = 512,
    BATCH = 64,
    CHURN_LIVE = 1000,
    PAIRS = 2048 * BATCH,
    QUICK_PAIRS = 16 * BATCH,
    DRIVER_PAIRS = 2 * BATCH, /* each takes cudaMalloc up to milliseconds */
    WORK_TEXT_SIZE = 96,
};

/* The whole of a benchmark takes up to 8 GiB, so a small machine can name a smaller size. */
static size_t largest_size(const struct bench_args *args)
{
    struct size_spec size = {.value = args->quick ? MIB : 64 * MIB};
    struct error err;

    if (args->n_operands > 0 && parse_size(args->operands[0], &size, &err) != 0)
        bench_fail("%s", err.text);
    if (size.is_share || size.value < SMALLEST || size.value > 64 * MIB)
        bench_fail("the largest size must be from 512 B to 64 MiB");
    return size.value;
}

static size_t pairs_for(const struct bench_args *args)
{
    return args->quick ? QUICK_PAIRS : PAIRS;
}

/* On the fake driver it also reports the calls of one more run, where an allocation and a free are two operations. */
static double time_gpupool(const char *work, const struct workload *workload, int device, gpupool_stream stream)
{
    struct daemon *daemon = patient_daemon(device);
    struct contender ours = contender_gpupool(device, stream);
    struct script *script = script_new(workload, &ours);
    double ns = script_time(script);

    if (driver_calls_are_counted()) {
        struct driver_calls before = driver_calls_of(FAKECUDA_SELF);

        script_run(script);
        driver_calls_report(work, driver_calls_since(FAKECUDA_SELF, before), 2 * (double)workload->pairs);
    }
    script_free(script);
    gpupool_disconnect(ours.pool);
    daemon_finish(daemon);
    return ns;
}

static void report_faster(const char *work, double ns, const char *peer, double peer_ns, double times)
{
    bench_report((struct figure){.work = work,
                                 .value = ns,
                                 .unit = "ns",
                                 .peer = peer,
                                 .peer_value = peer_ns,
                                 .goal = times > 0 ? GOAL_TIMES_FASTER : GOAL_NONE,
                                 .target = times});
}

static void compare_with_driver(const char *work, struct workload workload, int device)
{
    gpupool_stream stream = device_stream_create(device, DEVICE_STREAM_NON_BLOCKING);
    struct contender plain = contender_cuda_malloc(device);
    struct contender pooled = contender_cuda_malloc_async(device, NULL);
    struct workload brief = workload;
    char on_stream[2 * WORK_TEXT_SIZE];

    brief.pairs = DRIVER_PAIRS;
    double ns = time_gpupool(work, &workload, device, NULL);
    report_faster(work, ns, "cudaMalloc", workload_time(&brief, &plain), 1000);
    brief.pairs = min_u64(workload.pairs, PAIRS / 16);
    report_faster(work, ns, "cudaMallocAsync", workload_time(&brief, &pooled), 10);
    device_sync(device);

    snprintf(on_stream, sizeof(on_stream), "%s, another stream", work);
    pooled.stream = stream;
    ns = time_gpupool(on_stream, &brief, device, stream);
    report_faster(on_stream, ns, "cudaMallocAsync", workload_time(&brief, &pooled), 0);
    device_sync(device);
    device_stream_destroy(device, stream);
}

static void report_at_most(const char *work, double ns, const char *peer, double peer_ns, double ratio)
{
    bench_report((struct figure){.work = work,
                                 .value = ns,
                                 .unit = "ns",
                                 .peer = peer,
                                 .peer_value = peer_ns,
                                 .goal = GOAL_AT_MOST,
                                 .target = ratio});
}

struct malloc_work {
    const struct workload *workload;
    const char *name;
};

static double time_malloc(void *arg)
{
    const struct malloc_work *work = arg;

    return workload_time_malloc(work->workload, work->name);
}

static void compare_with_malloc(const char *work, const struct workload *workload, const char *peer,
                                struct malloc_work theirs, double ratio)
{
    struct daemon *daemon = patient_daemon(GPUPOOL_HOST);
    struct contender ours = contender_gpupool(GPUPOOL_HOST, NULL);
    struct script *script = script_new(workload, &ours);
    struct side sides[] = {{script_time, script}, {time_malloc, &theirs}};

    bench_alternate(sides, ARRAY_SIZE(sides));
    report_at_most(work, sides[0].median, peer, sides[1].median, ratio);
    script_free(script);
    gpupool_disconnect(ours.pool);
    daemon_finish(daemon);
}

static void batches(const struct bench_args *args)
{
    const size_t sizes[] = {SMALLEST, 64 * KIB, MIB, 64 * MIB};
    const struct workload single = {PATTERN_BATCHES, MIB, MIB, 1, pairs_for(args)};
    size_t largest = largest_size(args);
    char work[WORK_TEXT_SIZE];

    for (size_t i = 0; i < ARRAY_SIZE(sizes) && sizes[i] <= largest; i++) {
        struct workload workload = {PATTERN_BATCHES, sizes[i], sizes[i], BATCH, pairs_for(args)};

        snprintf(work, sizeof(work), "batches of %d x %s", BATCH, size_text(sizes[i]).chars);
        if (args->device == GPUPOOL_HOST)
            compare_with_malloc(work, &workload, "tcmalloc (1 MiB, one at a time)",
                                (struct malloc_work){&single, "tcmalloc"}, 1);
        else
            compare_with_driver(work, workload, args->device);
    }
}
BENCHMARK(batches, "batches", BENCH_HOST | BENCH_GPU, "[LARGEST]: 64 of one size, freed in random order")

static const char *fastest_malloc(struct workload workload)
{
    const char *const names[] = {"tcmalloc", "jemalloc", "mimalloc"};
    const char *fastest = NULL;
    double least = 0;

    workload.pairs /= 4; /* the slowest takes microseconds a pair */
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        double ns = workload_time_malloc(&workload, names[i]);

        if (!fastest || ns < least) {
            fastest = names[i];
            least = ns;
        }
    }
    return fastest;
}

static void churn(const struct bench_args *args)
{
    struct workload workload = {PATTERN_CHURN, SMALLEST, largest_size(args), CHURN_LIVE, pairs_for(args)};
    char work[WORK_TEXT_SIZE];

    snprintf(work, sizeof(work), "1,000 live, 512 B to %s, replace one", size_text(workload.largest).chars);
    if (args->device == GPUPOOL_HOST) {
        const char *peer = fastest_malloc(workload);

        compare_with_malloc(work, &workload, peer, (struct malloc_work){&workload, peer}, 0.35);
    } else {
        compare_with_driver(work, workload, args->device);
    }
}
BENCHMARK(churn, "churn", BENCH_HOST | BENCH_GPU, "[LARGEST]: 1,000 of mixed sizes, replacing one at random")

static size_t heap_in_use(void)
{
    struct mallinfo2 info = mallinfo2();

    return info.uordblks + info.hblkhd;
}

static double bookkeeping_per_allocation(const struct workload *workload)
{
    struct contender ours = contender_gpupool(GPUPOOL_HOST, NULL);
    size_t before = heap_in_use();
    uint64_t seed = 1;

    for (size_t i = 0; i < workload->live; i++)
        ours.alloc(&ours, random_size(&seed, workload->smallest, workload->largest));
    size_t bytes = heap_in_use() - before;
    gpupool_disconnect(ours.pool);
    return (double)bytes / (double)workload->live;
}

static void many(const struct bench_args *args)
{
    struct workload large = {PATTERN_CHURN, 64, KIB, args->quick ? 10000 : 1000000, 8 * pairs_for(args)};
    struct workload small = large;

    small.live /= 10;
    patient_daemon(GPUPOOL_HOST);
    struct contender first = contender_gpupool(GPUPOOL_HOST, NULL), second = contender_gpupool(GPUPOOL_HOST, NULL);
    struct side sides[] = {{script_time, script_new(&large, &first)}, {script_time, script_new(&small, &second)}};

    bench_alternate(sides, ARRAY_SIZE(sides));
    report_at_most("64 B to 1 KiB, 1,000,000 live, replace one", sides[0].median, "100,000 live", sides[1].median, 2);
    script_free(sides[0].arg);
    script_free(sides[1].arg);
    gpupool_disconnect(first.pool);
    gpupool_disconnect(second.pool);
    bench_report((struct figure){.work = "bookkeeping for each of them",
                                 .value = bookkeeping_per_allocation(&large),
                                 .unit = "B",
                                 .goal = GOAL_AT_MOST,
                                 .target = 128,
                                 .not_speed = true});
}
BENCHMARK(many, "many", BENCH_HOST, "a million small allocations against a hundred thousand")

struct team {
    struct script *scripts[2];
    size_t pairs; /* of each */
    pthread_t second;
    pthread_barrier_t barrier;
    bool done;
};

/* It lives through all the runs, as a program's threads do. */
static void *second_thread(void *arg)
{
    struct team *team = arg;

    bench_pin(1);
    for (;;) {
        pthread_barrier_wait(&team->barrier);
        if (team->done)
            return NULL;
        script_run(team->scripts[1]);
        pthread_barrier_wait(&team->barrier);
    }
}

/* This thread makes and ends the live allocations of both. */
static void team_start(struct team *team, const struct workload *workload, const struct contender *first,
                       const struct contender *second)
{
    *team =
        (struct team){.scripts = {script_new(workload, first), script_new(workload, second)}, .pairs = workload->pairs};
    pthread_barrier_init(&team->barrier, NULL, 2);
    MUST(pthread_create(&team->second, NULL, second_thread, team) == 0);
}

static void team_finish(struct team *team)
{
    team->done = true;
    pthread_barrier_wait(&team->barrier);
    pthread_join(team->second, NULL);
    pthread_barrier_destroy(&team->barrier);
    script_free(team->scripts[0]);
    script_free(team->scripts[1]);
}

/* Nanoseconds per pair of the two threads together. */
static double time_both(void *arg)
{
    struct team *team = arg;
    uint64_t start = now_ns();

    pthread_barrier_wait(&team->barrier);
    script_run(team->scripts[0]);
    pthread_barrier_wait(&team->barrier);
    return (double)(now_ns() - start) / (double)(2 * team->pairs);
}

static double time_first_alone(void *arg)
{
    struct team *team = arg;
    uint64_t start = now_ns();

    script_run(team->scripts[0]);
    return (double)(now_ns() - start) / (double)team->pairs;
}

static void threads(const struct bench_args *args)
{
    struct workload workload = {PATTERN_CHURN, SMALLEST, MIB, CHURN_LIVE, 4 * pairs_for(args)};
    struct daemon *daemon = patient_daemon(GPUPOOL_HOST);
    struct contender ours = contender_gpupool(GPUPOOL_HOST, NULL);
    struct contender first = contender_gpupool(GPUPOOL_HOST, NULL), second = contender_gpupool(GPUPOOL_HOST, NULL);
    struct team together, apart;
    struct side sides[] = {{time_both, &together}, {time_first_alone, &apart}, {time_both, &apart}};

    bench_pin(0);
    team_start(&together, &workload, &ours, &ours);
    team_start(&apart, &workload, &first, &second);
    bench_alternate(sides, ARRAY_SIZE(sides));
    report_faster("two threads on one context", sides[0].median, "one thread", sides[1].median, 1.7);
    /* Threads that share nothing show what the machine's two cores can give. */
    report_faster("the same", sides[0].median, "a context each", sides[2].median, 0);
    team_finish(&together);
    team_finish(&apart);
    gpupool_disconnect(first.pool);
    gpupool_disconnect(second.pool);

    BENCH_OK(gpupool_trim(ours.pool));
    bench_report((struct figure){.work = "still leased after frees from the other thread",
                                 .value = (double)daemon_stats(daemon, GPUPOOL_HOST).leased_bytes,
                                 .unit = "B",
                                 .goal = GOAL_AT_MOST,
                                 .not_speed = true});
    gpupool_disconnect(ours.pool);
}
BENCHMARK(threads, "threads", BENCH_HOST, "two threads that allocate on one context")
