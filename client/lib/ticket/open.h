/* The tickets that a context has opened. Each open is a *reference*, which the daemon counts. */
#pragma once

#include "client/lib/ticket/attachment.h"

/* What is known of an opened range. */
struct opened_info {
    uint64_t address;
    uint64_t size;
    gpupool_ticket ticket;
    /* Of its newest reference. The last two are copies, since a reset may end the attachment at any time. */
    struct attachment *attachment;
    struct allocator *allocator;
    struct grant grant;
};

int opens_new(gpupool *pool, struct error *err);
void opens_free(gpupool *pool); /* accepts a context without them; none is left */

int opens_open(gpupool *pool, const gpupool_ticket *ticket, struct opened_info *out, struct error *err);

/* Finds the opened range that holds the address. */
bool opens_find(gpupool *pool, uint64_t address, struct opened_info *out);

/* Ends the newest reference to the range that starts at the address. Says whether there was one. */
bool opens_end(gpupool *pool, uint64_t address, const struct order *order);

/* Ends every reference of the allocator. No GPU work is using them. */
void opens_forget(struct allocator *allocator);

/* The context is ending. From now on, references that a living child has are left for the daemon to end. */
void opens_leave_to_children(gpupool *pool);
