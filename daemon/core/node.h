/*
 * A node is one driver allocation. It serves one tenant for life, whose quota pays for it and for its descriptor while
 * it is in use. When its last reference goes, a clean lease joins the free list; any other goes back to the driver.
 */
#pragma once

#include "daemon/core/device.h"
#include "daemon/core/tenant.h"

struct node {
    struct map_link link; /* in core->nodes; its key is the id */
    struct device *device;
    struct tenant *tenant;
    enum node_kind kind;
    enum node_use use;
    uint64_t size;
    struct backing backing;         /* constant while referenced, so a task may read it */
    struct driver_object in_driver; /* of NODE_IPC; likewise */
    unsigned references;

    bool tainted;  /* it is never lent again, as when someone may have it mapped without a reference */
    bool replaced; /* idle, and to go back to the driver before its client makes the pool grow */
    bool recycled; /* it has been on the free list */
    bool absent;   /* of an earlier run or a lost driver process: counted, but this daemon does not have its memory */
    bool stored;   /* its descriptor is in the ledger */

    uint64_t lent_at;     /* when a claim last got it; 0 if that was in an earlier run */
    uint32_t lent_to;     /* that claim's thread, or 0 */
    bool took_spare_room; /* it was lent during a waiter's turn, from room that the waiter did not need */

    struct budget *budget;   /* of the job that it counts for, or NULL */
    bool is_leased;          /* some session has it as a lease */
    struct list attachments; /* of those who have opened its tickets */

    struct charge descriptor;
    uint64_t visit; /* marks it as counted, while a session's nodes are summed */
    uint64_t idle_since;
    struct list idle_link;
    struct task task;
};

static inline uint64_t node_id(const struct node *node)
{
    return node->link.key;
}

struct node *node_ref(struct node *node);
void node_unref(struct node *node); /* accepts NULL */

/* Puts the node's descriptor in the ledger, until its last reference goes. Does nothing for NODE_IPC. */
int node_store(struct node *node, struct error *err);

/* ---- For the rest of the core, and for restoring. ---- */

struct node_spec {
    uint64_t id;
    struct device *device;
    struct tenant *tenant;
    enum node_kind kind;
    enum node_use use;
    uint64_t size;
};

/* A node with one reference and no memory yet, which is counted nowhere. NULL if out of heap. */
struct node *node_new(const struct node_spec *spec);

/* Counts a node whose memory now exists. */
void node_publish(struct node *node);

/* A reference to a node of an earlier run: with its descriptor if the ledger has it, else an absent one. Or NULL. */
struct node *node_adopt(const struct node_spec *spec);

/* These two take a node off the free list: to lend it, with one reference, or to send it back to the driver. */
void node_revive(struct node *node);
void node_retire(struct node *node);

/* Whether it lived in a driver process that the device has seen the loss of. */
static inline bool node_is_lost(const struct node *node)
{
    return node->in_driver.id != 0 && node->in_driver.losses < node->device->driver_losses;
}

/* Makes those nodes absent, so that nobody else is given them. Returns the size of the ones in use. */
uint64_t nodes_give_up_lost(struct device *device);

/* On a worker: frees one slice of its memory, and says whether it was the last. See struct backend. */
bool node_destroy_slice(struct node *node, bool unused);

/* Retires the longest idle nodes until they make `bytes`, or none is left. Returns their size. */
uint64_t nodes_retire_idle(struct device *device, uint64_t bytes);
