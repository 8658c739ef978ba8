/*
 * A move copies a bundle from its GPU to the host (a spill) or back (a load): it claims a node at the owner's expense,
 * copies in the driver process, and only then gives the bundle the node. Until then the bundle is whole where it was,
 * so a move can fail, be cancelled or die with the daemon at any point. A spill only makes the host copy, and leaves
 * the rest to an eviction.
 */
#pragma once

#include "daemon/bundle/bundle.h"

/* Somebody's need of a load. */
struct load {
    const struct session *asker;
    uint64_t arrived;
    uint64_t deadline;                /* for room; 0 if it does not wait */
    bool is_wake, is_nested, is_part; /* these and the rest as in struct claim_spec */
    uint64_t following, following_of_tenant;
};

/* For a LOADED bundle with neither a move nor a host copy. */
int move_spill(struct bundle *bundle, struct error *err);

/*
 * Begins the load of a READY bundle, or joins it. The load waits for room as long as the most patient of its askers.
 * Its title and its wakes advance when it gets its node, and when it ends.
 */
int move_load(struct bundle *bundle, const struct load *load, struct error *err);

/*
 * For an asker whose deadline has passed: if the load has to wait for room, sets the refusal. If it is still making
 * room, the asker looks again after this time.
 */
#define LATE_LOOK_NS (5 * NS_PER_MS)
bool move_refuse_to_wait(const struct bundle *bundle, const struct peer *asker, struct error *err);

/* See claim_is_stalled(). */
bool move_is_stalled(const struct bundle *bundle, uint64_t now);

/* The node that its load is filling, or NULL. */
struct node *move_target(const struct bundle *bundle);

/* Does nothing if it has none. */
void move_cancel(struct bundle *bundle);

static inline bool is_lack_of_room(const struct error *err)
{
    return err->status == GPUPOOL_E_NO_MEMORY || err->status == GPUPOOL_E_QUOTA;
}
