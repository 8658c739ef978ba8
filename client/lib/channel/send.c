/* Sending: at once, or through the outbox, which keeps the order of the calls whatever streams they name. */
#include "client/lib/channel/producer.h"

enum {
    MAX_PREPARED = 3
};

static void publish(gpupool_producer *producer, const struct own_cell *cell)
{
    board_publish(&producer->cells.board, own_index(cell), cell->sequence);
    hub_wake(producer->party.hub, producer->party.bell);
}

/* With the callback lock held. */
static void flush_outbox(gpupool_producer *producer)
{
    while (!list_is_empty(&producer->outbox) && list_first(&producer->outbox, struct own_cell, outbox_link)->ready) {
        struct own_cell *cell = list_pop(&producer->outbox, struct own_cell, outbox_link);

        cell->ready = false;
        publish(producer, cell);
        atomic_store(&producer->n_published, cell->sequence + 1);
    }
    wake_sleepers(&producer->cells.board.head->sleeper);
}

static void enter_outbox(gpupool_producer *producer, struct own_cell *cell, bool ready)
{
    pthread_mutex_lock(&producer->party.callback_lock);
    cell->ready |= ready;
    list_append(&producer->outbox, &cell->outbox_link);
    flush_outbox(producer);
    pthread_mutex_unlock(&producer->party.callback_lock);
}

/* A cell whose work failed may be half written. It never becomes ready, and so holds back all that follow. */
static void stream_reached(void *arg, bool failed)
{
    struct own_cell *cell = arg;
    gpupool_producer *producer = cell->producer;

    pthread_mutex_lock(&producer->party.callback_lock);
    if (!producer->party.closed) {
        cell->ready = !failed;
        if (failed) {
            party_fail(&producer->party, GPUPOOL_E_DRIVER);
            atomic_store(&producer->has_faulted, true);
        }
        flush_outbox(producer);
    }
    pthread_mutex_unlock(&producer->party.callback_lock);
    party_unref(&producer->party);
}

static int check_send(gpupool_producer *producer, const gpupool_cell *cell, const char *call, struct own_cell **own)
{
    int rc = producer_find_loan(producer, cell, call, own);
    if (rc != 0)
        return rc;
    board_prepare_log(&producer->cells.board, producer->n_sent);
    if (atomic_load_explicit(&producer->party.failure, memory_order_relaxed))
        return party_failure(&producer->party);
    if (cell->size > producer->cells.layout.size)
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "the cell's size is %zu bytes, but it has room for only %zu", cell->size,
                         (size_t)producer->cells.layout.size);
    return 0;
}

/*
 * Has the cells that are next to be acquired on their way to this core meanwhile. In a crowded channel most of those
 * are still to be read, and fetching them would take their cache lines from the slower side.
 */
static void prepare_next(gpupool_producer *producer)
{
    unsigned most = producer->n_sent < producer->crowded_until ? 1 : MAX_PREPARED;
    unsigned left = (unsigned)min_u64(producer->cells.board.n_cells / 4, most);

    list_for_each(struct own_cell, cell, &producer->sent, link) {
        if (left-- == 0 || cell->sequence + 1 == producer->n_sent)
            break;
        board_prepare(&producer->cells.board, own_index(cell));
    }
}

/* `ready`: there is no GPU work to wait for. */
static void send_cell(gpupool_producer *producer, struct own_cell *own, gpupool_cell *cell, bool ready)
{
    board_describe(&producer->cells.board, cell->index, cell->size, cell->meta);
    board_set_record(&producer->cells.board, cell->index, cell->reserved[CELL_RECORD]);
    own->receipt = 0;
    own->sequence = cell->sequence = producer->n_sent++;
    list_append(&producer->sent, &own->link);
    if (ready && atomic_load_explicit(&producer->n_published, memory_order_acquire) == own->sequence) {
        publish(producer, own);
        atomic_store_explicit(&producer->n_published, producer->n_sent, memory_order_relaxed);
        producer_wake_self(producer); /* a cell that nobody is owed is free again at once */
    } else {
        enter_outbox(producer, own, ready);
    }
    prepare_next(producer);
}

gpupool_status gpupool_send(gpupool_producer *producer, gpupool_cell *cell)
{
    struct own_cell *own;

    int rc = check_send(producer, cell, __func__, &own);
    if (rc == 0)
        rc = cells_await_default_stream(&producer->cells);
    if (rc == 0)
        send_cell(producer, own, cell, true);
    return rc;
}

gpupool_status gpupool_send_async(gpupool_producer *producer, gpupool_cell *cell, gpupool_stream stream)
{
    struct own_cell *own;
    struct order order;

    int rc = check_send(producer, cell, __func__, &own);
    if (rc == 0)
        rc = party_order(&producer->party, producer->cells.gpu, stream, &order, thread_error());
    /* The callback may run before the cell is in the outbox, and then only marks it. */
    if (rc == 0 && order.n_streams > 0)
        rc = party_after(&producer->party, &order, stream_reached, own, thread_error());
    if (rc == 0)
        send_cell(producer, own, cell, order.n_streams == 0);
    return rc;
}
