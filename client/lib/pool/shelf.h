/*
 * A shelf is all that a context has on one device. It lives as long as the context.
 *
 * A free reads no clock and records nothing on the default stream: it notes the shelf's *epoch*. Whoever wants to know
 * that frees are old, or that the GPU has finished the work before them, ends the epoch, and then waits or looks later.
 */
#pragma once

#include "client/lib/pool/arena.h"
#include "client/lib/pool/parking.h"

enum {
    THREAD_SLOT_BITS = 8,
    THREAD_SLOTS = 1 << THREAD_SLOT_BITS,
};

struct shelf {
    _Atomic(struct arena *) by_thread[THREAD_SLOTS]; /* arenas of the default stream; never NULL */
    _Atomic uint64_t epoch;
    struct allocator *allocator;
    struct device *device;
    struct gpu *gpu; /* NULL on the host */
    _Atomic(struct arena *) arenas;
    _Atomic uint64_t context; /* the GPU's, in which the mappings were made; 0 if there are none */
    struct parking parking;
    atomic_uint in_transit; /* threads that may have a lease which is in no arena */
    atomic_uint moves;      /* leases that have entered an arena, or gone back to the daemon */

    uint64_t swept_epoch; /* the keeper's: it ended at the last sweep */
    bool sweep_failed;
};

struct shelf_usage {
    uint64_t leased_bytes;
    uint64_t empty_bytes; /* of leases */
    uint64_t free_bytes;  /* that can be carved */
    uint64_t freed_in;    /* the epoch of the last free */
};

#define shelf_for_each_arena(name, shelf) for (struct arena *name = (shelf)->arenas; name; name = name->next)

/* A hash and not thread-local storage, which costs a call in a shared library. Threads that collide share an arena. */
static inline unsigned thread_slot(void)
{
    return (unsigned)((uintptr_t)__builtin_thread_pointer() * UINT64_C(0x9e3779b97f4a7c15) >> (64 - THREAD_SLOT_BITS));
}

/* NULL if malloc fails. */
struct shelf *shelf_new(struct allocator *allocator, struct device *device);
void shelf_free(struct shelf *shelf); /* it has no leases */

/* Returns the epoch that has ended. */
static inline uint64_t shelf_end_epoch(struct shelf *shelf)
{
    return atomic_fetch_add(&shelf->epoch, 1);
}

/* The arena that this thread allocates from on the stream. NULL if it has to be made, and malloc fails. */
struct arena *shelf_arena(struct shelf *shelf, uint64_t stream);

/* This thread has met another in `crowded`: from now on it uses a different arena, if there are cores for one. */
void shelf_spread(struct shelf *shelf, struct arena *crowded);

/* empty_bytes counts the leases that were emptied in or before the epoch. */
struct shelf_usage shelf_measure(struct shelf *shelf, uint64_t epoch);

/* Waits for all of this process's work on the device, and collects what was parked. *epoch has ended before the wait.
 */
int shelf_sync(struct shelf *shelf, uint64_t *epoch, struct error *err);

/* Takes the leases that `choose` picks out of their arenas, onto `out`. `choose` runs with the arena locked. */
void shelf_detach(struct shelf *shelf, bool (*choose)(const struct lease *lease, uint64_t value), uint64_t value,
                  struct list *out);
bool lease_was_empty_by(const struct lease *lease, uint64_t epoch);

/* Unmaps and releases detached leases. */
void shelf_end_leases(struct shelf *shelf, struct list *leases, unsigned flags);

/* Hands back the leases and attachments that have been unused since the end of the epoch; NEVER: all unused ones. */
int shelf_hand_back(struct shelf *shelf, uint64_t epoch, struct error *err);

/* Nothing more is carved from the leases of this run of the daemon, or of an earlier one. */
void shelf_close_run(struct shelf *shelf, uint64_t run);

/* If the application has reset the GPU, forgets all that was mapped before. Costs two queries of the driver. */
void shelf_notice_reset(struct shelf *shelf);
