/*
 * A claim is a request for a node. Each device keeps its claims in a line, in order of arrival. A claim takes an idle
 * node if one fits, and otherwise has the device's worker make one. If there is no room, the daemon frees idle nodes,
 * recalls empty leases, evicts bundles and tries the least size that the claim accepts. Only then does the claim wait,
 * if it has a timeout, or get refused. turn.h says which claims may go ahead of one that waits.
 *
 * A claim with a pledge asks for room alone, which a job then fills from the driver itself. It is served in the same
 * way.
 */
#pragma once

#include "daemon/core/node.h"

struct budget;
struct peer;
struct pledge;

struct claim_spec {
    struct device *device;
    struct tenant *tenant;       /* who pays */
    const struct session *asker; /* read only during claim_start(); may be NULL */
    struct budget *budget;       /* of the job whose limit and reservation apply; may be NULL */
    struct pledge *pledge;       /* if and only if the use is NODE_JOB */
    enum node_kind kind;
    enum node_use use; /* only NODE_LEASED takes idle nodes; any other gets a fresh one, which is never recycled */
    uint64_t min_size; /* of a node: rounded up to the device's granularity */
    uint64_t size;     /* preferred; 0 for min_size */
    uint64_t max_size; /* no larger idle node is lent; raised to the rounded min_size; 0 for twice `size` */
    int64_t timeout_ms;
    uint64_t waited_ms;  /* how long the asker was in line before it left for a moment */
    uint64_t arrived;    /* its place in line, if the daemon has timed the request itself; else 0 */
    uint32_t thread;     /* of the asker, or 0 */
    bool will_wait;      /* if this is refused, the asker comes back with a timeout */
    bool sealable;       /* see struct backing */
    bool after_frees;    /* replaced nodes and the frees under way go first, so that the pool's peak stays low */
    bool driver_refused; /* the driver has just refused the job this much */

    /* For the load of a bundle. */
    bool is_wake;                 /* of a spillable one, whose room can be taken back; see may_pass() in turn.c */
    bool is_nested;               /* its asker keeps another bundle awake meanwhile */
    bool is_part;                 /* of a wake of several bundles, which it will not evict */
    uint64_t following;           /* bytes that the same wake will claim next, for which it makes room too */
    uint64_t following_of_tenant; /* those that this tenant pays for */

    /*
     * Called once, from the event loop and never from within claim_start(), unless the claim is cancelled first. It
     * gets a reference to a node, all zero if fresh; or NULL and the reason. A granted pledge gets neither.
     * The claim no longer exists by then.
     */
    void (*done)(void *arg, struct node *node, const struct error *err);
    /* Called when it begins to wait; may be NULL. It must not start or cancel a claim. */
    void (*waits)(void *arg, const char *why);
    void *arg;
};

struct claim;

/* Refuses at once what could never fit. */
int claim_start(const struct claim_spec *spec, struct claim **out, struct error *err);
void claim_cancel(struct claim *claim); /* accepts NULL */

/* Another asker wants the same node. The claim takes the earlier place, the later deadline, and the rights of both. */
void claim_join(struct claim *claim, const struct claim_spec *other);

/* If it would be refused now but for its timeout, sets that refusal, as `viewer` may see it. */
bool claim_explain_wait(const struct claim *claim, const struct peer *viewer, struct error *out);

/* Whether it waits, and nobody can tell that it will get its room. */
bool claim_is_stalled(const struct claim *claim, uint64_t now);

/* Schedules a pass over the device's line. Call it after any change that may let a claim go on. */
void claims_advance(struct device *device);

/* How many have found no room, or stand behind one that has found none. */
size_t claims_waiting(const struct device *device);

/* What those of one job ask for. */
uint64_t claims_waiting_bytes(const struct budget *budget);

/*
 * Checks the device's counters against its nodes, its users' charges and its line of claims, and says what is wrong if
 * it returns false. It is for tests: it visits every node, and must not be called from a claim's done().
 */
bool claims_are_valid(const struct device *device, struct error *why);

/* For device.c. */
int claims_init(struct device *device, struct error *err);
