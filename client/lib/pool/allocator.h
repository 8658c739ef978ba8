/*
 * An allocator is all that a context has leased on one device: an arena for each stream in use. A GPU has two
 * allocators: one for its primary CUDA context, whose memory a reset frees, and one for contexts from cuCtxCreate.
 *
 *   lease.h    leases, and the directory from addresses to them     free.h      frees, and those that must wait
 *   arena.h    one stream's heap of leases                          reclaim.h   handing leases back
 *   policy.h   how large a lease to ask for                         refill.h    what to do when an arena has no room
 */
#pragma once

#include "client/lib/fence/children.h"
#include "client/lib/pool/arena.h"

enum {
    MAX_DEVICES = 256, /* the host and the GPUs */
    THREAD_SLOT_BITS = 8,
    THREAD_SLOTS = 1 << THREAD_SLOT_BITS,
};

struct allocator {
    _Atomic(struct arena *) by_thread[THREAD_SLOTS]; /* arenas of the default stream; never NULL */
    _Atomic(struct arena *) arenas;                  /* the newest first */
    gpupool *pool;
    struct device *device;
    struct gpu *gpu; /* NULL on the host */
    bool for_created_contexts;
    struct allocator *next;

    /*
     * Unless it is 0, a lease beyond this size is *fitted*: it serves only an allocation that nearly fills it. Under a
     * hard limit, a smaller one there would keep the rest from the next large allocation, which would then fail.
     */
    _Atomic uint64_t fitted_above;

    _Atomic uint64_t primary_id; /* of the CUDA context that a reset would take its memory with; else 0 */
    pthread_mutex_t reset_lock;
    pthread_mutex_t refill_lock; /* for adding and moving leases; the background thread never takes it */
    struct child_queue children; /* on the host */

    /* Empty leases that have left the arenas, and how many of those the daemon has been told of. */
    _Atomic uint64_t n_detached, n_handed_back;

    /* upkeep.c's */
    pthread_mutex_t handing_back;  /* the background thread holds it while it ends leases and attachments */
    atomic_bool wanted;            /* the daemon has recalled memory that is deferred */
    atomic_bool has_idle_deferred; /* the last sweep found idle memory that is deferred */
    bool recalled, failure_told;
};

/* What the pool needs of the tickets, which are a layer above it. */
struct ticket_hooks {
    /* Frees the shared ranges that the daemon has given back. `ask`: also those that it has not told of yet. */
    int (*collect)(gpupool *pool, bool ask, struct error *err);
    /* Ends the unused mappings of other processes' nodes, as far as the RECLAIM_* flags allow. */
    void (*hand_back)(struct allocator *allocator, unsigned flags);
    /* The allocator's memory has gone with a reset. */
    void (*forget)(struct allocator *allocator);
};

struct allocators {
    _Atomic(struct allocator *) by_device[2][MAX_DEVICES]; /* [for_created_contexts][ordinal + 1] */
    _Atomic(struct allocator *) all;
    struct directory directory;
    const struct ticket_hooks *tickets;
    _Atomic uint64_t lost_generation; /* the last connection that is known to have ended */
    pthread_mutex_t lock;             /* for making an allocator */
};

#define for_each_allocator(name, pool) for (struct allocator *name = (pool)->allocators->all; name; name = name->next)
#define for_each_arena(name, allocator) for (struct arena *name = (allocator)->arenas; name; name = name->next)

int allocators_new(gpupool *pool, const struct ticket_hooks *tickets, struct error *err);

/* Runs the waiters that are left, and ends every lease with these flags. No GPU work is using the memory. */
void allocators_free(gpupool *pool, unsigned flags);

/* Finds or makes the allocator. */
int allocator_get(gpupool *pool, int device, bool for_created_contexts, struct allocator **out, struct error *err);

/* The one that serves a call on this stream, and the call's order. */
int allocator_for_stream(gpupool *pool, int device, gpupool_stream stream, struct allocator **out, struct order *order,
                         struct error *err);

/* A hash and not thread-local storage, which costs a call in a shared library. Threads that collide share an arena. */
static inline unsigned thread_slot(void)
{
    return (unsigned)((uintptr_t)__builtin_thread_pointer() * UINT64_C(0x9e3779b97f4a7c15) >> (64 - THREAD_SLOT_BITS));
}

/* The arena that this thread uses for the order. Check its order again once it is locked. NULL if malloc fails. */
struct arena *allocator_arena(struct allocator *allocator, uint64_t order);

/* Carves from that arena, if it has room at the first look. Else returns 0. */
uint64_t allocator_carve(struct allocator *allocator, uint64_t order, uint64_t size);

/* Unmaps and releases a lease that is in no arena. */
void allocator_end_lease(struct allocator *allocator, struct lease *lease, unsigned flags);

/* Ends them all, live or not. */
void allocator_end_leases(struct allocator *allocator, unsigned flags);

static inline void *pointer_to(uint64_t address)
{
    return (void *)(uintptr_t)address;
}
