/*
 * A bundle is one version of a title: a node with the blocks, and a catalog that says where they are.
 *
 *     EMPTY --commit--> LOADED <--load, eviction--> READY
 *
 * While it is its title's current version the title keeps it. A draft, and a version that has been replaced or removed,
 * lasts only as long as it has holders or stays.
 */
#pragma once

#include <gpupool/bundle.h>

#include "daemon/bundle/registry.h"
#include "daemon/core/claim.h"
#include "daemon/core/demand.h"
#include "daemon/core/stay.h"
#include "daemon/server/access.h"

/* What its creator chose. */
struct bundle_settings {
    struct access access;
    struct device *device; /* where it belongs */
    enum node_kind kind;   /* of its node there */
    bool replace;
    bool spillable;
    bool commit_ready;
    bool may_sleep;
    uint64_t ttl_ms; /* 0 for none */
    char source_key[GPUPOOL_MAX_NAME + 1];
};

/* A bundle's part in an eviction. All zero if it has none. */
struct victim {
    struct demand *demand;
    struct list link; /* in registry->victims */
    uint64_t asked_at;
    uint64_t firm_since; /* 0 unless it is firm */
};

struct bundle {
    struct map_link link; /* in registry->bundles; its key is the id, which is also the catalog's in the ledger */
    struct title *title;
    struct list title_link;
    struct tenant *tenant;
    struct bundle_settings settings;

    uint64_t version; /* 0 until committed */
    gpupool_bundle_standing standing;
    bool lost; /* in a restart, or with a driver process; only its readers' mappings are left */
    uint64_t size, n_blocks;
    struct node *node;       /* NULL in a draft that has no memory yet */
    struct node *host_copy;  /* of a LOADED one, or NULL */
    struct pinning *pinning; /* of whichever of the two is on the host, or NULL */
    int catalog;             /* -1 before its commit has begun, and if a restart has lost it */
    uint64_t catalog_size;
    struct list holders;
    struct list wakes; /* their parts, the oldest first */
    struct stay_target held;

    /* A draft's request in progress. */
    uint64_t request;
    int64_t timeout_ms;
    bool falls_back; /* to the host, if its GPU has no room */
    struct claim *claim;
    struct sealing *sealing;

    struct move *move;
    struct victim victim;
    uint64_t spill_failed;                 /* when; 0 if never */
    char *spill_failure;                   /* why, until a spill succeeds; or NULL */
    uint64_t kept_at;                      /* when its users last kept it from an eviction */
    uint64_t resident_since;               /* when its present time on the GPU began */
    uint64_t wanted_since;                 /* when the request arrived that it was loaded for, or 0 */
    uint64_t switches, switch_ns, load_ns; /* the last is of the latest load */
    uint64_t born, last_used;              /* for the last, see bundle_use() too */
    struct event *expiry;
    ledger_slot slot;
    struct charge object, catalog_objects, catalog_descriptor;
};

static inline uint64_t bundle_id(const struct bundle *bundle)
{
    return bundle->link.key;
}

static inline struct registry *bundle_registry(const struct bundle *bundle)
{
    return bundle->title->registry;
}

/* A draft without holders or charges. */
int bundle_new(struct title *title, uint64_t id, const struct bundle_settings *settings, struct bundle **out,
               struct error *err);
void bundle_free(struct bundle *bundle);

gpupool_bundle_state bundle_state(const struct bundle *bundle);

/* Whether it has a holder or a stay. */
bool bundle_is_held(const struct bundle *bundle);

/* Whether it is committed, and the daemon has all that a new reader needs. */
bool bundle_is_whole(const struct bundle *bundle);

/* Its node on its GPU, which a load may still be filling; or NULL. */
struct node *bundle_gpu_node(const struct bundle *bundle);

/* What it takes there. The GPU has been available. */
uint64_t bundle_gpu_size(const struct bundle *bundle);

/* Checks and charges a catalog, and takes the descriptor on success. A `restored` one counts even beyond the quota. */
int bundle_set_catalog(struct bundle *bundle, int fd, bool restored, struct error *err);

/* Takes the name from a current bundle, and frees it unless it is held. */
void bundle_retire(struct bundle *bundle, gpupool_bundle_standing standing);

/* The same, but leaves it to a later bundle_settle() to free it. */
void bundle_demote(struct bundle *bundle, gpupool_bundle_standing standing);

/* Its holders have changed: frees it if nothing keeps it, and else sees to its time to live. */
void bundle_settle(struct bundle *bundle);

/* A holder or a stay has ended. May free it. */
void bundle_let_go(struct bundle *bundle);

/* Its device has become available or unavailable, or has lost its IPC nodes. May free it. */
void bundle_follow_device(struct bundle *bundle);

/* Writes its record again. A failure is logged, and leaves the old record. */
void bundle_resave(struct bundle *bundle);
