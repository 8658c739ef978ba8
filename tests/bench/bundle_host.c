/* Loading a bundle into host memory, and opening it. */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/cpus.h"
#include "common/text.h"
#include "tests/bench/model.h"

enum {
    MAX_READERS = 8 /* as gpupool_bundle_fill() has by default */
};

struct plain_reader {
    pthread_t thread;
    int fd;
    char *memory;
    uint64_t offset, end;
};

static void *read_plainly(void *arg)
{
    struct plain_reader *reader = arg;

    for (uint64_t at = reader->offset; at < reader->end;) {
        ssize_t n = pread(reader->fd, reader->memory + at, reader->end - at, (off_t)(MODEL_HEADER_SIZE + at));

        MUST(n > 0);
        at += (uint64_t)n;
    }
    return NULL;
}

/* The floor. Unlike the bundle's time, it leaves out unmapping and sealing. */
static double plain_load_time(const struct model *model, unsigned n_threads)
{
    struct plain_reader readers[MAX_READERS];
    uint64_t size = MODEL_BLOCKS * model->block_size;
    uint64_t start = now_ns();
    int node = memfd_create("floor", MFD_CLOEXEC);

    MUST(node >= 0 && fallocate(node, 0, 0, (off_t)size) == 0);
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, node, 0);
    MUST(memory != MAP_FAILED);
    for (unsigned i = 0; i < n_threads; i++) {
        readers[i] = (struct plain_reader){
            .fd = model->fd, .memory = memory, .offset = size * i / n_threads, .end = size * (i + 1) / n_threads};
        MUST(pthread_create(&readers[i].thread, NULL, read_plainly, &readers[i]) == 0);
    }
    for (unsigned i = 0; i < n_threads; i++)
        pthread_join(readers[i].thread, NULL);

    uint64_t end = now_ns();
    munmap(memory, size);
    close(node);
    return (double)(end - start);
}

static void bench_bundle_load(const struct bench_args *args)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "2G"});
    struct model *model = model_new(args->quick ? 16 * MIB : 2 * GIB);
    unsigned n_threads = usable_cpus(MAX_READERS);
    size_t runs = args->quick ? 1 : MODEL_RUNS;
    double ours[MODEL_RUNS], plain[MODEL_RUNS];
    char work[128];
    gpupool *pool;

    BENCH_OK(gpupool_connect(NULL, &pool));
    model_load(model, pool, GPUPOOL_HOST);
    model_verify(model, pool);
    model_remove(pool, daemon, GPUPOOL_HOST);
    for (size_t run = 0; run < runs; run++) {
        plain[run] = plain_load_time(model, n_threads);
        ours[run] = model_load(model, pool, GPUPOOL_HOST).whole;
        model_remove(pool, daemon, GPUPOOL_HOST);
    }
    (void)snprintf(work, sizeof(work), "load a cached file of %s on %u threads", size_text(model->size).chars,
                   n_threads);
    bench_report((struct figure){.work = work,
                                 .value = model_rate(model, ours, runs),
                                 .unit = "GB/s",
                                 .peer = "fallocate and pread",
                                 .peer_value = model_rate(model, plain, runs),
                                 .goal = GOAL_AT_LEAST,
                                 .target = 0.8});
    gpupool_disconnect(pool);
    model_free(model);
}
BENCHMARK(bench_bundle_load, "bundle-load", BENCH_HOST, "load a cached 2 GiB file into host memory")

/* Of a fresh mapping, so each page is faulted in. */
static double touch_time(gpupool *pool, size_t runs)
{
    size_t page = (size_t)getpagesize();
    double times[MODEL_RUNS];

    for (size_t run = 0; run < runs; run++) {
        gpupool_bundle *bundle;
        gpupool_block block;

        BENCH_OK(gpupool_bundle_open(pool, MODEL_NAME, NULL, &bundle));
        uint64_t start = now_ns();
        for (size_t i = 0; i < MODEL_BLOCKS; i++) {
            BENCH_OK(gpupool_bundle_block(bundle, i, &block));
            for (size_t at = 0; at < block.size; at += page)
                (void)((const volatile char *)block.data)[at];
        }
        times[run] = (double)(now_ns() - start);
        gpupool_bundle_close(bundle);
    }
    return bench_percentile(times, runs, 0.5);
}

static void report_time(const char *verb, const struct model *model, double ns, bool has_target)
{
    char work[128];

    (void)snprintf(work, sizeof(work), "%d blocks, %s: %s", MODEL_BLOCKS, size_text(model->size).chars, verb);
    bench_report((struct figure){.work = work,
                                 .value = ns / NS_PER_MS,
                                 .unit = "ms",
                                 .goal = has_target ? GOAL_AT_MOST : GOAL_NONE,
                                 .target = 1});
}

static void bench_bundle_open(const struct bench_args *args)
{
    const uint64_t sizes[] = {4 * MIB, args->quick ? 16 * MIB : 2 * GIB};
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "2G"});
    gpupool *pool;

    BENCH_OK(gpupool_connect(NULL, &pool));
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct model *model = model_new(sizes[i]);

        model_load(model, pool, GPUPOOL_HOST);
        model_verify(model, pool);
        report_time("open", model, model_open_time(model, pool, false, args->quick), true);
        report_time("open and find every tag", model, model_open_time(model, pool, true, args->quick), true);
        report_time("then touch every page", model, touch_time(pool, args->quick ? 1 : MODEL_RUNS), false);
        model_remove(pool, daemon, GPUPOOL_HOST);
        model_free(model);
    }
    gpupool_disconnect(pool);
}
BENCHMARK(bench_bundle_open, "bundle-open", BENCH_HOST, "open a bundle of 1,000 blocks, and touch every page")
