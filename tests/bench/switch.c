/* Two bundles take turns on a GPU that holds one. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/bench/driver_calls.h"
#include "tests/bench/model.h"

enum {
    MANY_BLOCKS = 10000,
    SWITCHES = 11,
    QUICK_SWITCHES = 3,
    TAG_SIZE = 16,
    SHIFT = 4096, /* between the parts of the file that the two bundles hold */
};

static const char *const names[] = {"first", "second"};

struct rivals {
    const struct bench_args *args;
    const struct model *model;
    struct daemon *daemon;
    gpupool *pool;
    gpupool_bundle *bundles[2];
    void *addresses[2];
    uint64_t checksums[2];
    uint64_t size; /* of each */
    unsigned next; /* the one that is away */
};

static void *address_of(gpupool_bundle *bundle)
{
    gpupool_block block;

    BENCH_OK(gpupool_bundle_block(bundle, 0, &block));
    return block.data;
}

/* The blocks lie end to end, so one checksum covers them all. */
static void create_asleep(struct rivals *rivals, unsigned which, size_t n_blocks)
{
    gpupool_bundle_options options = {.struct_size = sizeof(options), .flags = GPUPOOL_BUNDLE_SPILLABLE};
    gpupool_block_spec *specs = calloc(n_blocks, sizeof(*specs));
    gpupool_fill *fills = calloc(n_blocks, sizeof(*fills));
    char(*tags)[TAG_SIZE] = calloc(n_blocks, sizeof(*tags));
    uint64_t block_size = rivals->size / n_blocks;
    gpupool_bundle *bundle;

    MUST(specs && fills && tags);
    for (size_t i = 0; i < n_blocks; i++) {
        (void)snprintf(tags[i], sizeof(tags[i]), "%u", (unsigned)i);
        specs[i] = (gpupool_block_spec){.tag = tags[i], .ndim = 1, .shape = {block_size}};
        fills[i] = (gpupool_fill){
            .block = i, .size = block_size, .fd = rivals->model->fd, .file_offset = which * SHIFT + i * block_size};
    }
    BENCH_OK(
        gpupool_bundle_create(rivals->pool, names[which], rivals->args->device, specs, n_blocks, &options, &bundle));
    BENCH_OK(gpupool_bundle_fill(bundle, fills, n_blocks, NULL));
    BENCH_OK(gpupool_bundle_commit(bundle, NULL));
    rivals->bundles[which] = bundle;
    rivals->addresses[which] = address_of(bundle);
    rivals->checksums[which] = device_checksum(rivals->args->device, address_of(bundle), rivals->size);
    BENCH_OK(gpupool_bundle_sleep(bundle));
    free(specs);
    free(fills);
    free(tags);
}

/* Nanoseconds, from the wake of the bundle that is away to its sleep. */
static double switch_once(struct rivals *rivals, bool verify)
{
    unsigned which = rivals->next;
    gpupool_bundle *bundle = rivals->bundles[which];
    uint64_t start = now_ns();

    BENCH_OK(gpupool_bundle_wake(bundle, PATIENCE_MS));
    if (verify && (address_of(bundle) != rivals->addresses[which] ||
                   device_checksum(rivals->args->device, address_of(bundle), rivals->size) != rivals->checksums[which]))
        bench_fail("bundle '%s' came back with other bytes, or at another address", names[which]);
    BENCH_OK(gpupool_bundle_sleep(bundle));
    rivals->next = !which;
    return (double)(now_ns() - start);
}

static void switch_and_verify_both(struct rivals *rivals)
{
    switch_once(rivals, true);
    switch_once(rivals, true);
}

/* Returns once each has been evicted and loaded once, and so has a host copy that is pinned. */
static void rivals_start(struct rivals *rivals, size_t n_blocks)
{
    create_asleep(rivals, 0, n_blocks);
    create_asleep(rivals, 1, n_blocks);
    rivals->next = 0;
    switch_and_verify_both(rivals);
}

static void rivals_end(struct rivals *rivals)
{
    switch_and_verify_both(rivals);
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        gpupool_bundle_close(rivals->bundles[i]);
        BENCH_OK(gpupool_bundle_remove(rivals->pool, names[i]));
    }
    WAIT_UNTIL(daemon_stats(rivals->daemon, rivals->args->device).reserved_bytes == 0 &&
               daemon_stats(rivals->daemon, GPUPOOL_HOST).reserved_bytes == 0);
}

static size_t switches(const struct rivals *rivals)
{
    return rivals->args->quick ? QUICK_SWITCHES : SWITCHES;
}

/* Of the daemon and this process together. */
struct cost {
    double calls, to_device, to_host;
};

static struct cost cost_so_far(const struct rivals *rivals)
{
    const pid_t pids[] = {getpid(), rivals->daemon->pid};
    struct cost cost = {0};

    for (size_t i = 0; i < ARRAY_SIZE(pids); i++) {
        struct fakecuda_copied copied = fake_bytes_copied(pids[i]);

        cost.calls += (double)fake_calls(pids[i], NULL);
        cost.to_device += (double)copied.to_device;
        cost.to_host += (double)copied.to_host;
    }
    return cost;
}

/* The median of the calls, since polls vary with timing, and the worst of the bytes, for each byte of the bundle. */
static struct cost count_switches(struct rivals *rivals, size_t n_blocks)
{
    double calls[SWITCHES];
    struct cost cost = {0};

    rivals_start(rivals, n_blocks);
    for (size_t i = 0; i < switches(rivals); i++) {
        struct cost before = cost_so_far(rivals);

        switch_once(rivals, false);
        struct cost after = cost_so_far(rivals);
        calls[i] = after.calls - before.calls;
        cost.to_device = fmax(cost.to_device, (after.to_device - before.to_device) / (double)rivals->size);
        cost.to_host = fmax(cost.to_host, (after.to_host - before.to_host) / (double)rivals->size);
    }
    cost.calls = bench_percentile(calls, switches(rivals), 0.5);
    rivals_end(rivals);
    return cost;
}

static void report_counts(struct rivals *rivals)
{
    struct cost one = count_switches(rivals, 1), many = count_switches(rivals, MANY_BLOCKS);

    bench_report((struct figure){"bytes copied to the GPU, for each of the bundle's",
                                 fmax(one.to_device, many.to_device), .goal = GOAL_AT_MOST, .target = 1,
                                 .not_speed = true});
    bench_report((struct figure){"bytes copied from it, after the first eviction", fmax(one.to_host, many.to_host),
                                 .goal = GOAL_AT_MOST, .target = 0, .not_speed = true});
    bench_report((struct figure){"driver calls in a switch, 10,000 blocks", many.calls, "", "1 block", one.calls,
                                 GOAL_AT_MOST, 1, .not_speed = true});
}

static double load_time(const struct rivals *rivals, size_t runs)
{
    double times[MODEL_RUNS];

    for (size_t run = 0; run < runs; run++) {
        times[run] = model_load(rivals->model, rivals->pool, rivals->args->device).whole;
        model_remove(rivals->pool, rivals->daemon, rivals->args->device);
    }
    return bench_percentile(times, runs, 0.5);
}

static void report_times(struct rivals *rivals)
{
    size_t runs = rivals->args->quick ? 1 : MODEL_RUNS;
    double times[SWITCHES];

    double floor = model_pinned_copy_rate(rivals->model, rivals->pool, rivals->args->device, runs);
    daemon_release(rivals->daemon);
    double load = load_time(rivals, runs);
    rivals->size = MODEL_BLOCKS * rivals->model->block_size;
    rivals_start(rivals, MODEL_BLOCKS);
    for (size_t i = 0; i < switches(rivals); i++)
        times[i] = switch_once(rivals, false);
    rivals_end(rivals);

    double ns = bench_percentile(times, switches(rivals), 0.5);
    bench_report((struct figure){"a switch", (double)rivals->size / ns, "GB/s", "pinned cuMemcpyHtoD", floor,
                                 GOAL_AT_LEAST, 0.8});
    bench_report((struct figure){"the same", ns / NS_PER_MS, "ms", "loading the cached file again", load / NS_PER_MS});
}

static void bench_switch(const struct bench_args *args)
{
    uint64_t file_size = args->quick ? 16 * MIB : device_is_fake() ? 96 * MIB : 2 * GIB;
    uint64_t unit = (uint64_t)MANY_BLOCKS * GPUPOOL_BLOCK_ALIGNMENT;
    struct model *model = model_new(file_size);
    struct rivals rivals = {.args = args, .model = model, .size = (file_size - SHIFT) / unit * unit};
    static char config[64];

    (void)snprintf(config, sizeof(config), "[device gpus]\nmax_size = %" PRIu64 "\n", file_size / 2 * 3);
    rivals.daemon = daemon_start(&(struct daemon_options){.sharing = "vmm", .config = config});
    device_make_current(args->device);
    BENCH_OK(gpupool_connect(
        &(gpupool_options){.struct_size = sizeof(gpupool_options), .alloc_timeout_ms = PATIENCE_MS}, &rivals.pool));
    if (driver_calls_are_counted())
        report_counts(&rivals);
    report_times(&rivals);
    gpupool_disconnect(rivals.pool);
    model_free(model);
}
BENCHMARK(bench_switch, "switch", BENCH_GPU, "two bundles of 2 GiB take turns on a GPU that holds one")
