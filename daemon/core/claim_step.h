/* The state of a claim, and the step that moves it on. Only the claim*.c files include this. */
#pragma once

#include "daemon/core/claim.h"
#include "daemon/core/growth.h"
#include "daemon/core/recall.h"
#include "daemon/core/refusal.h"

/* What a claim has already tried in order to make room. It is cleared at each retry of a waiting claim. */
struct efforts {
    bool recalled, spilled;
    unsigned driver_refusals;
    uint64_t busy_deadline; /* for its recalls; 0 before the first */
};

struct claim {
    struct claim_spec spec; /* with its sizes rounded to node sizes */
    struct refusal refusal;
    uint64_t asker;    /* the session's id, or 0 */
    uint64_t deadline; /* 0 if it does not wait */
    struct charge descriptor;
    struct list link; /* in device->claims, until the first pass that finds it ended */

    bool asked_gently, dropped_replaced; /* see avoid_growing(), which does each of these only once */
    uint64_t frees_awaited;              /* no node is made until device->frees_finished has reached this */
    struct efforts efforts;
    bool waiting;          /* it found no room, or stands behind a claim that found none, and its timeout runs */
    struct recall *recall; /* under way, or NULL */
    struct growth *growth; /* under way, or NULL */
    uint64_t growth_size;  /* of the node that `growth` is making */

    bool ended;
    struct node *node; /* if it ended with a grant */
    struct error err;  /* why the driver last refused; once the claim has ended without a node, why it failed */
};

/* What the claims that a pass has visited so far mean for those behind them. */
struct line {
    uint64_t now;
    uint64_t promised; /* bytes that earlier claims are making room for, which later ones must leave to them */
    bool blocked;      /* an earlier claim waits for the device's memory, so later ones with a timeout wait too */
};

/* Takes the claim as far as it can go without blocking. It may end the claim, but neither frees it nor calls done(). */
void claim_step(struct claim *claim, struct line *line);
