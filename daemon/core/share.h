/*
 * A share is a range of a lease that its ticket opens. Its references are its owner's, one for each open, and one for
 * each stay (hold_ms). When the last has gone the owner is told, and only then reuses the range.
 */
#pragma once

#include "daemon/core/hold.h"

struct share {
    struct map_link link; /* in core->shares; its key is the id */
    struct node *node;    /* NULL once it has ended */
    uint64_t offset, size;
    uint64_t owner_id;
    struct session *owner;    /* NULL once that has gone */
    struct list session_link; /* in owner->shares, then in owner->unshared */
    struct charge charge;
    struct list references; /* that keep the ticket working */
    struct list stays;      /* the oldest first */
    size_t n_draining;      /* references that only keep the range from being reused */
};

struct share_reference {
    struct share *share;
    struct session *session;
    struct list link;
    bool draining;
};

struct share_spec {
    uint64_t id;
    struct node *node;
    uint64_t offset, size;
    bool charged; /* against the quota of objects */
};

/* The owner's reference is a hold with the share's id. */
int share_new(struct session *owner, const struct share_spec *spec, struct error *err);

/* NULL unless its ticket works. */
struct share *share_find(struct core *core, uint64_t owner_id, uint64_t id);

/* One session whose reference keeps the ticket working; NULL if a stay does. */
struct session *share_witness(const struct share *share);

/* Also ends the oldest stay. */
void share_open(struct share_reference *reference, struct share *share, struct session *session);
void share_drain(struct share_reference *reference);
void share_close(struct share_reference *reference);

/* The daemon holds the range for one more open, or for this long. */
int share_prolong(struct share *share, int64_t hold_ms, struct error *err);

/* Takes the ids of up to `capacity` shares that have ended, and returns how many. */
size_t shares_collect(struct session *owner, uint64_t *ids, size_t capacity);

/* For session.c and core.c. */
void shares_disown(struct session *owner);
void shares_stop(struct core *core);
