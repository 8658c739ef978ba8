/*
 * The three kinds of node behind one table. The daemon makes and destroys a node's memory; a client maps it.
 * Every call may block for as long as the driver likes, so the daemon makes them on a device's worker.
 */
#pragma once

#include "common/backend/gpu.h"

enum node_kind {
    NODE_HOST, /* a memfd */
    NODE_IPC,  /* cuMemAlloc, shared by IPC handle */
    NODE_VMM,  /* cuMemCreate, shared by descriptor */
};

enum {
    IPC_HANDLE_SIZE = 64
};

/* What travels to a client. */
struct node_handle {
    int fd; /* -1 for NODE_IPC */
    uint8_t ipc[IPC_HANDLE_SIZE];
};

/* A node mapped into this process. */
struct view {
    struct gpu *gpu; /* NULL on the host */
    void *base;      /* NULL if not mapped */
    uint64_t size;
    uint64_t context; /* the gpu's context when it was mapped */
};

/* A node as its owner, the daemon, has it. */
struct backing {
    struct view view; /* set gpu and size before create(); stays mapped only for NODE_IPC */
    struct node_handle handle;
    uint64_t filled; /* bytes that are backed and zero */
    bool sealable;   /* on the host: host_seal() will be called, so further seals stay allowed until then */
};

enum {
    MAP_NODE_READ_ONLY = 1 << 0, /* no effect on NODE_IPC, which cannot do it */
    MAP_NODE_POPULATE = 1 << 1,  /* on the host: make the page table entries now */
    MAP_NODE_NO_FORK = 1 << 2,   /* on the host: a child does not inherit the mapping */
};

struct backend {
    const char *name;

    /* Running short of memory is GPUPOOL_E_NO_MEMORY. After a failure of either, call destroy(). */
    int (*create)(struct backing *backing, struct error *err);
    /* Backs and clears one more slice, so that other work can run in between. Done when filled equals the size. */
    int (*fill)(struct backing *backing, struct error *err);
    /* Frees one slice, and says whether it was the last. `unused` promises that no other process has it mapped. */
    bool (*destroy)(struct backing *backing, bool unused);

    /* Set view->gpu and view->size first. Borrows the descriptor. A host mapping is aligned to 2 MiB. */
    int (*map)(struct view *view, const struct node_handle *handle, unsigned flags, struct error *err);
    /* Makes a writable mapping read-only at the same address, so that host_seal() can follow. No effect on NODE_IPC. */
    int (*protect)(struct view *view, const struct node_handle *handle, struct error *err);
    /* The caller has waited for the GPU work that uses it. */
    void (*unmap)(struct view *view);
};

/* NULL for a kind that this build or this release does not have. */
const struct backend *backend_of(unsigned kind);
