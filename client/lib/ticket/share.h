/*
 * A share is a range of this context's that has a ticket. When its owner frees it, the range stays pending until the
 * daemon says that nobody else holds it. That news comes in one way: as the share's id in the page of notes.
 */
#pragma once

#include "client/lib/pool/allocator.h"

int shares_new(gpupool *pool, struct error *err);
void shares_free(gpupool *pool); /* accepts a context without them; none is left */

/* Memory can be shared only through the connection that leased it. */
int shares_check_generation(gpupool *pool, uint64_t generation, struct error *err);

/* The ticket of an allocation, made at the first call. GPUPOOL_E_INVALID, with no sentence, if there is no such one. */
int shares_ticket(gpupool *pool, uint64_t address, gpupool_ticket *out, struct error *err);

/* The owner's free of a RANGE_SHARED range. Fails in the same way. */
int shares_end(gpupool *pool, uint64_t address, const struct order *order, struct error *err);

/* See struct ticket_hooks. Without `ask` it seldom makes a system call. Fails only if it is interrupted. */
int shares_collect(gpupool *pool, bool ask, struct error *err);

/* No news will come for these connections. Their leases are closed already, so their ranges will not be used again. */
void shares_lose(gpupool *pool, uint64_t generation);

/* Ends every share of the allocator, whose leases are about to end. */
void shares_forget(struct allocator *allocator);
