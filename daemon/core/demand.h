/*
 * A demand is a need for room on a device, which a claim or keep_free has. The layer above meets it by evicting
 * bundles, its *victims*: see core_hooks.make_room. Its owner presses it for as long as the room is missing.
 */
#pragma once

#include "daemon/core/tenant.h"

struct demand {
    struct device *device;
    uint64_t arrived;     /* as a claim's */
    bool is_patient;      /* it will be pressed again if it gets nothing */
    bool can_wait;        /* for bundles that are in use */
    bool takes_less;      /* a part of the bytes is better than none */
    uint64_t tried_since; /* a bundle whose holders have kept it since then counts as in use */

    /* As of the last press. */
    const struct tenant *tenant; /* only this one's memory will do; NULL for anyone's */
    uint64_t bytes;
    uint64_t stuck_since; /* when it began to find too few bundles that it may have, sooner or later; else 0 */
    bool is_lingering;    /* it has passed over a sleeper that it would take if it could not wait */
    bool needs_stopped;   /* it would find enough, but for holders that have long been silent */

    /* The layer above keeps these. */
    size_t n_victims;
    uint64_t coming;     /* its part of device->spilling */
    uint64_t firm_ns;    /* how long it may hold up the wakes of a victim; 0 before it first does */
    uint64_t gave_up_at; /* when that time last ran out */
    uint64_t met_at;     /* when its victims were last let go; 0 if never */
    uint64_t most_held;  /* they have made enough room only while device_bytes_held() is no more than this */
};

/*
 * Says whether memory is about to come free, for this demand or another, in which case claims_advance() follows. One
 * demand is served at a time, since what is evicted for one may be enough for the next.
 */
bool demand_press(struct demand *demand, const struct tenant *tenant, uint64_t bytes);

/* Spares its victims. It may be pressed again. Accepts one that is all zero. */
void demand_withdraw(struct demand *demand);

/* For the layer above: this much will be free once a copy has ended, or holders that are asleep have unmapped it. */
void demand_expect(struct demand *demand, uint64_t bytes);
