/*
 * A timeline is a queue of *fences*: points in one stream's work, which the GPU passes in order. Only a call of the
 * program's records one. Any thread may ask how far the GPU has come, which neither waits nor spoils a capture.
 *
 * Its owner numbers its frees. A fence *covers* those up to some number, and may also have a waiter.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "client/lib/fence/order.h"
#include "client/lib/fence/waiter.h"
#include "client/lib/session/session.h"

struct timeline {
    _Atomic uint64_t passed;  /* the GPU has finished the work before the frees up to this one */
    _Atomic uint64_t covered; /* and those up to this one have a fence */
    _Atomic size_t n_fences;
    _Atomic uint64_t n_waiters_added, n_waiters_run;

    pthread_mutex_t lock; /* for the rest; held across queries of the driver, but not across recording */
    struct list fences;   /* the oldest first */
    struct list spares;   /* they keep their events */
    size_t n_spares, n_without_waiter;
};

void timeline_init(struct timeline *timeline);
void timeline_deinit(struct timeline *timeline); /* runs the waiters that are left, passed or not */

/* `waiter` may be NULL. Fails if the driver does, or if recording would spoil a capture. */
int timeline_record(struct timeline *timeline, const struct order *order, uint64_t covers, struct waiter *waiter,
                    struct error *err);

/* Advances `passed`, and runs the waiters of the fences that have been passed. */
int timeline_poll(struct timeline *timeline, struct error *err);

/*
 * Polls until the frees up to number `covers` have been passed, as far as they have a fence, and the waiters so far
 * have run. An interrupt of `pool` ends the wait, unless that is NULL.
 */
int timeline_wait(struct timeline *timeline, uint64_t covers, uint64_t deadline, gpupool *pool, struct error *err);

static inline bool timeline_has_waiters(const struct timeline *timeline)
{
    return timeline->n_waiters_run != timeline->n_waiters_added;
}

/* For a caller that knows by other means that the work before these frees has finished. */
void timeline_pass(struct timeline *timeline, uint64_t covers);
