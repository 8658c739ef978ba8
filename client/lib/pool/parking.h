/*
 * Parking holds what has been freed on a GPU, and cannot go straight back because work on another stream may still use
 * it: a range of another stream's arena, or a reference to another process's allocation.
 */
#pragma once

#include <pthread.h>

#include "client/lib/pool/order.h"
#include "common/list.h"

struct shelf;

struct parked {
    struct list link;
    uint64_t stream; /* an order's id */
    uint64_t epoch;
    struct gpu_event fence;
    bool fenced; /* the default stream's fence is recorded only when somebody wants to know */

    uint64_t hold; /* the range's lease, or the reference */
    uint64_t address;
    uint64_t size;
    struct attachment *attachment; /* of a reference */
};

struct parking {
    pthread_mutex_t collecting; /* held across queries of the driver */
    pthread_mutex_t lock;       /* for the rest */
    struct list queue;          /* oldest first */
    struct list spares;         /* they keep their events */
    uint64_t unfenced_bytes;    /* ORDER_EVERY_STREAM: only a wait for the whole context frees them */
    _Atomic uint64_t n_parked;
    _Atomic uint64_t n_references;
};

void parking_init(struct parking *parking);
void parking_deinit(struct shelf *shelf); /* finishes whatever is left */

/* Marks the present point of the stream. Fill in the rest, and then submit or discard it. */
int parked_new(struct shelf *shelf, struct order order, struct parked **out, struct error *err);
void parked_discard(struct shelf *shelf, struct parked *parked); /* accepts NULL */
void parked_submit(struct shelf *shelf, struct parked *parked);

/* Frees the RANGE_PARKED range at the address, if it is still of this lease. No work may be using it. */
void unpark_range(struct shelf *shelf, uint64_t lease, uint64_t address);

/* Finishes what was parked in or before `synced_epoch`, and what has passed its fence. Says whether there was any. */
bool parking_collect(struct shelf *shelf, uint64_t synced_epoch);

/* Takes back a range of this rounded size that the same stream freed lately. 0 if there is none. */
uint64_t parking_reuse(struct shelf *shelf, uint64_t stream, uint64_t size);

uint64_t parking_unfenced_bytes(struct parking *parking);
