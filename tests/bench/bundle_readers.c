/* Four readers of a real model use one copy of it, by the kernel's or the driver's count and not by the daemon's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/model.h"

enum {
    READERS = 4
};

struct reading {
    uint64_t bytes, checksum;
};

/* Reads every byte, and keeps the bundle open. */
ROLE(model_reader)
{
    struct reading reading = {0};
    gpupool_bundle *bundle;
    gpupool_block block;
    gpupool *pool;
    int device;

    RECEIVE(parent, device);
    BENCH_OK(gpupool_connect(NULL, &pool));
    if (device != GPUPOOL_HOST)
        device_make_current(device);
    child_signal(parent);
    child_await(parent);
    BENCH_OK(gpupool_bundle_open(pool, MODEL_NAME, NULL, &bundle));
    for (size_t i = 0; i < gpupool_bundle_block_count(bundle); i++) {
        BENCH_OK(gpupool_bundle_block(bundle, i, &block));
        reading.bytes += block.size;
        reading.checksum += block.size ? device_checksum(device, block.data, block.size) : 0;
    }
    SEND(parent, reading);
    child_linger();
}

/* `key` starts a line of a file in /proc that counts in KiB. */
static double bytes_in(const char *path, const char *key)
{
    char *text = file_read(path);
    const char *line = strstr(text, key);

    if (!line)
        bench_fail("%s has no line for%s", path, key);
    double bytes = strtod(line + strlen(key), NULL) * KIB;
    free(text);
    return bytes;
}

/* A page that several processes map counts for each in part, so the sum counts it once. */
static double proportional_size(pid_t pid)
{
    char path[64];

    (void)snprintf(path, sizeof(path), "/proc/%d/smaps_rollup", (int)pid);
    return bytes_in(path, "\nPss:");
}

/* In bytes, and each from a zero of its own. */
struct usage {
    double processes, machine, gpu;
};

static struct usage measure(const struct daemon *daemon, struct child *const readers[READERS], int device)
{
    struct usage usage = {.processes = proportional_size(daemon->pid),
                          .machine = bytes_in("/proc/meminfo", "\nShmem:"),
                          .gpu = device == GPUPOOL_HOST ? 0 : -(double)device_free_memory(device)};

    for (size_t i = 0; i < READERS; i++)
        usage.processes += proportional_size(readers[i]->pid);
    return usage;
}

static void load(const char *path, int device)
{
    char name[16] = "host";

    if (device != GPUPOOL_HOST)
        (void)snprintf(name, sizeof(name), "cuda:%d", device);

    struct program_result result =
        program_run(NULL, "gpupoolctl", "load", path, "--name", MODEL_NAME, "--device", name, NULL);
    if (result.status != 0)
        bench_fail("%s", result.output);
}

static void report_growth(const char *work, double bytes, uint64_t model_bytes)
{
    bench_report((struct figure){.work = work,
                                 .value = bytes / MIB,
                                 .unit = "MiB",
                                 .peer = "one copy",
                                 .peer_value = (double)model_bytes / MIB,
                                 .goal = GOAL_AT_MOST,
                                 .target = 1.05,
                                 .not_speed = true});
}

static void bench_bundle_readers(const struct bench_args *args)
{
    struct child *readers[READERS];
    struct reading readings[READERS];
    gpupool *pool;
    void *memory;

    if (args->n_operands != 1)
        bench_fail("give it one model, as for `gpupoolctl load`: a .safetensors file or a folder");

    /* The contexts, the daemon's too, are made before the first measurement. */
    struct daemon *daemon = daemon_start(NULL);
    BENCH_OK(gpupool_connect(NULL, &pool));
    BENCH_OK(gpupool_alloc(pool, args->device, 1, &memory));
    for (size_t i = 0; i < READERS; i++) {
        readers[i] = child_start("model_reader", NULL);
        SEND(readers[i], args->device);
        child_await(readers[i]);
    }

    struct usage before = measure(daemon, readers, args->device);
    load(args->operands[0], args->device);
    for (size_t i = 0; i < READERS; i++) {
        child_signal(readers[i]);
        RECEIVE(readers[i], readings[i]);
        if (readings[i].bytes == 0 || readings[i].checksum != readings[0].checksum)
            bench_fail("reader %zu saw no bytes, or others than the first", i);
    }

    struct usage after = measure(daemon, readers, args->device);
    if (args->device == GPUPOOL_HOST) {
        report_growth("4 readers and the daemon: growth in Pss", after.processes - before.processes, readings[0].bytes);
        report_growth("the machine: growth in Shmem", after.machine - before.machine, readings[0].bytes);
    } else {
        report_growth("4 readers: fall in the GPU's free memory", after.gpu - before.gpu, readings[0].bytes);
    }
    BENCH_OK(gpupool_bundle_remove(pool, MODEL_NAME));
    gpupool_disconnect(pool);
}
BENCHMARK(bench_bundle_readers, "bundle-readers", BENCH_HOST | BENCH_GPU | BENCH_NAMED,
          "the memory that four readers of a model use; takes its file or folder")
