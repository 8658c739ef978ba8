/*
 * A device is a GPU or the host, with its free list, its line of claims and its worker.
 *
 * A GPU is *unavailable* while the driver cannot start it, or while the config leaves it out. Whatever is on it is
 * restored, kept and charged all the same, as that needs no driver; only new work is refused.
 */
#pragma once

#include "common/backend/backend.h"
#include "common/text.h"
#include "daemon/core/core.h"
#include "daemon/core/worker.h"
#include "daemon/driver/driver.h"

#define DEVICE_NAME_SIZE sizeof("cuda:-2147483648")

/* What a node's bytes are counted as. */
enum node_use {
    NODE_LEASED,
    NODE_BUNDLE,
    NODE_CHANNEL,
    NODE_JOB, /* no node has this use: it is what jobs hold beyond their nodes; see budget.h */
    NODE_IDLE,
    NODE_FREEING,
    NODE_USE_COUNT
};

struct device {
    struct core *core;
    unsigned index;              /* in core->devices */
    char name[DEVICE_NAME_SIZE]; /* "host", "cuda:N", or the start of its UUID if the driver does not list it */
    struct uuid uuid;
    struct gpu_facts *gpu; /* NULL on the host; all zero until it has been available */
    uint64_t size;         /* likewise 0 */
    uint64_t granularity;
    uint64_t limit;
    uint64_t keep_free;
    struct worker *worker;
    /* Frees. On the host it is a second thread: closing a sealed or tainted memfd is one long step. */
    struct worker *reaper;

    uint64_t bytes[NODE_USE_COUNT];
    uint64_t reserved; /* their sum */
    uint64_t growing;  /* bytes that the worker is allocating */
    uint64_t peak_reserved;
    uint64_t ticket_bytes; /* of the shares and bundles that have stays */
    uint64_t n_nodes, n_idle;
    uint64_t driver_allocations, driver_frees, refusals;
    uint64_t bytes_given_back, nodes_given_back; /* absent nodes too */
    uint64_t frees_started, frees_finished;      /* they finish in order */

    struct list idle;              /* nodes, the longest idle first */
    struct list claims;            /* in order of arrival */
    struct list budgets;           /* of jobs */
    uint64_t spilling;             /* bytes; see core_hooks.make_room */
    struct event *advance, *retry; /* claim.c's */
    struct prober *prober;
    struct upkeep *upkeep;
    bool has_context;

    /* Of a GPU. */
    struct driver *driver;
    struct recovery *recovery;
    uint64_t driver_losses;                              /* that the event loop has acted on */
    char unavailable[sizeof(((struct error *)0)->text)]; /* why; empty if it is available */
    uint64_t available_since;
    bool listed, left_out; /* by the driver at the last survey; by the config */
    uint64_t n_bundles;    /* that belong on it, wherever their bytes are */

    /* The bundles keep these. See DeviceStats in gpupool.proto. */
    uint64_t switches, switch_ns, evictions;
    uint64_t wakes, wake_ns, waiting_wakes;
    uint64_t host_copy_bytes;
};

static inline bool device_is_available(const struct device *device)
{
    return !*device->unavailable;
}

/* Whether it is worth reporting and looking for. One that only the ledger knew stops mattering once it is empty. */
static inline bool device_matters(const struct device *device)
{
    return device->size > 0 || (device->listed && !device->left_out) || device->n_nodes > 0 || device->n_bundles > 0 ||
           device->bytes[NODE_JOB] > 0;
}

/* What neither is idle nor on its way back to the driver. */
static inline uint64_t device_bytes_in_use(const struct device *device)
{
    return device->reserved + device->growing - device->bytes[NODE_IDLE] - device->bytes[NODE_FREEING];
}

/* The same without the nodes that are being made, which the driver may yet refuse. */
static inline uint64_t device_bytes_held(const struct device *device)
{
    return device_bytes_in_use(device) - device->growing;
}

/* Adds it to the core. A GPU begins unavailable. */
int device_new(struct core *core, const struct uuid *uuid, struct device **out, struct error *err);
void device_free(struct device *device);

/* These log a change, and announce it. */
void device_set_available(struct device *device, const struct gpu_facts *facts);
void device_set_unavailable(struct device *device, const char *reason);

/* Calls core_hooks.device_changed. */
void device_announce(struct device *device);

/* NULL names a GPU after its UUID. */
void device_rename(struct device *device, const char *name);

/* Fails with GPUPOOL_E_NO_DEVICE and the reason, unless it is available. */
int device_check(const struct device *device, struct error *err);

/* Takes its limits from the core's config. */
void device_configure(struct device *device);
struct config_device device_config_name(const struct device *device);

/* Finds an unavailable one too. Fails with GPUPOOL_E_NO_DEVICE, and says which devices there are. */
int device_find(struct core *core, const struct uuid *uuid, struct device **out, struct error *err);

/*
 * The kind of node to make, given the daemon's setting and the client's. If both are auto it is VMM where the GPU has
 * that. Fails if the two settings conflict, or the device lacks the kind or is unavailable.
 */
int device_choose_kind(const struct device *device, gpupool_sharing asked, enum node_kind *out, struct error *err);
