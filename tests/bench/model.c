#include "tests/bench/model.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OPENS = 201,
    QUICK_OPENS = 3
};

static void write_random_bytes(int fd, uint64_t size)
{
    static uint32_t words[MIB / sizeof(uint32_t)];
    uint64_t state = 1;

    for (uint64_t done = 0; done < size; done += sizeof(words)) {
        for (size_t i = 0; i < ARRAY_SIZE(words); i++)
            words[i] = (uint32_t)bench_random(&state);
        MUST(write(fd, words, sizeof(words)) == sizeof(words));
    }
    MUST(fsync(fd) == 0); /* or the writeback would run during the measurement */
}

struct model *model_new(uint64_t size)
{
    struct model *model = calloc(1, sizeof(*model));
    struct path path = scratch_path("model.bin");

    MUST(model);
    model->fd = open(path.chars, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    MUST(model->fd >= 0 && unlink(path.chars) == 0);
    write_random_bytes(model->fd, size);
    model->size = size;
    model->block_size = (size - MODEL_HEADER_SIZE) / MODEL_BLOCKS / GPUPOOL_BLOCK_ALIGNMENT * GPUPOOL_BLOCK_ALIGNMENT;
    for (size_t i = 0; i < MODEL_BLOCKS; i++) {
        (void)snprintf(model->tags[i], sizeof(model->tags[i]), "model.layers.%zu.mlp.up_proj.weight", i);
        model->specs[i] = (gpupool_block_spec){
            .tag = model->tags[i], .dtype = GPUPOOL_DTYPE_BF16, .ndim = 1, .shape = {model->block_size / 2}};
        model->fills[i] = (gpupool_fill){.block = i,
                                         .size = model->block_size,
                                         .fd = model->fd,
                                         .file_offset = MODEL_HEADER_SIZE + i * model->block_size};
    }
    return model;
}

void model_free(struct model *model)
{
    close(model->fd);
    free(model);
}

struct load_time model_load(const struct model *model, gpupool *pool, int device)
{
    gpupool_bundle *bundle;
    uint64_t start = now_ns();

    BENCH_OK(gpupool_bundle_create(pool, MODEL_NAME, device, model->specs, MODEL_BLOCKS, NULL, &bundle));
    uint64_t created = now_ns();
    BENCH_OK(gpupool_bundle_fill(bundle, model->fills, MODEL_BLOCKS, NULL));
    uint64_t filled = now_ns();
    BENCH_OK(gpupool_bundle_commit(bundle, NULL));
    gpupool_bundle_close(bundle);
    return (struct load_time){.whole = (double)(now_ns() - start), .fill = (double)(filled - created)};
}

void model_verify(const struct model *model, gpupool *pool)
{
    uint64_t size = model->block_size;
    char *expected = malloc(2 * size);
    gpupool_bundle *bundle;

    MUST(expected);
    BENCH_OK(gpupool_bundle_open(pool, MODEL_NAME, NULL, &bundle));
    for (size_t i = 0; i < MODEL_BLOCKS; i++) {
        MUST(pread(model->fd, expected, size, (off_t)model->fills[i].file_offset) == (ssize_t)size);
        BENCH_OK(gpupool_bundle_read(bundle, i, 0, expected + size, size));
        if (memcmp(expected, expected + size, size) != 0)
            bench_fail("block %zu differs from the file", i);
    }
    gpupool_bundle_close(bundle);
    free(expected);
}

void model_remove(gpupool *pool, const struct daemon *daemon, int device)
{
    BENCH_OK(gpupool_bundle_remove(pool, MODEL_NAME));
    WAIT_UNTIL(daemon_stats(daemon, device).reserved_bytes == 0);
}

double model_open_time(const struct model *model, gpupool *pool, bool find_all, bool quick)
{
    size_t n = quick ? QUICK_OPENS : OPENS;
    double times[OPENS];

    for (size_t run = 0; run < n; run++) {
        gpupool_bundle *bundle;
        gpupool_block block;
        uint64_t start = now_ns();

        BENCH_OK(gpupool_bundle_open(pool, MODEL_NAME, NULL, &bundle));
        for (size_t i = 0; find_all && i < MODEL_BLOCKS; i++)
            BENCH_OK(gpupool_bundle_find(bundle, model->tags[i], &block));
        times[run] = (double)(now_ns() - start);
        gpupool_bundle_close(bundle);
    }
    return bench_percentile(times, n, 0.5);
}

double model_rate(const struct model *model, double *times, size_t n)
{
    return (double)(MODEL_BLOCKS * model->block_size) / bench_percentile(times, n, 0.5);
}

double model_pinned_copy_rate(const struct model *model, gpupool *pool, int device, size_t runs)
{
    int (*pinned_alloc)(void **, size_t, unsigned) = device_driver_symbol("cuMemHostAlloc");
    int (*copy_to_device)(uintptr_t, const void *, size_t) = device_driver_symbol("cuMemcpyHtoD_v2");
    int (*pinned_free)(void *) = device_driver_symbol("cuMemFreeHost");
    size_t size = MODEL_BLOCKS * model->block_size;
    double times[MODEL_RUNS];
    void *from, *to;

    BENCH_OK(gpupool_alloc(pool, device, size, &to));
    if (pinned_alloc(&from, size, 0) != 0)
        bench_fail("cannot pin %zu bytes", size);
    memset(from, 1, size);
    for (size_t run = 0; run < runs; run++) {
        uint64_t start = now_ns();

        if (copy_to_device((uintptr_t)to, from, size) != 0)
            bench_fail("cuMemcpyHtoD failed");
        device_sync(device);
        times[run] = (double)(now_ns() - start);
    }
    pinned_free(from);
    BENCH_OK(gpupool_free(pool, to));
    BENCH_OK(gpupool_trim(pool));
    return model_rate(model, times, runs);
}
