/* A worker is a CUDA program that does what the test tells it to, on its GPU 0. */
#pragma once

#include "tests/jobs/fixture.h"

/* A process of the job or, with NULL, a program that knows nothing of the pool. It has used no memory yet. */
struct child *worker_start(struct job *job);

enum worker_verb {
    WORKER_ALLOCATE, /* by cuMemAlloc */
    WORKER_FREE,     /* the latest allocation that it still has */
    WORKER_LEASE,    /* by gpupool_alloc() */
    WORKER_UNLEASE,  /* frees that, and keeps the empty lease */
    WORKER_TRIM,
    WORKER_EXEC,  /* and goes on as a new worker */
    WORKER_SIZES, /* see worker_sizes() */
};

/* Each order has an answer, which says whether it got the memory. Any other failure ends the worker. */
void worker_order(struct child *worker, enum worker_verb verb, uint64_t size);
bool worker_answer(struct child *worker);
bool worker_do(struct child *worker, enum worker_verb verb, uint64_t size);

#define assert_gets(worker, size) assert_true(worker_do(worker, WORKER_ALLOCATE, size))
#define assert_refused(worker, size) assert_false(worker_do(worker, WORKER_ALLOCATE, size))
#define worker_free(worker) assert_true(worker_do(worker, WORKER_FREE, 0))

/* It gets this much, and then not a byte more. */
#define assert_gets_exactly(worker, size)                                                                              \
    do {                                                                                                               \
        struct child *asker = (worker);                                                                                \
        assert_gets(asker, size);                                                                                      \
        assert_refused(asker, 1);                                                                                      \
    } while (0)

/* A new worker that has allocated this much. */
struct child *worker_holding(struct job *job, uint64_t size);

/* Orders an allocation, and returns once that is in line. */
void worker_wait_for(struct child *worker, const struct job *job, uint64_t size);

struct sizes {
    uint64_t total, free;
};

/* Fails unless cuMemGetInfo, cuDeviceTotalMem and both of NVML's calls agree. */
struct sizes worker_sizes(struct child *worker);
#define assert_sees(worker, expected_total, expected_free)                                                             \
    do {                                                                                                               \
        struct sizes seen = worker_sizes(worker);                                                                      \
        assert_int_equal(seen.total, expected_total);                                                                  \
        assert_int_equal(seen.free, expected_free);                                                                    \
    } while (0)

/* As NVML alone gives them, to this process. */
struct sizes nvml_sizes(unsigned gpu);

/* By one call, for a figure that may be changing: two calls could then disagree. */
uint64_t nvml_free(unsigned gpu);
