/*
 * An arena is a heap of leases that belongs to one stream. What that stream frees goes straight back into the heap, and
 * only that stream carves from it, so its own order keeps reuse safe. Others may use the arena's room once it has
 * *settled*: the stream has finished the work that came before its frees. The default stream, and so the host, has
 * several arenas if threads contend. An arena lives as long as its context.
 */
#pragma once

#include "client/lib/pool/lease.h"
#include "client/lib/pool/order.h"
#include "client/lib/pool/spin.h"

enum {
    CACHE_LINE_PAIR = 128 /* processors fetch lines in pairs */
};

struct arena {
    _Alignas(CACHE_LINE_PAIR) struct spin lock; /* never held across a driver call or a wait */
    unsigned last_thread;                       /* the slot of the last thread to allocate */
    _Atomic uint64_t stream;                    /* an order's id; changes under both locks */
    uint64_t freed_in;                          /* the epoch of the last free */
    struct shelf *shelf;
    struct heap heap;
    struct list leases;
    uint64_t leased_bytes;
    atomic_uint loans; /* allocations that its users have made in other arenas since it last grew */
    struct arena *next;

    pthread_mutex_t fence_lock; /* taken before `lock` */
    struct gpu_event fence;
    uint64_t fenced_epoch;          /* on the default stream: the frees that `fence` comes after */
    _Atomic uint64_t settled_epoch; /* the work before the frees of this epoch, and of earlier ones, has finished */
};

/* A taken range, with its lease. */
struct place {
    struct arena *arena;
    struct lease *lease;
    struct range range;
};

/* Adds an arena to the shelf. NULL if malloc fails. */
struct arena *arena_new(struct shelf *shelf, uint64_t stream);
void arena_free(struct arena *arena); /* it has no leases */

/* With the lock held. heap_reserve() comes before arena_add(). */
void arena_add(struct arena *arena, struct lease *lease);
void arena_remove(struct arena *arena, struct lease *lease);

/* With the lock held: the smallest empty lease of at least `size` that was emptied in or before the epoch. */
struct lease *arena_find_empty(struct arena *arena, uint64_t size, uint64_t epoch);

/* Advances settled_epoch as far as the GPU has come, and says whether that covers every free so far. Never waits. */
bool arena_settle(struct arena *arena);

/* Gives a settled arena to another stream. Fails if it is not settled any more. */
bool arena_rebind(struct arena *arena, uint64_t stream);

/* Finds the taken range that holds the address, and locks its arena. */
bool place_lock(struct directory *directory, uint64_t address, struct place *out);

/* The same, for the start of a range in this state. */
bool place_lock_start(struct directory *directory, uint64_t address, enum range_state state, struct place *out);

static inline void place_unlock(struct place *place)
{
    spin_unlock(&place->arena->lock);
}

/* Frees the range and unlocks. Any work that may still use the range is on the arena's own stream. */
void place_free(struct place *place);
