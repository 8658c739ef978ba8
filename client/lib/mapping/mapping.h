/*
 * A mapping is a node mapped into this process. The driver wants each handle opened once and closed once, so all the
 * contexts of a process count their references in one table, keyed by node id. Nothing here talks to the daemon.
 */
#pragma once

#include "client/lib/session/device.h"
#include "client/lib/session/rpc.h"
#include "common/backend/backend.h"
#include "common/map.h"

struct mapping {
    /* Constant while a reference is held, but for mapping_attach() and mapping_detach(). */
    struct view view;
    enum node_kind kind;
    struct node_handle handle; /* only its IPC bytes: no descriptor is kept */
    uint64_t node;             /* 0 while it has none */

    struct map_link link; /* the rest is mapping.c's */
    unsigned references;
    bool busy, listed;
    bool inheritable;
    uint64_t forks;
};

/*
 * Maps the memory that `call`'s reply describes, and checks the description. `flags` are MAP_NODE_*; a read-only
 * mapping of a node is separate from a writable one, except for NODE_IPC. `device` may be NULL.
 */
int mapping_get(gpupool *pool, const Wire__Memory *memory, const struct call *call, unsigned flags,
                struct mapping **out, struct device **device, struct error *err);

/* Addresses for a VMM node of `size` bytes, rounded up, that comes and goes. It is the caller's alone. */
int mapping_reserve(const struct device *device, uint64_t size, struct mapping **out, struct error *err);

/* These map such a node read-only, and unmap it if there is one. The addresses stay. */
int mapping_attach(gpupool *pool, struct mapping *mapping, const Wire__Memory *memory, const struct call *call,
                   struct error *err);
void mapping_detach(struct mapping *mapping);

/*
 * Drops a reference, and unmaps with the last. The caller has waited for the GPU work that uses it. Returns the flags
 * for rpc_release(): RELEASE_TAINTED if a forked child may still be able to write to the node.
 */
unsigned mapping_put(struct mapping *mapping);

/* Whether its addresses have gone with a reset of the GPU, as those of an IPC handle do. */
static inline bool mapping_is_stale(const struct mapping *mapping)
{
    struct gpu *gpu = mapping->view.gpu;

    return mapping->kind == NODE_IPC && gpu->ops->primary_id(gpu) != mapping->view.context.id;
}

/*
 * Before an address in it is handed out. Fails, with the remedy, if it is stale or the caller's CUDA context cannot use
 * it. `what` is "bundle" or "channel".
 */
int mapping_check(const struct mapping *mapping, const char *what, const char *name, struct error *err);
