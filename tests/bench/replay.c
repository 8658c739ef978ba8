/* Plays traces through the library against a live daemon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "tests/bench/driver_calls.h"
#include "tests/bench/trace.h"
#include "tests/bench/workload.h"

enum {
    PASSES = 4
};

struct outcome {
    double ns; /* per operation, in the last pass */
    double waste;
    uint64_t late_nodes;       /* allocated from the driver in the last pass */
    struct driver_calls calls; /* the library's, in the last pass */
    size_t operations;
};

static double play_once(const struct trace *trace, const struct contender *ours, void **addresses)
{
    uint64_t start = now_ns();

    for (const struct trace_step *step = trace->steps; step < trace->steps + trace->n_steps; step++) {
        if (step->is_free)
            ours->free(ours, addresses[step->allocation]);
        else
            addresses[step->allocation] = ours->alloc(ours, trace->sizes[step->allocation]);
    }
    return (double)(now_ns() - start) / (double)trace->n_steps;
}

static struct outcome play(const struct trace *trace, int device)
{
    struct daemon *daemon = patient_daemon(device);
    struct contender ours = contender_gpupool(device, NULL);
    void **addresses = calloc(trace->n_allocations, sizeof(void *));
    struct device_stats stats = {0};
    struct outcome outcome = {.operations = trace->n_steps};

    MUST(addresses);
    for (int pass = 0; pass < PASSES; pass++) {
        uint64_t nodes_before = stats.driver_allocations;
        struct driver_calls calls_before = driver_calls_of(FAKECUDA_SELF);

        outcome.ns = play_once(trace, &ours, addresses);
        outcome.calls = driver_calls_since(FAKECUDA_SELF, calls_before);
        trace_check(trace, addresses);
        stats = daemon_stats(daemon, device);
        outcome.late_nodes = stats.driver_allocations - nodes_before;
    }
    outcome.waste = (double)stats.peak_reserved_bytes / (double)trace->peak_live;

    BENCH_OK(gpupool_trim(ours.pool));
    stats = daemon_stats(daemon, device);
    if (stats.leased_bytes != 0)
        bench_fail("%s is still leased after everything was freed", size_text(stats.leased_bytes).chars);
    gpupool_disconnect(ours.pool);
    daemon_finish(daemon);
    free(addresses);
    return outcome;
}

/* The targets are for a whole set of traces: that of time on the host, and those of memory on a GPU. */
static void report(const char *name, struct outcome outcome, bool is_set, int device)
{
    const struct figure figures[] = {
        {.work = "time per operation", .value = outcome.ns, .unit = "ns", .target = 200},
        {.work = "peak reserved / peak live", .value = outcome.waste, .target = 1.054, .not_speed = true},
        {.work = "new nodes in pass 4", .value = (double)outcome.late_nodes, .not_speed = true},
    };
    char printable[128], work[256];

    text_printable(printable, sizeof(printable), name);
    for (size_t i = 0; i < ARRAY_SIZE(figures); i++) {
        struct figure figure = figures[i];
        bool has_target = is_set && figure.target > 0 && figure.not_speed == (device != GPUPOOL_HOST);

        snprintf(work, sizeof(work), "%s: %s", printable, figure.work);
        figure.work = work;
        figure.goal = has_target ? GOAL_AT_MOST : GOAL_NONE;
        bench_report(figure);
    }
    driver_calls_report(printable, outcome.calls, (double)outcome.operations);
}

static void add(struct outcome *sum, struct outcome outcome)
{
    sum->ns += outcome.ns;
    sum->waste += outcome.waste;
    sum->late_nodes += outcome.late_nodes;
    sum->calls.state += outcome.calls.state;
    sum->calls.work += outcome.calls.work;
    sum->operations += outcome.operations;
}

static void replay(const struct bench_args *args)
{
    struct outcome all = {0};
    unsigned played = 0, unsettled = 0;

    for (int i = 0; i == 0 || i < args->n_operands; i++) {
        const char *name = args->n_operands > 0 ? basename(args->operands[i]) : "built-in trace";
        struct trace trace = args->n_operands > 0 ? trace_read(args->operands[i]) : trace_generate();

        if (args->device == GPUPOOL_HOST && trace.peak_live >= HOST_BUDGET) {
            fprintf(stderr, "gpupool-bench replay: %s is left out: it needs %s, and the host's limit is %s\n", name,
                    size_text(trace.peak_live).chars, size_text(HOST_BUDGET).chars);
        } else {
            struct outcome outcome = play(&trace, args->device);

            report(name, outcome, false, args->device);
            add(&all, outcome);
            unsettled += outcome.late_nodes > 0;
            played++;
        }
        trace_free(&trace);
    }
    if (played < 2)
        return;
    all.ns /= played;
    all.waste /= played;
    report("all traces", all, true, args->device);
    bench_report((struct figure){.work = "traces that need a new node in pass 4",
                                 .value = unsettled,
                                 .goal = args->device == GPUPOOL_HOST ? GOAL_NONE : GOAL_AT_MOST,
                                 .target = 1,
                                 .not_speed = true});
}
BENCHMARK(replay, "replay", BENCH_HOST | BENCH_GPU, "[TRACE...]: lines of `a ID BYTES` and `f ID`, played four times")
