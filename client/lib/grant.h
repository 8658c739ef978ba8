/* A grant is a hold on a node together with its mapping: a lease, or the attachment behind opened tickets. */
#pragma once

#include "client/lib/mapping.h"

struct grant {
    uint64_t id;  /* of the hold */
    uint64_t run; /* of the connection that made it */
    struct mapping *mapping;
    struct device *device;
};

struct lease_wish {
    uint64_t min_size;
    uint64_t size;      /* preferred; the daemon may give anything from min_size to twice this */
    uint64_t *replaces; /* leases already unmapped; they end whether or not the call succeeds */
    size_t n_replaces;
    bool no_wait;               /* ignore alloc_timeout_ms */
    bool (*is_moot)(void *arg); /* see struct call */
    void *arg;
};

/* These block, so hold no lock. A lease falls back from IPC to VMM if the driver refuses its first handle. */
int grant_lease(gpupool *pool, struct device *device, const struct lease_wish *wish, struct grant *out,
                struct error *err);
int grant_attach(gpupool *pool, uint64_t open_id, struct grant *out, struct error *err);

/* Unmaps and releases. The caller has waited for the GPU work that uses it. `flags` may add RELEASE_TAINTED. */
void grant_end(gpupool *pool, struct grant *grant, unsigned flags);
