/*
 * A context is one session with the daemon, and the parts that use it: the pool, bundles and channels. The context owns
 * the connection and the keeper, its one thread; each part owns its own state and locks.
 */
#pragma once

#include <gpupool/gpupool.h>
#include <pthread.h>
#include <stdatomic.h>

#include "common/backend/gpu.h"
#include "common/list.h"
#include "proto/protocol.h"

enum part_index {
    PART_POOL,
    PART_BUNDLES,
    PART_CHANNELS,
    PART_COUNT
};

/* Any hook but start and stop may be NULL. None is called in a forked child, where the state is simply abandoned. */
struct part {
    /* The connection is up, and the keeper has not started. Makes no driver call. */
    int (*start)(gpupool *pool, void **state, struct error *err);
    /* The keeper has stopped, and the connection is still up. Waits for GPU work, unmaps and releases everything. */
    void (*stop)(void *state);
    /* For gpupool_find(), on any thread. */
    bool (*find)(void *state, const void *inside, gpupool_range *out);

    /* The rest run on the keeper, with no lock held. Every part sees every event. */
    void (*event)(void *state, const Wire__Event *event);
    /* Called after each wake-up. Returns when it next wants to be called, or NEVER. See keeper_wake(). */
    uint64_t (*tick)(void *state, uint64_t now);
    /* Connections up to and including `run` have ended. Other threads may already be using a later one. */
    void (*lost)(void *state, uint64_t run);
    /* `resumed`: the daemon still knows the lasting holds of this context. Events may have been missed. */
    void (*reconnected)(void *state, bool resumed);
};

extern const struct part pool_part;
extern const struct part bundle_part;
extern const struct part channel_part;

extern const struct part *const parts[PART_COUNT];

struct gpupool {
    void *parts[PART_COUNT];
    bool forked;             /* set in the child, which has one thread at that moment */
    gpupool_options options; /* with the defaults filled in; owns its strings and its array */

    struct connection *connection;
    struct keeper *keeper;
    _Atomic uint64_t idle_timeout_ns; /* the daemon's */

    atomic_uint interrupts;          /* calls of gpupool_interrupt() */
    atomic_uint interrupts_reported; /* how many of them have ended a wait */

    pthread_mutex_t lock; /* for the lists below; never held across a call */
    struct list devices;
    struct list destroy_callbacks;
    struct list process_link; /* fork.c's list of contexts */
};

/*
 * The two halves of gpupool_connect(), for a caller that must be able to interrupt it. The first gives NULL without
 * heap. Whether or not the second succeeds, gpupool_disconnect() frees the context.
 */
gpupool *context_new(void);
int context_start(gpupool *pool, const gpupool_options *options, struct error *err);

/* Where this thread's gpupool_last_error() lives. Public calls pass it down as `err`. */
struct error *thread_error(void);

/* What every public call checks first: the context is not NULL, and is not the parent's. */
int context_check(const gpupool *pool, struct error *err);

/* Copies a caller's options struct, of whatever release, into ours; what it lacks is zero. `given` may be NULL. */
int options_read(void *out, size_t size, const void *given, struct error *err);

/* Calls the notify callback. Only on the keeper. Fills in struct_size. */
void context_notify(gpupool *pool, gpupool_event event);

/*
 * A wait that gpupool_interrupt() can end. A signal handler can wake nobody safely, so whoever waits sleeps for at most
 * WAIT_SLICE_NS at a time, and calls wait_is_interrupted() before each sleep.
 */
#define WAIT_SLICE_NS (50 * NS_PER_MS)

struct wait {
    gpupool *pool;
    unsigned reported;
};

static inline struct wait wait_begin(gpupool *pool)
{
    return (struct wait){.pool = pool, .reported = atomic_load(&pool->interrupts_reported)};
}

/* If so, it sets *err to GPUPOOL_E_INTERRUPTED, and the caller must end its wait with that. */
bool wait_is_interrupted(struct wait *wait, struct error *err);
