/*
 * A holder is one session's hold on a title. It begins as a waiter, and becomes a reader or the author of a draft; an
 * author becomes a reader by committing. Its session owns it, so a client that dies lets go of everything.
 */
#pragma once

#include "daemon/bundle/bundle.h"
#include "daemon/core/hold.h"
#include "proto/residence.h"

enum intent_kind {
    INTENT_OPEN,
    INTENT_OPEN_OR_CREATE,
    INTENT_CREATE,
    INTENT_SPILL,
};

/* What a waiter waits for. */
struct intent {
    enum intent_kind kind;
    char source_key[GPUPOOL_MAX_NAME + 1]; /* if not empty, a bundle with another counts as missing */
    uint64_t other_than;                   /* so does the bundle with this id */
    uint64_t id;                           /* if not 0, only the version with this id will do */
    struct device *device;                 /* where the bundle must belong, or NULL */
    bool no_load, catalog_only, may_sleep;
    int64_t timeout_ms, alloc_timeout_ms;
    struct bundle_settings settings; /* of the draft; its kind is chosen as it begins */
    gpupool_sharing sharing;
    struct {
        bool group, mode, spillable, ttl;
    } given; /* the settings that are not are taken from the bundle that has the name */
};

struct holder {
    struct hold hold; /* hold.node is a reference of its own; a reader has none after unmapping in its sleep */
    struct title *title;
    struct bundle *bundle; /* NULL while it waits */
    struct list link;      /* in title->waiters or bundle->holders */
    struct charge charge;
    struct waiting *waiting;

    /* Of a reader that has slept. See residence.h. */
    struct residence_page *page;
    struct charge page_charge;
    enum residence_ask ask; /* these two as last written there */
    uint32_t ask_number;
    uint64_t unheard_since, logged_silence;
    unsigned n_granted;  /* of its wakes */
    bool has_stray_node; /* it has a node mapped that is not the bundle's */
};

extern const struct hold_type holder_type;

/* On success the request has been answered, or will be. */
int waiter_start(struct title *title, struct session *session, uint64_t id, const struct intent *intent,
                 struct error *err);

/* Answers it if it can. May free it, but no other holder. */
void waiter_advance(struct holder *waiter);

/*
 * The bundle could not be moved: those who waited for that fail with the reason. Whoever would wait for room beyond
 * `room_deadline` tries again instead.
 */
void waiters_fail_move(struct bundle *bundle, uint64_t room_deadline, const struct error *err);

/* Whether any of them waits for the bundle to be moved. */
bool waiters_want(const struct bundle *bundle);

/* A reader or an author of an earlier run. Takes the reference to the node, also on failure. */
bool reader_restore(struct bundle *bundle, struct node *node, struct session *session, uint64_t id, ledger_slot slot);

static inline struct holder *draft_author(const struct bundle *draft)
{
    return list_first(&draft->holders, struct holder, link);
}
