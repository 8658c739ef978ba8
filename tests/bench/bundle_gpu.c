/* Uploading a bundle to a GPU, reloading it after a spill, and attaching to it. */
#include <unistd.h>

#include "tests/bench/model.h"

#define READ_BUFFER_SIZE (4 * MIB)

/* Into one small buffer, which is less than any loader has to do. */
static void read_file(void *arg)
{
    static char buffer[READ_BUFFER_SIZE];
    const struct model *model = arg;

    for (uint64_t at = 0; at < model->size; at += sizeof(buffer))
        MUST(pread(model->fd, buffer, sizeof(buffer), (off_t)at) > 0);
}

static double reload_time(gpupool *pool, const struct daemon *daemon, int device)
{
    gpupool_bundle *bundle;

    BENCH_OK(gpupool_bundle_spill(pool, MODEL_NAME));
    WAIT_UNTIL(daemon_stats(daemon, device).reserved_bytes == 0);

    uint64_t start = now_ns();
    BENCH_OK(gpupool_bundle_open(pool, MODEL_NAME, NULL, &bundle));
    uint64_t end = now_ns();
    gpupool_bundle_close(bundle);
    WAIT_UNTIL(daemon_stats(daemon, GPUPOOL_HOST).reserved_bytes == 0);
    return (double)(end - start);
}

static void report_rate(const char *work, double rate, double floor, enum goal goal)
{
    bench_report((struct figure){.work = work,
                                 .value = rate,
                                 .unit = "GB/s",
                                 .peer = "pinned cuMemcpyHtoD",
                                 .peer_value = floor,
                                 .goal = goal,
                                 .target = 0.8});
}

static void bench_bundle_gpu(const struct bench_args *args)
{
    struct daemon *daemon = daemon_start(NULL);
    struct model *model = model_new(args->quick || device_is_fake() ? 32 * MIB : 2 * GIB);
    size_t runs = args->quick ? 1 : MODEL_RUNS;
    double fills[MODEL_RUNS], loads[MODEL_RUNS], reloads[MODEL_RUNS];
    gpupool *pool;

    device_make_current(args->device);
    BENCH_OK(gpupool_connect(NULL, &pool));
    double floor = model_pinned_copy_rate(model, pool, args->device, runs);
    daemon_release(daemon);
    for (size_t run = 0; run < runs; run++) {
        if (run > 0)
            model_remove(pool, daemon, args->device);

        struct load_time time = model_load(model, pool, args->device);
        fills[run] = time.fill;
        loads[run] = time.whole;
        reloads[run] = reload_time(pool, daemon, args->device);
    }
    model_verify(model, pool);

    report_rate("upload a cached file", model_rate(model, fills, runs), floor, GOAL_AT_LEAST);
    report_rate("the same with create and commit", model_rate(model, loads, runs), floor, GOAL_NONE);
    report_rate("reload after a spill", model_rate(model, reloads, runs), floor, GOAL_AT_LEAST);
    bench_report((struct figure){.work = "attach, and find 1,000 tags",
                                 .value = model_open_time(model, pool, true, args->quick) / NS_PER_MS,
                                 .unit = "ms",
                                 .peer = "reading the cached file",
                                 .peer_value = bench_time(read_file, model, NS_PER_MS),
                                 .goal = GOAL_TIMES_FASTER,
                                 .target = 100});
    model_remove(pool, daemon, args->device);
    gpupool_disconnect(pool);
    model_free(model);
}
BENCHMARK(bench_bundle_gpu, "bundle-gpu", BENCH_GPU, "upload a 2 GiB bundle, reload it, and attach to it")
