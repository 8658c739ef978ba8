/*
 * A table of allocations by address, for any number of threads. It is open-addressed, so that an allocation and its
 * free each touch one cache line however many are live.
 */
#pragma once

#include "client/lib/pool/spin.h"

enum allocation_kind {
    OF_CONTEXT, /* its owner is a CUcontext, with which it ends */
    OF_CACHE,   /* its owner is a struct cache */
};

struct allocation {
    uint64_t address; /* or an array's handle; 0 marks a free place */
    void *owner;
    uint64_t bytes : 48;
    uint64_t device : 8;
    uint64_t kind : 8;
};

/* All zero is an empty table. */
struct address_table {
    struct spin lock;
    unsigned bits;
    size_t count;
    struct allocation *places;
};

/*
 * Returns true if something is left over in *allocation: an earlier one at this address, which must have ended unseen,
 * or for lack of memory the new one itself.
 */
bool address_table_put(struct address_table *table, struct allocation *allocation);

/* Removes it, and says whether it was there. */
bool address_table_take(struct address_table *table, uint64_t address, struct allocation *out);

/* Removes all that the owner has. `end` is called with the lock held. */
void address_table_take_all(struct address_table *table, const void *owner,
                            void (*end)(const struct allocation *allocation));
