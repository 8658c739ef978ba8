/*
 * The allocator is a context's `pool` part: a shelf for each device in use, and the tickets.
 *
 *   memory.c   the calls, and their fast paths       share.c    tickets that this context gave
 *   refill.c   what to do when an arena has no room  open.c     tickets that it opened
 *   free.c     frees that are not plain              part.c     the keeper's work: sweeps, recalls, lost daemons
 */
#pragma once

#include "client/lib/keeper.h"
#include "client/lib/pool/open.h"
#include "client/lib/pool/share.h"
#include "client/lib/pool/shelf.h"

enum {
    MAX_SHELVES = 256
};

struct allocator {
    gpupool *pool;
    unsigned cores;
    _Atomic uint64_t lost_run; /* the last connection that is known to have ended */

    /* Whether the keeper has these on its timers. Whoever sets one wakes it. */
    atomic_bool sweeping; /* for idle leases and attachments */
    atomic_bool polling;  /* for the fences of parked references */
    atomic_uint ticks;    /* the keeper's rounds */

    _Atomic(struct shelf *) shelves[MAX_SHELVES]; /* by device, the host first */
    struct directory directory;
    struct shares shares;
    struct opens opens;
    pthread_mutex_t reset_lock;

    uint64_t sweep_at, poll_at, poll_interval; /* the keeper's */
};

static inline struct allocator *allocator_of(const gpupool *pool)
{
    return pool->parts[PART_POOL];
}

/* Finds or makes the shelf. */
int allocator_shelf(struct allocator *allocator, int device, struct shelf **out, struct error *err);

/* Lets the keeper handle the events that have arrived. Gives up on one that is held up, by the GPU or a callback. */
void allocator_await_keeper(struct allocator *allocator);

/* Makes a system call only if the keeper had nothing to wait for. */
static inline void allocator_remind(struct allocator *allocator, atomic_bool *duty)
{
    if (!atomic_load(duty) && !atomic_exchange(duty, true))
        keeper_wake(allocator->pool);
}

static inline void arena_unlock_after_free(struct arena *arena, struct lease *lease)
{
    struct shelf *shelf = arena->shelf;
    bool emptied = lease_is_empty(lease);

    arena->freed_in = lease->emptied_in = shelf->epoch;
    spin_unlock(&arena->lock);
    /* The flag comes first, as it is the easier of the two to predict. */
    if (!atomic_load(&shelf->allocator->sweeping) && emptied)
        allocator_remind(shelf->allocator, &shelf->allocator->sweeping);
}

/* Allocates when the quick look in this thread's arena has found no room. */
int refill(struct shelf *shelf, uint64_t stream, uint64_t size, uint64_t *out, struct error *err);

/* Any free. With `every_stream` it comes after the work of all streams, and `stream` is NULL. */
int allocator_free(struct allocator *allocator, uint64_t address, gpupool_stream stream, bool every_stream,
                   struct error *err);

/* Says what is wrong with a pointer that is not the start of anything held, and returns GPUPOOL_E_INVALID. */
int allocator_refuse_pointer(struct allocator *allocator, uint64_t address, struct error *err);

static inline void *pointer_to(uint64_t address)
{
    return (void *)(uintptr_t)address;
}
