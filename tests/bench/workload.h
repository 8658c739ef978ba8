/* Patterns of allocation, and the allocators that are timed on them. */
#pragma once

#include "tests/bench/bench.h"

/* No benchmark takes more host memory than this. The daemon's cap leaves some to the processes. */
#define HOST_BUDGET (8 * GIB)
#define HOST_CAP_TEXT "7.75GiB"

/* Neither call returns from a failure. */
struct contender {
    void *(*alloc)(const struct contender *contender, size_t size);
    void (*free)(const struct contender *contender, void *memory);
    gpupool *pool;
    int device;
    gpupool_stream stream;
};

enum pattern {
    PATTERN_BATCHES, /* `live` allocations, and then their frees in random order */
    PATTERN_CHURN,   /* `live` allocations stay, and one at random is replaced */
};

/* Sizes are log-uniform from `smallest` to `largest`, but in a churn, a large one that would make 5.5 GiB live is drawn
 * again. */
struct workload {
    enum pattern pattern;
    size_t smallest, largest;
    size_t live;
    size_t pairs; /* of an allocation and a free, in one timed run */
};

/* A workload's random choices, made beforehand, and its allocations. */
struct script;

struct script *script_new(const struct workload *workload, const struct contender *contender);
void script_run(void *script);
void script_free(struct script *script);

/* Nanoseconds per pair, warm: the median over many short slices. */
double script_time(void *script);

/* The same, with a script of its own. */
double workload_time(const struct workload *workload, const struct contender *contender);

/* The same for a malloc, preloaded into a process of its own. Skips the benchmark if it is not installed. */
double workload_time_malloc(const struct workload *workload, const char *name);

size_t random_size(uint64_t *seed, size_t smallest, size_t largest);

/* Starts a daemon whose memory does not expire during a benchmark. */
struct daemon *patient_daemon(int device);

/* Connects; gpupool_disconnect() ends it. */
struct contender contender_gpupool(int device, gpupool_stream stream);

/* These make the device current. The second raises its pool's release threshold, so that it stays warm. */
struct contender contender_cuda_malloc(int device);
struct contender contender_cuda_malloc_async(int device, gpupool_stream stream);

/* A driver call, by its versioned name and with its parameter types; it fails the benchmark on an error. */
#define DRIVER(name, types, ...)                                                                                       \
    do {                                                                                                               \
        static __typeof__(int types) *call;                                                                            \
        if (!call)                                                                                                     \
            call = (__typeof__(call))device_driver_symbol(#name);                                                      \
        int result = call(__VA_ARGS__);                                                                                \
        if (result != 0)                                                                                               \
            bench_fail("%s gave error %d", #name, result);                                                             \
    } while (0)
