/*
 * A share is a range of a lease that its ticket opens. Its references are its owner's, one for each open, and one for
 * each stay. When the last has gone the owner is told, and only then reuses the range.
 */
#pragma once

#include "daemon/core/hold.h"
#include "daemon/core/stay.h"

struct share {
    struct map_link link; /* in core->shares; its key is the id */
    struct node *node;    /* NULL once it has ended */
    uint64_t offset, size;
    uint64_t owner_id;
    struct session *owner;    /* NULL once that has gone */
    struct list session_link; /* in owner->shares, then in owner->unshared */
    struct charge charge;
    struct list references; /* that keep the ticket working */
    struct stay_target held;
    size_t n_draining; /* references that only keep the range from being reused */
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

/* Also ends the oldest stay without a name. */
void share_open(struct share_reference *reference, struct share *share, struct session *session);
void share_drain(struct share_reference *reference);
void share_close(struct share_reference *reference);

/*
 * A share of an earlier run, which has no owner. Takes the reference to the node, also on failure. Give it a stay, and
 * then call share_end_if_unused().
 */
struct share *share_restore(uint64_t owner_id, const struct share_spec *spec);
void share_end_if_unused(struct share *share);

/* Takes the ids of up to `capacity` shares that have ended, and returns how many. */
size_t shares_collect(struct session *owner, uint64_t *ids, size_t capacity);

/* For session.c. */
void shares_disown(struct session *owner);
