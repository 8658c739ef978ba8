/*
 * Programs that keep one result from each step, while larger temporaries come and go. If the results settle in leases
 * that were taken for the temporaries, or in leases of a stream or thread that has ended, little can be handed back.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/text.h"
#include "tests/bench/driver_calls.h"
#include "tests/bench/workload.h"

#define MAX_LEASED_RATIO 1.5
#define MAX_TIME_RATIO 2 /* of the time per step: linear growth gives 1, and quadratic growth 10 */
#define SCRATCH_SIZE (64 * KIB)

enum {
    LONGER = 10,
    HOST_GROWING_STEPS = 100, /* every new host node is backed in full, and 300 steps would make 44 GiB of them */
    TURNS = 3,
    TEMPORARIES = 8,
    TEXT_SIZE = 160,
};

struct allocation {
    void *memory;
    size_t size;
};

/* One run of a pattern, on a context of its own. */
struct program {
    const struct bench_args *args;
    gpupool *pool;
    gpupool_stream stream; /* of the current step, or NULL */
    size_t result_size;
    struct allocation buffer; /* the growing one */
    uint64_t seed;
    uint64_t live, peak_live, allocated;
    bool refused;
};

struct pattern_of_use {
    const char *name;
    void (*step)(struct program *program);
    size_t steps, quick_steps; /* at most, in the longer run */
    bool has_model;            /* one large allocation lives throughout */
    bool steps_grow;           /* each allocates more than the last */
    bool needs_gpu;
};

/* A refusal ends the run and not the benchmark, so that the other figures are still printed. */
static struct allocation take(struct program *program, size_t size)
{
    struct allocation allocation = {.size = size};
    int device = program->args->device;
    gpupool_status status = program->stream
                                ? gpupool_alloc_async(program->pool, device, size, program->stream, &allocation.memory)
                                : gpupool_alloc(program->pool, device, size, &allocation.memory);

    if (status == GPUPOOL_E_NO_MEMORY) {
        program->refused = true;
        return (struct allocation){0};
    }
    BENCH_OK(status);
    program->allocated += size;
    program->live += size;
    program->peak_live = max_u64(program->peak_live, program->live);
    return allocation;
}

static void drop(struct program *program, struct allocation allocation)
{
    if (!allocation.memory)
        return;
    BENCH_OK(program->stream ? gpupool_free_async(program->pool, allocation.memory, program->stream)
                             : gpupool_free(program->pool, allocation.memory));
    program->live -= allocation.size;
}

/* ---- The patterns. A result is never freed: it goes with the context. ---- */

static void grow_buffer(struct program *program)
{
    struct allocation larger = take(program, program->buffer.size + (program->args->quick ? MIB / 2 : MIB));

    drop(program, program->buffer);
    program->buffer = larger;
    take(program, program->result_size);
}

static void serve_with_temporaries(struct program *program)
{
    size_t largest = program->args->quick ? 4 * MIB : 32 * MIB;
    struct allocation temporaries[TEMPORARIES];

    for (size_t i = 0; i < TEMPORARIES; i++)
        temporaries[i] = take(program, 1 + bench_random(&program->seed) % largest);
    take(program, program->result_size);
    for (size_t i = 0; i < TEMPORARIES; i++)
        drop(program, temporaries[i]);
}

static void *serve_with_scratch(void *arg)
{
    struct program *program = arg;
    struct allocation scratch = take(program, SCRATCH_SIZE);

    take(program, program->result_size);
    drop(program, scratch);
    return NULL;
}

static void serve_on_new_stream(struct program *program)
{
    int device = program->args->device;

    program->stream = device_stream_create(device, DEVICE_STREAM_NON_BLOCKING);
    serve_with_scratch(program);
    device_stream_sync(device, program->stream);
    device_stream_destroy(device, program->stream);
    program->stream = NULL;
}

static void serve_on_new_thread(struct program *program)
{
    pthread_t thread;

    MUST(pthread_create(&thread, NULL, serve_with_scratch, program) == 0);
    MUST(pthread_join(thread, NULL) == 0);
}

static const struct pattern_of_use patterns[] = {
    {"growing buffer", grow_buffer, 300, 40, .steps_grow = true},
    {"temporaries", serve_with_temporaries, 2000, 100, .has_model = false},
    {"stream per request", serve_on_new_stream, 2000, 100, .has_model = true, .needs_gpu = true},
    {"thread per request", serve_on_new_thread, 2000, 100, .has_model = true},
};

/* ---- Measuring ---- */

struct trial {
    const struct bench_args *args;
    struct daemon *daemon;
    const struct pattern_of_use *pattern;
    size_t result_size, steps;

    double leased_ratio; /* the worst of the turns */
    double us[TURNS];    /* per step, or per MiB allocated */
    double driver_calls; /* likewise */
    bool refused;
};

/* A real node takes time in proportion to its size, so there a larger step may take longer. A fake one does not. */
static bool is_timed_by_bytes(const struct trial *trial)
{
    return trial->pattern->steps_grow && !driver_calls_are_counted();
}

/* So that each run starts without idle nodes, as the first did. */
static bool release_all(const struct trial *trial)
{
    daemon_release(trial->daemon);
    return daemon_stats(trial->daemon, trial->args->device).reserved_bytes == 0;
}

static void run_turn(struct trial *trial, size_t turn)
{
    const struct pattern_of_use *pattern = trial->pattern;
    struct program program = {.args = trial->args, .result_size = trial->result_size, .seed = 1};
    size_t steps = 0;

    BENCH_OK(gpupool_connect(NULL, &program.pool));
    if (pattern->has_model)
        take(&program, trial->args->quick ? 16 * MIB : 256 * MIB);

    struct driver_calls calls = driver_calls_of(FAKECUDA_SELF);
    uint64_t start = now_ns();
    for (; steps < trial->steps && !program.refused; steps++)
        pattern->step(&program);
    double us = (double)(now_ns() - start) / 1000;
    calls = driver_calls_since(FAKECUDA_SELF, calls);
    if (program.peak_live == 0 || steps == 0)
        bench_fail("the device has no room for the first allocation");

    double units = is_timed_by_bytes(trial) ? (double)program.allocated / MIB : (double)steps;
    trial->us[turn] = us / units;
    trial->driver_calls = (double)(calls.state + calls.work) / units;
    trial->refused |= program.refused;

    BENCH_OK(gpupool_trim(program.pool));
    uint64_t leased = daemon_stats(trial->daemon, trial->args->device).leased_bytes;
    if (leased < program.live)
        bench_fail("%s is live, but only %s is leased", size_text(program.live).chars, size_text(leased).chars);
    double ratio = (double)leased / (double)program.peak_live;
    trial->leased_ratio = ratio > trial->leased_ratio ? ratio : trial->leased_ratio;

    gpupool_disconnect(program.pool);
    WAIT_UNTIL(release_all(trial));
}

static void report_leased(const char *name, double ratio)
{
    char work[2 * TEXT_SIZE];

    snprintf(work, sizeof(work), "%s: leased / peak live", name);
    bench_report((struct figure){
        .work = work, .value = ratio, .goal = GOAL_AT_MOST, .target = MAX_LEASED_RATIO, .not_speed = true});
}

/* The fake driver gives no speed, but a time that grows faster than the length still shows on it. */
static void report_growth(const char *name, struct trial *shorter, struct trial *longer, size_t turns)
{
    bool by_bytes = is_timed_by_bytes(longer), on_fake = driver_calls_are_counted();
    char work[2 * TEXT_SIZE], peer[TEXT_SIZE];

    snprintf(peer, sizeof(peer), "%zu steps", shorter->steps);
    snprintf(work, sizeof(work), "%s: time%s", name, on_fake ? " on the fake driver" : "");
    struct figure figure = {.work = work,
                            .value = bench_percentile(longer->us, turns, 0.5),
                            .unit = by_bytes ? "us/MiB" : "us/step",
                            .peer = peer,
                            .peer_value = bench_percentile(shorter->us, turns, 0.5),
                            .goal = GOAL_AT_MOST,
                            .target = MAX_TIME_RATIO,
                            .not_speed = true};
    bench_report(figure);
    if (!on_fake)
        return;

    snprintf(work, sizeof(work), "%s: driver calls", name);
    figure.value = longer->driver_calls;
    figure.peer_value = shorter->driver_calls;
    figure.unit = by_bytes ? "per MiB" : "per step";
    bench_report(figure);
}

struct verdict {
    double worst_ratio;
    bool refused;
};

static void compare_lengths(struct trial longer, struct verdict *verdict)
{
    struct trial shorter = longer, *trials[] = {&shorter, &longer};
    size_t turns = longer.args->quick ? 1 : TURNS;
    char name[TEXT_SIZE];

    shorter.steps /= LONGER;
    for (size_t turn = 0; turn < turns; turn++)
        for (size_t i = 0; i < ARRAY_SIZE(trials); i++)
            run_turn(trials[i], turn);

    for (size_t i = 0; i < ARRAY_SIZE(trials); i++) {
        const struct trial *trial = trials[i];

        snprintf(name, sizeof(name), "%s, keeps %s, %zu steps%s", trial->pattern->name,
                 size_text(trial->result_size).chars, trial->steps, trial->refused ? " (cut short by a refusal)" : "");
        report_leased(name, trial->leased_ratio);
        verdict->refused |= trial->refused;
        if (trial->leased_ratio > verdict->worst_ratio)
            verdict->worst_ratio = trial->leased_ratio;
    }
    if (!longer.refused)
        report_growth(name, &shorter, &longer, turns);
}

static void survivors(const struct bench_args *args)
{
    const size_t result_sizes[] = {4 * KIB, 64 * KIB, 300 * KIB, MIB, 4 * MIB};
    const uint64_t max_kept = args->quick ? 80 * MIB : 1200 * MIB;
    bool on_host = args->device == GPUPOOL_HOST;
    struct daemon *daemon =
        daemon_start(&(struct daemon_options){.idle_timeout = "1h", .max_size = on_host ? "4GiB" : "100%"});
    struct verdict verdict = {0};

    /* Starts the driver, which would otherwise count against the first run. */
    device_make_current(args->device);
    for (const struct pattern_of_use *pattern = patterns; pattern < patterns + ARRAY_SIZE(patterns); pattern++) {
        if (pattern->needs_gpu && on_host)
            continue;
        for (size_t i = 0; i < ARRAY_SIZE(result_sizes); i += args->quick ? 2 : 1) {
            struct trial trial = {.args = args, .daemon = daemon, .pattern = pattern, .result_size = result_sizes[i]};

            trial.steps = min_u64(args->quick ? pattern->quick_steps : pattern->steps, max_kept / result_sizes[i]);
            if (on_host && pattern->steps_grow)
                trial.steps = min_u64(trial.steps, HOST_GROWING_STEPS);
            compare_lengths(trial, &verdict);
        }
    }
    report_leased("the worst of all", verdict.worst_ratio);

    if (verdict.refused)
        bench_fail("the pool reached its cap, although at most 2 GiB was live");
    /* This bound is on a size, so even a rehearsal on a busy machine has to meet it. */
    if (args->quick && verdict.worst_ratio > MAX_LEASED_RATIO)
        bench_fail("%.2f times the peak of live bytes stayed leased after a trim", verdict.worst_ratio);
}
BENCHMARK(survivors, "survivors", BENCH_HOST | BENCH_GPU, "what stays leased when each step keeps a small result")
