/* Plays traces through the library against a live daemon. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "tests/bench/trace.h"
#include "tests/bench/workload.h"

enum {
    PASSES = 4
};

struct outcome {
    double ns; /* per operation, in the last pass */
    double waste;
    uint64_t late_nodes; /* allocated from the driver in the last pass */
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
    struct outcome outcome = {0};

    MUST(addresses);
    for (int pass = 0; pass < PASSES; pass++) {
        uint64_t nodes_before = stats.driver_allocations;

        outcome.ns = play_once(trace, &ours, addresses);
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
        {.work = "peak reserved / peak live", .value = outcome.waste, .target = 1.06, .not_speed = true},
        {.work = "new nodes in pass 4", .value = (double)outcome.late_nodes, .not_speed = true},
    };
    char printable[128], work[256];

    for (size_t i = 0; i < ARRAY_SIZE(figures); i++) {
        struct figure figure = figures[i];

        snprintf(work, sizeof(work), "%s: %s", text_printable(printable, sizeof(printable), name), figure.work);
        figure.work = work;
        figure.goal = is_set && figure.not_speed == (device != GPUPOOL_HOST) ? GOAL_AT_MOST : GOAL_NONE;
        bench_report(figure);
    }
}

static void replay(const struct bench_args *args)
{
    struct outcome all = {0};
    unsigned played = 0;

    for (int i = 0; i == 0 || i < args->n_operands; i++) {
        const char *name = args->n_operands > 0 ? basename(args->operands[i]) : "built-in trace";
        struct trace trace = args->n_operands > 0 ? trace_read(args->operands[i]) : trace_generate();

        if (args->device == GPUPOOL_HOST && trace.peak_live >= HOST_BUDGET) {
            fprintf(stderr, "gpupool-bench replay: %s is left out: it needs %s, and the host's limit is %s\n", name,
                    size_text(trace.peak_live).chars, size_text(HOST_BUDGET).chars);
        } else {
            struct outcome outcome = play(&trace, args->device);

            report(name, outcome, false, args->device);
            all = (struct outcome){all.ns + outcome.ns, all.waste + outcome.waste, all.late_nodes + outcome.late_nodes};
            played++;
        }
        trace_free(&trace);
    }
    if (played > 1)
        report("all traces", (struct outcome){all.ns / played, all.waste / played, all.late_nodes}, true, args->device);
}
BENCHMARK(replay, "replay", BENCH_HOST | BENCH_GPU, "[TRACE...]: lines of `a ID BYTES` and `f ID`, played four times")
