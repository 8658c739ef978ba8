/*
 * A share is a range of this context's that has a ticket. When its owner frees it, the range stays parked until the
 * daemon says that nobody else holds it.
 */
#pragma once

#include "client/lib/pool/arena.h"

struct allocator;

struct shares {
    pthread_mutex_t making; /* one at a time, so that a range gets one ticket and the count below holds */
    pthread_mutex_t lock;   /* for the rest; taken before an arena's */
    struct map by_address;  /* those that their owner holds */
    struct map by_id;       /* those that it has freed */
    unsigned freed_since_collect;
};

void shares_init(struct shares *shares);
void shares_deinit(struct shares *shares); /* there are none left */

/* Memory can be shared only through the run of the daemon that granted it. */
int shares_check_run(gpupool *pool, uint64_t run, struct error *err);

/* The ticket of an allocation, made at the first call. */
int shares_ticket(struct allocator *allocator, uint64_t address, gpupool_ticket *out, struct error *err);

/* The owner's free of a RANGE_SHARED range of this arena. */
int shares_end(struct arena *arena, uint64_t address, struct order order, struct error *err);

/* Frees the ranges that the daemon has given back. */
void shares_unshared(struct allocator *allocator, const Wire__Unshared *unshared);

/* The same for those that it has left in the page of notes. Makes no system call. Says whether there were any. */
bool shares_take_returns(struct allocator *allocator);

/* Asks the daemon for them now, if any are out. Says whether some came. */
bool shares_collect(struct allocator *allocator);

/* Also waits for those that are on their way to the keeper. */
void shares_collect_all(struct allocator *allocator);

/* No answer will come for these runs. Their leases are closed already, so their ranges will not be used again. */
void shares_lose_run(struct allocator *allocator, uint64_t run);

/* Ends every share on the shelf, whose leases are about to end. */
void shares_forget(struct shelf *shelf);
