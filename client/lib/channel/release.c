/* Releasing and requeuing, on any thread. Whoever takes a cell's receipt has the cell, and so keeps its source mapped.
 */
#include <stdlib.h>

#include "client/lib/channel/consumer_state.h"
#include "proto/channel_requeue.h"

struct release {
    gpupool_consumer *consumer;
    struct source *source;
    _Atomic uint64_t *receipt;
    uint64_t sequence;
    unsigned index;
};

static bool take_receipt(gpupool_consumer *consumer, const gpupool_cell *cell, struct release *out)
{
    _Atomic uint64_t *kept = consumer_find_receipt(consumer, cell);
    uint64_t receipt = cell->reserved[CELL_RECEIPT];

    if (!kept || !atomic_compare_exchange_strong(kept, &receipt, RECEIPT_RELEASING))
        return false;
    *out = (struct release){consumer, consumer->ports[cell->reserved[CELL_PORT]].source, kept, cell->sequence,
                            cell->index};
    return true;
}

static int begin(gpupool_consumer *consumer, const gpupool_cell *cell, const char *call, struct release *out)
{
    int rc = party_check((struct party *)consumer, cell, call);
    if (rc != 0)
        return rc;
    if (!take_receipt(consumer, cell, out))
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "%s() was given a cell that this consumer did not receive, or has released already", call);
    if (consumer->max_held)
        atomic_fetch_add(&consumer->n_releasing, 1);
    return 0;
}

/* A receive may be waiting for the outcome. */
static void end(gpupool_consumer *consumer, unsigned n_released)
{
    if (!consumer->max_held)
        return;
    bool was_full = atomic_fetch_sub(&consumer->n_held, n_released) == consumer->max_held;
    atomic_fetch_sub(&consumer->n_releasing, 1);
    if (was_full)
        hub_wake_port(consumer->party.hub, consumer->party.bell, consumer->party.port);
}

static bool requeue(const struct release *release)
{
    const struct board *board = &release->source->cells.board;
    struct party *party = &release->consumer->party;
    bool is_last = board_failures(board, release->index, release->sequence) + 1 == GPUPOOL_MAX_DELIVERIES;
    bool sound = board_requeue(board, party->port, release->index, release->sequence);

    hub_wake(party->hub, party->bell);
    if (is_last) {
        atomic_store(&release->consumer->has_dropped, true);
        channels_schedule(party);
    }
    return sound;
}

/* `failed`: the cell has not been processed. Says whether the board agreed that it was held. */
static bool complete(const struct release *release, bool failed)
{
    const struct board *board = &release->source->cells.board;
    const struct party *party = &release->consumer->party;

    atomic_store_explicit(release->receipt, 0, memory_order_relaxed);
    bool sound = board->queue && failed ? requeue(release)
                                        : board_release(board, party->port, release->index, release->sequence);
    if (board->queue)
        hub_wake_at_end(party->hub, party->bell);
    atomic_fetch_add(&release->source->n_returned, 1);
    end(release->consumer, 1);
    return sound;
}

static int complete_now(const struct release *release, bool failed)
{
    return complete(release, failed) ? 0 : party_damaged(&release->consumer->party);
}

/* After a failure the cell stays the user's. */
static int undo(const struct release *release, const gpupool_cell *cell, int rc)
{
    atomic_store(release->receipt, cell->reserved[CELL_RECEIPT]);
    end(release->consumer, 0);
    return rc;
}

static inline int give_back(gpupool_consumer *consumer, const gpupool_cell *cell, const char *call, bool failed)
{
    struct release release;

    int rc = begin(consumer, cell, call, &release);
    if (rc != 0)
        return rc;
    rc = cells_await_default_stream(&release.source->cells);
    return rc != 0 ? undo(&release, cell, rc) : complete_now(&release, failed);
}

gpupool_status gpupool_release(gpupool_consumer *consumer, gpupool_cell *cell)
{
    return give_back(consumer, cell, __func__, false);
}

gpupool_status gpupool_requeue(gpupool_consumer *consumer, gpupool_cell *cell)
{
    return give_back(consumer, cell, __func__, true);
}

/* Work that has failed reads the cell no more than work that has finished. */
static void stream_reached(void *arg, bool failed)
{
    struct release *release = arg;
    struct party *party = &release->consumer->party;

    pthread_mutex_lock(&party->callback_lock);
    if (!party->closed && !complete(release, failed))
        party_fail(party, GPUPOOL_E_PROTOCOL);
    pthread_mutex_unlock(&party->callback_lock);
    free(release);
    party_unref(party);
}

static int complete_after(const struct release *release, const struct order *order, struct error *err)
{
    struct release *copy = malloc(sizeof(*copy));
    if (!copy)
        return error_no_heap(err);

    *copy = *release;
    int rc = party_after(&release->consumer->party, order, stream_reached, copy, err);
    if (rc != 0)
        free(copy);
    return rc;
}

gpupool_status gpupool_release_async(gpupool_consumer *consumer, gpupool_cell *cell, gpupool_stream stream)
{
    struct release release;
    struct order order;

    int rc = begin(consumer, cell, __func__, &release);
    if (rc != 0)
        return rc;
    rc = party_order(&consumer->party, release.source->cells.gpu, stream, &order, thread_error());
    if (rc == 0 && order.n_streams == 0)
        return complete_now(&release, false);
    if (rc == 0)
        rc = complete_after(&release, &order, thread_error());
    return rc != 0 ? undo(&release, cell, rc) : 0;
}
