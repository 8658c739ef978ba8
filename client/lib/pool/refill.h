/* Allocating when the first look in the caller's arena has found no room. */
#pragma once

#include "client/lib/pool/allocator.h"

/* When the allocation may make a barrier, which would spoil a graph capture. */
enum barrier_use {
    BARRIER_NEVER,
    BARRIER_LAST_RESORT, /* if it would fail otherwise, or grow a pool that is mostly deferred */
    BARRIER_WHEN_DUE,    /* also if deferred memory is due, and to close the IPC mappings of leases that it trades in */
};

struct refill {
    struct allocator *allocator;
    uint64_t order; /* the id of the order whose arena gets the range */
    uint64_t size;
    enum barrier_use barrier;
    uint64_t address;       /* the result */
    uint64_t n_handed_back; /* the allocator's count when the daemon was last asked */
};

int refill(struct refill *request, struct error *err);
