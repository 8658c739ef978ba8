/* The sentences with which memory is refused: what was asked, which limit it met, and who holds the most. */
#pragma once

#include "daemon/core/session.h"

struct refusal {
    const struct device *device;
    const struct tenant *tenant;
    const struct budget *budget; /* of the job that asks, or NULL */
    tenant_id viewer;            /* who will read it: the tenant, or somebody who loads the tenant's bundle */
    bool admin;                  /* other users' processes may be named */
    bool is_wake;
    uint64_t size;
};

static inline bool refusal_may_name(const struct refusal *refusal, tenant_id owner)
{
    return refusal->admin || refusal->viewer == owner;
}

static inline struct text refusal_tenant(const struct refusal *refusal, tenant_id id)
{
    return tenant_text_if(refusal->tenant->core, id, refusal_may_name(refusal, id));
}

/* It would not fit with the device to itself: under its job's limit, the cap or the quota. */
int refuse_for_ceiling(const struct refusal *refusal, struct error *err);

int refuse_for_quota(const struct refusal *refusal, struct error *err);
int refuse_for_cap(const struct refusal *refusal, struct error *err);

/* There is room, but it is kept for the waiter, whose session has the id `asker`. */
int refuse_for_turn(const struct refusal *refusal, const struct refusal *waiter, uint64_t asker, struct error *err);

/* `cause` is what the driver or the kernel said. */
int refuse_for_driver(const struct refusal *refusal, const struct error *cause, struct error *err);

enum obstacle {
    OBSTACLE_QUOTA,
    OBSTACLE_CAP,
    OBSTACLE_DRIVER,
    OBSTACLE_TURN
};

/* The same facts, for a request that waits instead. Sets only the text. */
void explain_wait(const struct refusal *refusal, enum obstacle obstacle, size_t n_ahead, struct error *out);
