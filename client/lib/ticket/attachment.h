/*
 * An attachment is the mapping of a node whose tickets this context has opened. It stays until it has been idle, so
 * that the next ticket of that node costs no driver call.
 */
#pragma once

#include "client/lib/pool/allocator.h"

struct attachment {
    /* Constant while it has a user. */
    struct grant grant;
    struct allocator *allocator;
    atomic_bool tainted; /* a raw handle was given out */

    struct map_link by_node; /* the rest is attachment.c's */
    struct list link;
    uint64_t n_users;
    bool used;     /* since the last sweep */
    bool orphaned; /* see attachments_orphan() */
    bool forgotten;
};

int attachments_new(gpupool *pool, struct error *err);
void attachments_free(gpupool *pool, unsigned flags); /* accepts a context without them; ends those that are left */

/* Counts a user of the node's attachment. If there is none, it asks for the node behind the open with this id. */
int attachment_get(struct allocator *allocator, uint64_t node, uint64_t open_id, struct attachment **out,
                   struct error *err);

/* No GPU work of this user's is left. */
void attachment_put(gpupool *pool, struct attachment *attachment);

/* Nobody leases the node any more, so its attachment is to end soon after its last user, and not wait to be idle. */
void attachments_orphan(gpupool *pool, uint64_t node);

/* Whether one has the address, in an opened range or not. It looks at them all. */
bool attachments_cover(gpupool *pool, uint64_t address);

/* Ends the allocator's attachments that have no user, as far as the RECLAIM_* flags allow. */
void attachments_hand_back(struct allocator *allocator, unsigned flags);
void attachments_end_orphans(struct allocator *allocator); /* only those, and as without any flag */

/* The size of those that would need RECLAIM_MAY_CLOSE. */
uint64_t attachments_deferred_bytes(struct allocator *allocator);

/* Starts a new period of idleness. Says whether any is unused, or has been used in the last one. */
bool attachments_start_period(struct allocator *allocator);

/* After a reset: they are not used again, and end with their last user. */
void attachments_forget(struct allocator *allocator);
