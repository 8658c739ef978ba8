/*
 * The tickets that a context has opened. Each open is a reference, which the daemon counts. An attachment is the
 * mapping of the node behind it; it stays until it has been idle, so that the next ticket costs no driver call.
 */
#pragma once

#include "client/lib/grant.h"
#include "client/lib/pool/order.h"

struct allocator;
struct attachment;
struct shelf;

struct opens {
    pthread_mutex_t lock;
    void *tree; /* of opened ranges, for tsearch() */
    struct map attachments;
};

/* What is known of an opened range. */
struct opened_info {
    uint64_t address;
    uint64_t size;
    struct shelf *shelf;
    gpupool_ticket ticket;
    struct grant grant; /* of its attachment */
};

void opens_init(struct opens *opens);
void opens_deinit(struct opens *opens); /* there are no attachments left */

int opens_open(struct allocator *allocator, const gpupool_ticket *ticket, struct opened_info *out, struct error *err);

/* Finds the opened range that holds the address. */
bool opens_find(struct allocator *allocator, uint64_t address, struct opened_info *out);

/* The shelf of the opened range that starts at the address, or NULL. */
struct shelf *opens_shelf(struct allocator *allocator, uint64_t address);

/* The node behind the opened range is never to be lent again. */
void opens_taint(struct allocator *allocator, uint64_t address);

/* Ends one reference: at once on the host, and on a GPU by way of parking and opens_release(). */
int opens_end(struct shelf *shelf, uint64_t address, struct order order, struct error *err);
void opens_release(struct allocator *allocator, struct attachment *attachment, uint64_t reference);

/* Ends every reference on the shelf. No work is using them. */
void opens_forget(struct shelf *shelf);

/* Of the shelf's attachments that have had no reference since the end of the epoch. */
bool attachments_any_unused(struct shelf *shelf, uint64_t epoch);
void attachments_end_unused(struct shelf *shelf, uint64_t epoch, unsigned flags);
