/* A producer keeps the books of its own cells, out of its peers' reach: which are free, on loan to the user, or sent.
 */
#pragma once

#include "client/lib/channel/cells.h"

struct own_cell {
    gpupool_producer *producer;
    uint64_t receipt;  /* not 0 while the user has it */
    uint64_t sequence; /* of its last send */
    struct list link;  /* in `unused` or `sent` */
    struct list outbox_link;
    uint32_t backed; /* bytes of its part of the annex */
    bool reported;   /* its last send is among the producer's drops */
    bool ready;      /* under the callback lock: in the outbox, and its stream's work has finished */
};

/* The sequence numbers of the cells that a queue has dropped. */
struct drops {
    uint64_t *sequences;
    size_t count, capacity;
};

struct gpupool_producer {
    struct party party;
    struct cells cells;
    unsigned min_consumers; /* 0 once the stream has started */
    unsigned keep_consumers;

    struct list unused;
    struct list sent; /* oldest first, so that the newest stays longest for `latest` consumers */
    uint64_t last_receipt;
    uint64_t n_sent;
    uint64_t crowded_until;  /* in terms of n_sent: it lately found no cell free, so its consumers are behind */
    uint64_t last_reclaimed; /* the highest sequence number; cells sent before it are being held for longer */

    /* Sends wait here behind an asynchronous one. While it is empty, only the user's thread publishes. */
    struct list outbox; /* under the callback lock */
    _Atomic uint64_t n_published;
    atomic_bool has_faulted; /* the outbox never empties now; party.failure may show an earlier failure instead */

    struct drops drops;
    bool has_finished, has_aborted;
    struct watcher *watcher; /* NULL until the user asks for a descriptor */

    struct own_cell own[];
};

static inline gpupool_producer *producer_of(struct party *party)
{
    return (gpupool_producer *)party;
}

static inline unsigned own_index(const struct own_cell *cell)
{
    return (unsigned)(cell - cell->producer->own);
}

extern const struct party_type producer_type;

/* After a call that may end the wait of another: one that has timed out, and is to be repeated on the descriptor. */
static inline void producer_wake_self(gpupool_producer *producer)
{
    if (producer->watcher)
        wake_sleepers(&producer->cells.board.head->sleeper);
}

static inline bool producer_has_lent(const gpupool_producer *producer, const gpupool_cell *cell)
{
    return cell->reserved[CELL_PARTY] == (uintptr_t)producer && cell->index < producer->cells.board.n_cells &&
           cell->reserved[CELL_RECEIPT] == producer->own[cell->index].receipt;
}

/* Checks the arguments of a call that is given an acquired cell. */
static inline int producer_find_loan(gpupool_producer *producer, const gpupool_cell *cell, const char *call,
                                     struct own_cell **out)
{
    int rc = party_check((struct party *)producer, cell, call);
    if (rc != 0)
        return rc;
    if (!producer_has_lent(producer, cell))
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "%s() was given a cell that was not acquired from this producer, or that has been sent or "
                         "discarded since",
                         call);
    *out = &producer->own[cell->index];
    return 0;
}
