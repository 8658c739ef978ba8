/*
 * An arena is a heap of leases that one stream carves from. What that stream frees goes straight back into the heap,
 * since its own later work comes after the free anyway. A lease is *settled* once the GPU has passed every free in it.
 * It can then move to another stream's arena, with whatever is live in it, or go back to the daemon if it is empty.
 *
 * The default stream, and so the host, has several arenas if threads contend. An arena lives as long as its context,
 * but passes to a new stream once it is settled as a whole.
 */
#pragma once

#include "client/lib/fence/timeline.h"
#include "client/lib/pool/lease.h"
#include "client/lib/pool/spin.h"

struct arena {
    _Alignas(2 * CACHE_LINE) struct spin lock; /* never held across a driver call or a wait */
    unsigned last_thread;                      /* the slot of the last thread to allocate */
    _Atomic uint64_t order;                    /* the id of its stream's order; changes only under the lock */
    uint64_t n_frees;                          /* that the stream has to pass; this numbers them for the timeline */
    bool on_host;
    struct heap heap;

    struct list leases;
    struct list maybe_empty; /* every empty lease, and some that have been used again since */
    uint64_t leased_bytes;
    atomic_bool has_yielded; /* some lease may have; read without the lock */
    unsigned n_moves;        /* under the refill lock: leases that it has taken from other arenas since it last grew */

    struct timeline timeline;
    _Atomic uint64_t unrecorded; /* the last free whose fence could not be recorded, as during a capture */
    struct allocator *allocator;
    struct arena *next;
};

/* NULL if malloc fails. */
struct arena *arena_new(struct allocator *allocator, uint64_t order, bool on_host);
void arena_free(struct arena *arena); /* it has no leases */

/* Gives the arena to another stream, if it is settled. Never waits. */
bool arena_reassign(struct arena *arena, uint64_t order);

/* The number of the last free in its empty leases; 0 if there is none. */
uint64_t arena_last_free_of_empties(struct arena *arena);

static inline bool arena_lacks_fence(const struct arena *arena)
{
    return arena->unrecorded > arena->timeline.covered;
}

/* ---- With the lock held ---- */

void arena_add(struct arena *arena, struct lease *lease);
void arena_remove(struct arena *arena, struct lease *lease);

/* With both locks held. The lease is settled, or else both arenas are the default stream's. */
void arena_move(struct arena *from, struct arena *to, struct lease *lease);

static inline bool lease_is_settled(const struct arena *arena, const struct lease *lease)
{
    return lease->last_free <= arena->timeline.passed;
}

/* Closes an empty lease, unless its time for that has passed. */
void arena_yield(struct arena *arena, struct lease *lease);
void arena_take_back_yielded(struct arena *arena); /* opens them again */

/* After a range has gone back to the heap. Says whether the lease has just joined those that a sweep looks at. */
static inline bool arena_note_empty(struct arena *arena, struct lease *lease)
{
    /* One branch for both, as neither can be predicted alone. */
    if (__builtin_expect((lease->span.taken_bytes | lease->listed) != 0, true))
        return false;
    lease->listed = true;
    lease->passed_over = 0;
    if (lease->yields_until != 0)
        arena_yield(arena, lease);
    list_append(&arena->maybe_empty, &lease->empty_link);
    return true;
}

/* Leaves only the empty leases in `maybe_empty`. */
void arena_prune(struct arena *arena);

/* ---- From an address to its range ---- */

/* A taken range, whose arena is locked. */
struct locked_range {
    struct arena *arena;
    struct lease *lease;
    struct range range;
};

/* Finds the lease that has the address, in a range or in a gap. Leaves out->range zero. */
bool lease_lock(struct directory *directory, uint64_t address, struct locked_range *out);

/* Finds the range that holds the address. */
bool range_lock(struct directory *directory, uint64_t address, struct locked_range *out);

/* The same, for the start of a range in this state. */
bool range_lock_start(struct directory *directory, uint64_t address, enum range_state state, struct locked_range *out);

static inline void range_unlock(struct locked_range *locked)
{
    spin_unlock(&locked->arena->lock);
}
