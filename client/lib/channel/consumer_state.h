/*
 * A consumer reads from a *source* for each producer. Three kinds of thread meet here: the one that receives, any that
 * release, and the background thread, which attaches new sources and retires spent ones even if the user makes no call.
 * Receiving and releasing take no lock.
 */
#pragma once

#include "client/lib/channel/cells.h"

#define RECEIPT_RELEASING UINT64_MAX

struct source {
    struct cells cells;
    struct board_reader reader;
    uint64_t hold;
    _Atomic uint64_t n_taken, n_returned; /* it stays mapped until they are equal */
    struct source *next_retired;
    uint64_t drain_end; /* after an abort: the first sequence number that is not received any more */
};

struct producer_port {
    _Atomic uint64_t producer; /* the last that was attached here, or that turned out to have nothing for us */
    struct source *source;
    /* By index: the receipt of a held cell, or 0. It outlasts its sources, so that a stale cell can be refused. */
    _Atomic(_Atomic uint64_t *) receipts;
};

struct gpupool_consumer {
    struct party party;
    bool latest;
    unsigned max_held; /* 0: no limit, and the two counts below are not kept */
    unsigned min_producers;
    atomic_uint n_held, n_releasing;

    /* The receiving thread's own. */
    uint64_t version; /* of the roster */
    struct roster roster;
    uint64_t present; /* the ports that have a producer */
    uint8_t departed[GPUPOOL_MAX_PRODUCERS];
    unsigned n_departed; /* oldest first; they are drained before their successors */
    unsigned next_port;  /* of the joined ones, which take turns */
    uint64_t n_received, n_skipped;
    int poll_fd;
    bool at_end, done; /* its bits in the hub */
    uint32_t abort_at_join;
    bool is_aborted; /* it only drains now */

    atomic_bool has_dropped; /* a cell, and the background thread is to tell the daemon */

    _Atomic uint64_t readable; /* the ports whose source may be read, between two steps of `scans` */
    _Atomic uint64_t scans;    /* odd while the receiving thread is at the boards */

    _Atomic(struct source *) retired; /* spent, and waiting for a receive to unmap them: see cells_unmap_is_barrier() */

    pthread_mutex_t lock; /* for changing the ports; held across requests to the daemon */
    atomic_bool leaving;  /* set before a stop or a close takes the lock: ends those requests */
    bool stopped, closing;
    struct producer_port ports[GPUPOOL_MAX_PRODUCERS];

    bool has_reason; /* a receive has given GPUPOOL_E_ABORTED */
    char reason[GPUPOOL_MAX_REASON + 1];
};

static inline gpupool_consumer *consumer_of(struct party *party)
{
    return (gpupool_consumer *)party;
}

/* Where the cell's receipt is kept, whether or not it is still there. NULL if the cell was never this consumer's. */
static inline _Atomic uint64_t *consumer_find_receipt(gpupool_consumer *consumer, const gpupool_cell *cell)
{
    if (cell->reserved[CELL_PARTY] != (uintptr_t)consumer || cell->reserved[CELL_PORT] >= GPUPOOL_MAX_PRODUCERS ||
        cell->index >= GPUPOOL_MAX_CELLS || cell->reserved[CELL_RECEIPT] == 0)
        return NULL;
    _Atomic uint64_t *receipts = atomic_load(&consumer->ports[cell->reserved[CELL_PORT]].receipts);
    return receipts ? &receipts[cell->index] : NULL;
}
