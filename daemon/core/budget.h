/*
 * A budget is one job's memory on one GPU. The job takes memory in two ways, under one limit:
 *  - Its processes allocate from the driver themselves, as far as their accounts are *charged*.
 *  - Its sessions lease nodes, as any session does.
 *
 * A *reservation* is the least that the job counts for. The part that it has not taken yet is its *credit*, which it
 * gets without waiting for anyone.
 *
 * The device and the tenant count the nodes anyway. What the job holds beyond them they count as NODE_JOB bytes.
 */
#pragma once

#include "daemon/core/job.h"

struct budget {
    struct job *job;
    struct device *device;
    struct list job_link, device_link;
    struct list accounts;
    struct event *review;

    uint64_t reserved;
    uint64_t charged;      /* the sum over its accounts */
    uint64_t leased;       /* with the nodes that are being made for it */
    uint64_t taken;        /* the sum of those two, as of budget_update() */
    uint64_t beyond_nodes; /* what it adds to the device's NODE_JOB bytes */
    uint64_t peak;         /* of its use */

    /* As in struct node, for the time when it began to hold memory. */
    uint64_t lent_at;
    bool took_spare_room;
};

/* NULL unless the session is in a job that has a budget on the device. */
struct budget *budget_find(const struct session *session, const struct device *device);

/* Makes one if need be. *out is NULL on the host, and for a session outside any job. */
int budget_get(const struct session *session, struct device *device, struct budget **out, struct error *err);
void budget_free(struct budget *budget);

/* The job's own limit in bytes, or UNLIMITED. */
uint64_t budget_limit(const struct budget *budget);

/*
 * The most that it could have with the GPU to itself: the least of that limit, the quota, the cap and the GPU's size.
 * A reservation outlasts a quota or a cap that has been lowered since.
 */
uint64_t budget_ceiling(const struct budget *budget);

/* What its processes have allocated, and its leases. */
uint64_t budget_use(const struct budget *budget);

uint64_t budget_count_processes(const struct budget *budget);

/* These accept NULL, which has no limit and holds nothing. */
uint64_t budget_room(const struct budget *budget); /* under the ceiling */
uint64_t budget_credit(const struct budget *budget);
uint64_t budget_held(const struct budget *budget); /* against the quota and the cap */

/* What the cap and the quota would leave a tenant, or a job, if all unused charges were taken back. */
uint64_t budgets_leave(const struct device *device, const struct tenant *tenant);
uint64_t budget_available(const struct budget *budget);

/* How much more it may be counted for on its own word, as after a restart. It could have asked for that much. */
uint64_t budget_trust(const struct budget *budget);

/* Sets the reservation, as far as the limit allows. */
void budget_reserve(struct budget *budget, uint64_t bytes);

/* A node counts for a job from the start of its growth to the end of its lease. Both accept NULL. */
void budget_add_node(struct budget *budget, struct node *node);
void budget_drop_node(struct node *node);

/* Counts it anew, and tells its accounts what they may use. Call it after any change. */
void budget_update(struct budget *budget);

/* Brings the peak up to date. */
void budget_update_peak(struct budget *budget);

/* Takes back all unused charges. */
void budget_settle(struct budget *budget);
void budgets_settle(struct device *device);

/* Bytes that jobs have reserved and do not use, but for `except`, which may be NULL. */
uint64_t budgets_promised(const struct device *device, const struct budget *except);

/* Bytes that the device counts for jobs, and that are still free in the driver. */
uint64_t budgets_unused(const struct device *device);
