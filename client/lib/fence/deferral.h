/*
 * Some memory is safe to reuse or unmap only after a barrier: what was freed with no word of its streams, and an IPC
 * mapping, whose closing is itself a wait for the whole context. It is *deferred* until a call of the program's makes
 * one. An ordinary call does so only once that is *due*: enough is deferred, or somebody needs the memory.
 */
#pragma once

#include "client/lib/fence/waiter.h"
#include "client/lib/session/session.h"

struct deferrals {
    atomic_bool due;
    _Atomic size_t count; /* each waiter counts until it has run */
    _Atomic size_t n_in_created_contexts;

    pthread_mutex_t running; /* held while waiters run */
    pthread_mutex_t lock;    /* for the rest */
    struct list waiters;
    uint64_t bytes;
};

int deferrals_new(gpupool *pool, struct error *err);
void deferrals_free(gpupool *pool); /* accepts a context without them; no waiter is left */

void deferrals_add(gpupool *pool, struct waiter *waiter);

/* Whether a barrier made by this thread would cover any of them. */
bool deferrals_can_run(gpupool *pool);

/* Makes a barrier, and then runs the waiters that came before it and that it covers. See barrier_await(). */
int deferrals_run(gpupool *pool, struct error *err);

/* The same, but the barrier need only cover what came before the call of the program's began. */
int deferrals_synchronize(gpupool *pool, struct error *err);

/* Runs them all with no barrier, for a context that is ending. */
void deferrals_flush(gpupool *pool);

static inline bool deferrals_are_due(const gpupool *pool)
{
    return atomic_load_explicit(&pool->deferrals->due, memory_order_relaxed);
}
