/* Lending a free cell to the user, and taking it back unsent. */
#include <string.h>

#include "client/lib/channel/drops.h"
#include "client/lib/channel/producer_wait.h"
#include "proto/channel_requeue.h"

enum {
    CROWDED_LAPS = 16 /* through all the cells: how long a full channel is expected to fill again */
};

static int lend(gpupool_producer *producer, struct own_cell *cell, gpupool_cell *out)
{
    list_remove(&cell->link);
    cell->receipt = ++producer->last_receipt;
    cells_locate(&producer->cells, own_index(cell), out);
    out->size = producer->cells.layout.size;
    out->sequence = out->missed = 0;
    memset(out->reserved, 0, sizeof(out->reserved));
    out->reserved[CELL_PARTY] = (uintptr_t)producer;
    out->reserved[CELL_RECEIPT] = cell->receipt;
    meta_clear(out->meta);
    return 0;
}

/* Cells mostly come back in order, and a look at one that has not takes its cache line from a consumer. */
static int reclaim(gpupool_producer *producer, bool thorough, gpupool_cell *out)
{
    const struct board *board = &producer->cells.board;
    uint64_t n_published = atomic_load(&producer->n_published);

    int rc = board->queue ? drops_reserve(&producer->drops) : 0;
    if (rc != 0)
        return rc;
    list_for_each(struct own_cell, cell, &producer->sent, link) {
        if (cell->sequence >= n_published)
            break;
        enum board_result result = board_reclaim(board, own_index(cell), cell->sequence);
        if (result == BOARD_DAMAGED)
            return party_damaged(&producer->party);
        if (result == BOARD_OK) {
            producer->last_reclaimed = max_u64(producer->last_reclaimed, cell->sequence);
            if (board->queue)
                drops_collect(producer, cell);
            return lend(producer, cell, out);
        }
        if (board->queue && n_published - cell->sequence > BOARD_OLD_AGE)
            board_note_age(board, own_index(cell), cell->sequence);
        if (!thorough && cell->sequence >= producer->last_reclaimed)
            break;
    }
    return NOT_YET;
}

static int try_acquire(struct party *party, void *out, bool thorough)
{
    gpupool_producer *producer = producer_of(party);

    int rc = producer_check_health(producer);
    if (rc != 0)
        return rc;
    if (!producer_has_started(producer) || !producer_has_kept_consumers(producer))
        return NOT_YET;
    if (!list_is_empty(&producer->unused))
        return lend(producer, list_first(&producer->unused, struct own_cell, link), out);

    return reclaim(producer, thorough, out);
}

gpupool_status gpupool_acquire(gpupool_producer *producer, int timeout_ms, gpupool_cell *out)
{
    int rc = party_check((struct party *)producer, out, __func__);
    if (rc == 0)
        rc = cells_check_mapped(&producer->cells, &producer->party);
    if (rc != 0)
        return rc;
    board_prepare_log(&producer->cells.board, producer->n_sent); /* a small cell is sent at once */
    rc = try_acquire(&producer->party, out, false);
    if (rc == NOT_YET) {
        producer->crowded_until = producer->n_sent + (uint64_t)CROWDED_LAPS * producer->cells.board.n_cells;
        if (party_is_glancing(&producer->party, timeout_ms))
            return GPUPOOL_E_TIMEOUT;
        rc = producer_wait(producer, try_acquire, out, timeout_ms);
    }
    return rc == NOT_YET ? producer_explain_timeout(producer, false) : rc;
}

gpupool_status gpupool_discard(gpupool_producer *producer, gpupool_cell *cell)
{
    struct own_cell *own;

    int rc = producer_find_loan(producer, cell, __func__, &own);
    if (rc != 0)
        return rc;
    own->receipt = 0;
    list_append(&producer->unused, &own->link);
    producer_wake_self(producer);
    return GPUPOOL_OK;
}
