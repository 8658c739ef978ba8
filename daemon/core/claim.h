/*
 * A claim is a request for a node. It takes an idle node if one fits, and else has the worker make one. Before it is
 * refused, idle nodes are released, empty leases recalled, bundles spilled, and the exact size tried.
 */
#pragma once

#include "daemon/core/node.h"

struct claim_spec {
    struct device *device;
    struct tenant *tenant;       /* who pays */
    const struct session *asker; /* decides whom a refusal may name; read only during claim_start(); may be NULL */
    enum node_kind kind;
    enum node_use use; /* only NODE_LEASED takes idle nodes; any other gets a fresh one, which is never recycled */
    uint64_t min_size; /* rounded up to the device's granularity */
    uint64_t size;     /* preferred; 0 for min_size */
    uint64_t max_size; /* of an idle node; 0 for twice the preferred size */
    int64_t timeout_ms;
    bool sealable;    /* see struct backing */
    bool after_frees; /* replaced nodes and the frees under way go first, so that the pool's peak stays low */

    /*
     * Called once, from the event loop and never from within claim_start(), unless the claim is cancelled first. It
     * gets a reference to a node, all zero if fresh; or NULL and the reason. The claim no longer exists by then.
     */
    void (*done)(void *arg, struct node *node, const struct error *err);
    void *arg;
};

struct claim;

/* Refuses at once what could never fit. */
int claim_start(const struct claim_spec *spec, struct claim **out, struct error *err);
void claim_cancel(struct claim *claim); /* accepts NULL */

/* Has the device's claims looked at again soon, as something they wait for may have changed. */
void claims_advance(struct device *device);

/* How many have tried everything, and wait for their turn. */
size_t claims_waiting(const struct device *device);

/* For device.c. */
int claims_init(struct device *device, struct error *err);
