/* The state of a claim, and the step that moves it on. Only claim*.c and turn.c include this. */
#pragma once

#include "daemon/core/account.h"
#include "daemon/core/claim.h"
#include "daemon/core/demand.h"
#include "daemon/core/growth.h"
#include "daemon/core/probe.h"
#include "daemon/core/recall.h"
#include "daemon/core/refusal.h"
#include "daemon/core/turn.h"

/* What a claim has already tried in order to make room. It is cleared at each retry of a waiting claim. */
struct efforts {
    bool asked_offers, recalled, recalled_job, probed;
    unsigned driver_refusals;
    uint64_t busy_deadline; /* for its recalls; 0 before the first */
};

struct claim {
    struct claim_spec spec; /* with its sizes rounded to node sizes */
    struct refusal refusal;
    uint64_t asker; /* the session's id, or 0 */
    uint64_t arrived;
    uint64_t deadline; /* 0 if it does not wait */
    bool is_patient;   /* it has a timeout, or its asker will come back with one */
    struct charge descriptor;
    struct list link; /* in device->claims, until the first pass that finds it ended */

    bool asked_gently, dropped_replaced; /* see avoid_growing(), which does each of these only once */
    uint64_t frees_awaited;              /* no node is made until device->frees_finished has reached this */
    struct efforts efforts;
    bool waiting;           /* it found no room, or stands behind a claim that found none, and its timeout runs */
    bool is_held_up;        /* in its latest step it found what would have refused it, had it no timeout */
    enum obstacle obstacle; /* that it last waited for */
    struct demand demand;
    uint64_t next_try;     /* see awaits_late_free() */
    struct recall *recall; /* under way, or NULL */
    struct growth *growth; /* under way, or NULL */
    uint64_t growth_size;  /* of the node that `growth` is making */

    uint64_t need; /* as of this pass: its least size, less what its job has reserved and not taken */
    struct standing standing;
    uint64_t allowance;    /* the most that those ahead let it take beyond its job's credit; 0 while it stays behind */
    bool takes_spare_room; /* see struct node */
    struct turn turn;
    uint64_t capacity;  /* bytes that the driver lets the pool have; UINT64_MAX until it has refused this claim */
    struct probe probe; /* measures that */
    enum {
        UNCHECKED,
        CHECKING,
        CHECKED
    } check;           /* see claim_driver.h */
    uint64_t measured; /* at that check: what the pool and its jobs had of the driver, and what was free */

    bool ended, granted;
    bool has_told_wait;
    struct node *node; /* if it was granted one */
    struct error err;  /* why the driver last refused; once the claim has ended without a grant, why it failed */
};

/* What the claims that a pass has visited so far mean for those behind them. */
struct line {
    uint64_t now;
    uint64_t promised;   /* bytes that earlier claims are making room for, which later ones must leave to them */
    struct list waiters; /* the earlier claims that have found no room, and wait */
    bool settled;        /* the jobs' unused charges have been taken back */
};

/* For a waiter: whether it stays behind another, or no eviction can give it its room for now. */
bool claim_lacks_prospect(const struct claim *claim, uint64_t now);

/* Counts it for the device and the job. */
void claim_count_refusal(const struct claim_spec *spec, const struct error *err);

/* Words the refusal for claim->obstacle. `waiter` is the claim that it stays behind, or NULL. */
void claim_describe_refusal(const struct claim *claim, const struct refusal *refusal, const struct claim *waiter,
                            struct error *out);

/* Takes the claim as far as it can go without blocking. It may end the claim, but neither frees it nor calls done(). */
void claim_step(struct claim *claim, struct line *line);
