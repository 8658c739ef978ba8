/* Giving leases up: empty ones that are settled, and all of them after a reset of the GPU. */
#pragma once

#include "client/lib/pool/allocator.h"

struct allocator_usage {
    uint64_t leased_bytes;
    uint64_t empty_bytes;    /* of leases */
    uint64_t deferred_bytes; /* of those, what cannot go back before a call of the program's */
    bool awaits_gpu;         /* a fence holds up an empty lease or a waiter */
    bool awaits_children;
};

struct allocator_usage allocator_measure(struct allocator *allocator);

/* What could be carved once the frees so far are done. It looks at every lease. */
uint64_t allocator_free_bytes(struct allocator *allocator);

/* Whether some arena has a gap for this size, settled or not. */
bool allocator_has_room(struct allocator *allocator, uint64_t size);

enum {
    RECLAIM_IDLE_ONLY = 1 << 0, /* what has not been used since the last sweep */
    RECLAIM_MAY_CLOSE = 1 << 1, /* IPC mappings too; only a call of the program's may, as closing one is a barrier */
};

static inline bool reclaim_allows(unsigned flags, bool used, bool needs_closing)
{
    return !(used && (flags & RECLAIM_IDLE_ONLY)) && (!needs_closing || (flags & RECLAIM_MAY_CLOSE));
}

/*
 * Moves the empty, settled leases that the flags allow onto `out`. The caller counts each in n_handed_back once it has
 * given it up. `choose`, which may be NULL, runs under a spin lock.
 */
void allocator_detach(struct allocator *allocator, unsigned flags, bool (*choose)(struct lease *lease, void *arg),
                      void *arg, struct list *out);

/* Hands them back to the daemon. The second does both steps. */
void allocator_end_detached(struct allocator *allocator, struct list *leases);
void allocator_hand_back(struct allocator *allocator, unsigned flags);

/*
 * A program that frees and allocates in a loop would use its lease again before any recall found it empty, and so keep
 * it from a waiter for good. So for a short while after this call, each of its leases *yields* when it is empty: it is
 * closed, and goes back to the daemon with the next recall or request.
 */
void allocator_yield(struct allocator *allocator);
void allocator_take_back_yielded(struct allocator *allocator); /* for a call that cannot give them up */

/* So that the next lease to become empty is noted, even if it has been empty before. */
void allocator_prune(struct allocator *allocator);

/* Starts a new period of idleness. Says whether any lease has been empty in the last one. */
bool allocator_start_period(struct allocator *allocator);

/*
 * Waits for the fences that hold up waiters, empty leases or, unless `size` is 0, a gap of that size. Only in a call of
 * the program's.
 */
int allocator_await_frees(struct allocator *allocator, uint64_t size, bool may_make_barrier, struct error *err);

/* Nothing more is carved from the leases of this connection, or of an earlier one, or from the one with this hold. */
void allocator_close_leases(struct allocator *allocator, uint64_t generation, uint64_t hold);

/*
 * If the program has reset the GPU, forgets all that was there and says so. `order` may be NULL; if not, it may save
 * driver calls.
 */
bool allocator_notice_reset(struct allocator *allocator, const struct order *order);

/* After mapping a node, so that the next reset is noticed. */
void allocator_note_mapping(struct allocator *allocator, const struct mapping *mapping);
