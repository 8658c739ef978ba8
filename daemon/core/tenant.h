/* A tenant is a uid or a named tenant of the config, and what it is charged for. Tenants live as long as the core. */
#pragma once

#include "common/job_terms.h"
#include "common/text.h"
#include "daemon/core/core.h"

enum resource {
    RESOURCE_SESSIONS,
    RESOURCE_DESCRIPTORS,
    RESOURCE_OBJECTS,
    RESOURCE_OVERDRAFTS, /* sessions that were admitted beyond a quota; it has no quota itself */
    RESOURCE_COUNT
};

enum {
    REMEMBERED_JOBS = 64
};

struct tenant {
    struct map_link link; /* its key is the id */
    struct core *core;
    tenant_id id;
    char name[GPUPOOL_MAX_TENANT_NAME + 1]; /* empty for a uid */
    uint64_t used[RESOURCE_COUNT];
    uint64_t n_greeting; /* connections that have not said hello yet */
    struct map jobs;     /* by id */
    /* The latest jobs that ended with a changed limit, for their processes that connect only afterwards. */
    struct job_terms ended_jobs[REMEMBERED_JOBS];
    uint64_t n_ended_jobs;
    uint64_t bytes[]; /* by device index: nodes in use, those being allocated, and what its jobs hold besides */
};

/* A field of whatever it pays for, so that freeing that refunds it. All zero is no charge. */
struct charge {
    struct tenant *tenant;
    enum resource resource;
    uint64_t amount;
};

int tenant_get(struct core *core, tenant_id id, struct tenant **out, struct error *err);
struct tenant *tenant_find(const struct core *core, tenant_id id); /* or NULL */

static inline bool tenant_is_named(const struct tenant *tenant)
{
    return tenant->name[0] != '\0';
}

/* Whether it is named, and the config no longer has it. Its quota of memory is then 0. */
bool tenant_has_left(const struct tenant *tenant);

/* Whether it is charged for anything. */
bool tenant_is_active(const struct tenant *tenant);

/* "uid 1000" or "tenant vision". */
struct text tenant_text(const struct core *core, tenant_id id);

/* The same, or "another tenant" for a viewer who may not know that one's name. */
struct text tenant_text_if(const struct core *core, tenant_id id, bool may_name);

/* "1000" or "vision", as in ~OWNER/NAME. */
struct text tenant_word(const struct core *core, tenant_id id);

/* In bytes, or UNLIMITED. */
uint64_t tenant_quota(const struct tenant *tenant, const struct device *device);

/* The least of that and the cap. */
uint64_t tenant_ceiling(const struct tenant *tenant, const struct device *device);

/* What is left of the quota. */
uint64_t tenant_room(const struct tenant *tenant, const struct device *device);

/*
 * How much a client is believed when it says that it holds memory which the daemon has not counted: what it could have
 * asked for. The driver may be down, and then the GPU's size need not be known yet.
 */
uint64_t tenant_trust(const struct tenant *tenant, const struct device *device);

/* Fails with GPUPOOL_E_QUOTA unless there is room for this much more. */
int tenant_check_quota(const struct tenant *tenant, enum resource resource, uint64_t amount, struct error *err);

/* Fails in the same way, and for descriptors also with GPUPOOL_E_LIMIT if the daemon has none to spare. */
int charge_take(struct charge *charge, struct tenant *tenant, enum resource resource, uint64_t amount,
                struct error *err);

/* For what exists already, as after a restart: it is counted even beyond the quota. */
void charge_force(struct charge *charge, struct tenant *tenant, enum resource resource, uint64_t amount);
void charge_refund(struct charge *charge); /* harmless twice */
