/* Opening, stopping and closing a consumer. */
#include <gpupool/binding.h>
#include <stdlib.h>

#include "client/lib/channel/sources.h"
#include "client/lib/session/fork.h"

/* `unfinished`: the program has not said that it is through with the cells that it holds. */
static void consumer_close(gpupool_consumer *consumer, bool unfinished)
{
    if (!consumer || consumer->party.pool->forked)
        return;

    atomic_store(&consumer->leaving, true);
    pthread_mutex_lock(&consumer->lock);
    consumer->closing = true;
    pthread_mutex_unlock(&consumer->lock);

    channels_remove_party(&consumer->party);
    unsigned flags = party_quiesce(&consumer->party);
    sources_close(consumer, flags, unfinished || (flags & RELEASE_TAINTED));
    fd_close(consumer->poll_fd);
    party_leave(&consumer->party, flags);
}

static void close_party(struct party *party)
{
    consumer_close(consumer_of(party), true);
}

static const struct cells *cells_of(struct party *party, const gpupool_cell *cell)
{
    gpupool_consumer *consumer = consumer_of(party);
    _Atomic uint64_t *receipt = consumer_find_receipt(consumer, cell);

    if (!receipt || atomic_load(receipt) != cell->reserved[CELL_RECEIPT])
        return NULL;
    return &consumer->ports[cell->reserved[CELL_PORT]].source->cells;
}

static const struct party_type consumer_type = {.close = close_party, .cells_of = cells_of, .tend = sources_tend};

static gpupool_consumer *consumer_new(const gpupool_channel_options *options)
{
    gpupool_consumer *consumer = calloc(1, sizeof(*consumer));
    if (!consumer)
        return NULL;

    consumer->latest = options->latest != 0;
    consumer->max_held = options->max_held ? options->max_held : consumer->latest;
    consumer->min_producers = options->min_producers ? options->min_producers : 1;
    consumer->poll_fd = -1;
    pthread_mutex_init(&consumer->lock, NULL);
    return consumer;
}

static int join(gpupool_consumer *consumer, struct terms *terms, struct error *err)
{
    Wire__ChannelConsume consume = WIRE__CHANNEL_CONSUME__INIT;
    struct call call = {CALL_INIT};

    consume.terms = &terms->wire;
    consume.latest = consumer->latest;
    consume.max_held = consumer->latest ? consumer->max_held : 0;
    int rc =
        party_join(&consumer->party, &call, &CHANNEL_REQUEST(CONSUME, .consume = &consume), GPUPOOL_MAX_CONSUMERS, err);
    if (rc != 0)
        return rc;
    call_end(&call);
    consumer->abort_at_join = atomic_load(&consumer->party.hub->consumers[consumer->party.port].abort_at_join);
    channels_add_party(&consumer->party);
    rc = sources_attach(consumer, err);
    return rc == GPUPOOL_E_NO_DAEMON ? 0 : rc; /* the background thread goes on when it is back */
}

gpupool_status gpupool_consumer_open(gpupool *pool, const char *name, const gpupool_channel_options *options,
                                     gpupool_consumer **out)
{
    struct error *err = thread_error();
    struct terms terms;

    int rc = terms_read(&terms, pool, name, options, err);
    if (rc != 0)
        return rc;
    if (!out)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_consumer_open() was given no place for the consumer");
    gpupool_consumer *consumer = consumer_new(&terms.options);
    if (!consumer)
        return error_no_heap(err);

    rc = party_init(&consumer->party, &consumer_type, pool, &terms, err);
    if (rc == 0)
        rc = join(consumer, &terms, err);
    if (rc != 0)
        gpupool_consumer_close(consumer);
    else
        *out = consumer;
    return rc;
}

/* The part of stopping that needs no daemon. Afterwards no further producer's cells are mapped. */
static void stop_locally(gpupool_consumer *consumer)
{
    party_fail(&consumer->party, GPUPOOL_E_CLOSED);
    atomic_store(&consumer->leaving, true);
    pthread_mutex_lock(&consumer->lock);
    sources_stop(consumer);
    pthread_mutex_unlock(&consumer->lock);
}

gpupool_status gpupool_consumer_stop(gpupool_consumer *consumer)
{
    struct party *party = (struct party *)consumer;
    struct call call = {CALL_INIT};

    int rc = party_check(party, consumer, __func__);
    if (rc != 0)
        return rc;
    waits_begin(party->pool);
    stop_locally(consumer);
    rc = channel_call(party->pool, &call, &CHANNEL_REQUEST(STOP, .stop = party->hold), thread_error());
    call_end(&call);
    channels_schedule(party);
    return rc;
}

int gpupool_consumer_abandon(gpupool_consumer *consumer)
{
    if (!consumer || consumer->party.pool->forked)
        return 0;
    struct party *party = &consumer->party;
    stop_locally(consumer);

    /* A daemon that misses the request learns when the consumer is closed. */
    channel_post(party->pool, &CHANNEL_REQUEST(STOP, .stop = party->hold));
    channels_schedule(party);
    return party->uses_gpu;
}

void gpupool_consumer_close(gpupool_consumer *consumer)
{
    consumer_close(consumer, false);
}
