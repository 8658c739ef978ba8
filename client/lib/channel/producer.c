/* Opening and closing a producer. */
#include "client/lib/channel/producer.h"

#include <stdlib.h>

#include "client/lib/channel/watcher.h"
#include "common/text.h"

static void close_party(struct party *party)
{
    gpupool_producer_close(producer_of(party));
}

static const struct cells *cells_of(struct party *party, const gpupool_cell *cell)
{
    return producer_has_lent(producer_of(party), cell) ? &producer_of(party)->cells : NULL;
}

const struct party_type producer_type = {.close = close_party, .cells_of = cells_of};

static int check_geometry(size_t cell_size, unsigned cells, const gpupool_channel_options *options, struct error *err)
{
    if (cell_size == 0 || cells == 0)
        return error_set(err, GPUPOOL_E_INVALID, "a producer needs at least one cell of at least one byte");
    if (cells > GPUPOOL_MAX_CELLS)
        return error_set(err, GPUPOOL_E_LIMIT, "a producer may have %d cells, not %u", GPUPOOL_MAX_CELLS, cells);
    if (!cells_fit(cell_size, cells, BOARD_MAX_BYTES))
        return error_set(err, GPUPOOL_E_NO_MEMORY, "no device has room for %u cells of %s", cells,
                         size_text(cell_size).chars);
    if (options->min_consumers > GPUPOOL_MAX_CONSUMERS || options->keep_consumers > GPUPOOL_MAX_CONSUMERS)
        return error_set(err, GPUPOOL_E_LIMIT, "a producer cannot wait for more than the %d consumers of a channel",
                         GPUPOOL_MAX_CONSUMERS);
    return 0;
}

static gpupool_producer *producer_new(unsigned n_cells, const gpupool_channel_options *options)
{
    gpupool_producer *producer = calloc(1, sizeof(*producer) + n_cells * sizeof(producer->own[0]));
    if (!producer)
        return NULL;

    producer->min_consumers = options->min_consumers;
    producer->keep_consumers = options->keep_consumers;
    list_init(&producer->unused);
    list_init(&producer->sent);
    list_init(&producer->outbox);
    for (unsigned index = 0; index < n_cells; index++) {
        producer->own[index].producer = producer;
        list_append(&producer->unused, &producer->own[index].link);
    }
    return producer;
}

static int join(gpupool_producer *producer, struct terms *terms, struct device *device, size_t cell_size,
                unsigned n_cells, struct error *err)
{
    gpupool *pool = producer->party.pool;
    Wire__ChannelProduce produce = WIRE__CHANNEL_PRODUCE__INIT;
    struct call call = {CALL_INIT, .slow = true};

    produce.terms = &terms->wire;
    produce.device = uuid_to_wire(&device->uuid);
    produce.cell_size = cell_size;
    produce.cells = n_cells;
    produce.sharing = (Wire__Sharing)pool->options.sharing;
    produce.timeout_ms = pool->options.alloc_timeout_ms;
    int rc =
        party_join(&producer->party, &call, &CHANNEL_REQUEST(PRODUCE, .produce = &produce), GPUPOOL_MAX_PRODUCERS, err);
    if (rc != 0)
        return rc;
    channels_add_party(&producer->party);
    rc = cells_map(&producer->cells, &producer->party, &call, false, err);
    call_end(&call);
    if (rc != 0)
        return rc;
    if (producer->cells.board.n_cells != n_cells || producer->cells.layout.size != cell_size)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon made cells other than those asked for");
    atomic_store(&producer->cells.board.head->stage, BOARD_RUNNING);
    return 0;
}

gpupool_status gpupool_producer_open(gpupool *pool, const char *name, int device, size_t cell_size, unsigned cells,
                                     const gpupool_channel_options *options, gpupool_producer **out)
{
    struct error *err = thread_error();
    struct device *home;
    struct terms terms;

    int rc = terms_read(&terms, pool, name, options, err);
    if (rc == 0 && !out)
        rc = error_set(err, GPUPOOL_E_INVALID, "gpupool_producer_open() was given no place for the producer");
    if (rc == 0)
        rc = check_geometry(cell_size, cells, &terms.options, err);
    if (rc == 0)
        rc = device_by_ordinal(pool, device, &home, err);
    if (rc != 0)
        return rc;
    gpupool_producer *producer = producer_new(cells, &terms.options);
    if (!producer)
        return error_no_heap(err);

    rc = party_init(&producer->party, &producer_type, pool, &terms, err);
    if (rc == 0)
        rc = join(producer, &terms, home, cell_size, cells, err);
    if (rc != 0)
        gpupool_producer_close(producer);
    else
        *out = producer;
    return rc;
}

gpupool_status gpupool_producer_cell(gpupool_producer *producer, unsigned index, gpupool_cell *out)
{
    int rc = party_check((struct party *)producer, out, __func__);
    if (rc == 0)
        rc = cells_check_mapped(&producer->cells, &producer->party);
    if (rc != 0)
        return rc;
    if (index >= producer->cells.board.n_cells)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "this producer has %u cells, so none has the index %u",
                         producer->cells.board.n_cells, index);
    *out = (gpupool_cell){.size = producer->cells.layout.size};
    cells_locate(&producer->cells, index, out);
    return GPUPOOL_OK;
}

gpupool_status gpupool_producer_fd(gpupool_producer *producer, int *out)
{
    int rc = party_check((struct party *)producer, out, __func__);
    if (rc == 0 && !producer->watcher)
        rc = watcher_start(&producer->watcher, &producer->party, &producer->cells.board, thread_error());
    if (rc == 0)
        *out = watcher_fd(producer->watcher);
    return rc;
}

void gpupool_producer_close(gpupool_producer *producer)
{
    if (!producer || producer->party.pool->forked)
        return;

    channels_remove_party(&producer->party);
    watcher_stop(producer->watcher);
    unsigned flags = party_quiesce(&producer->party);
    cells_unmap(&producer->cells, &producer->party);
    free(producer->drops.sequences);
    party_leave(&producer->party, flags);
}
