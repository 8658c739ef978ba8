/* What the bundle benchmarks load: a made-up model of equal blocks, in a file that the kernel has cached. */
#pragma once

#include "tests/bench/bench.h"

#define MODEL_NAME "model"
enum {
    MODEL_BLOCKS = 1000,
    MODEL_HEADER_SIZE = 14296, /* about GPT-2's; the speed of a copy depends on the alignment */
    MODEL_RUNS = 5,            /* of whatever moves all its bytes */
};

struct model {
    int fd;
    uint64_t block_size, size; /* `size` is the file's */
    char tags[MODEL_BLOCKS][48];
    gpupool_block_spec specs[MODEL_BLOCKS];
    gpupool_fill fills[MODEL_BLOCKS];
};

/* The file has `size` bytes, a multiple of 1 MiB. The blocks follow its header. */
struct model *model_new(uint64_t size);
void model_free(struct model *model);

/* Nanoseconds. */
struct load_time {
    double whole, fill;
};

/* Creates, fills, commits and closes the bundle. */
struct load_time model_load(const struct model *model, gpupool *pool, int device);

/* Opens the bundle, and fails unless each block equals its part of the file. */
void model_verify(const struct model *model, gpupool *pool);

/* Returns once its memory is back. */
void model_remove(gpupool *pool, const struct daemon *daemon, int device);

/* The median nanoseconds to open the loaded bundle, which this process has not mapped, and perhaps find every tag. */
double model_open_time(const struct model *model, gpupool *pool, bool find_all, bool quick);

/* The median of `n` times in nanoseconds, as the rate in GB/s at which the model's bytes moved. */
double model_rate(const struct model *model, double *times, size_t n);

/* The floor of an upload, in GB/s: all the bytes in one copy, from memory that is pinned already. */
double model_pinned_copy_rate(const struct model *model, gpupool *pool, int device, size_t runs);
