#include "daemon/channel/consumer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/channel/producer.h"

void consumer_free(struct consumer *consumer)
{
    list_remove(&consumer->recorded.link);
    if (consumer->channel)
        consumer->channel->consumers[consumer->port] = NULL;
    charge_refund(&consumer->object);
    free(consumer);
}

bool consumer_wants(const struct consumer *consumer, const struct producer *producer)
{
    struct board board = producer_board(producer);
    struct board_reader reader;

    if (consumer->state != CONSUMER_JOINED)
        return false;
    if (producer_is_joined(producer))
        return true;
    if (board.queue && producer_is_out_of_reach(producer))
        return false;
    if (consumer->latest && (producer->channel->tally.superseded & port_bit(producer->port)))
        return false;
    board_reader_init(&reader, &board, consumer->port, consumer->latest);
    return board_has_more(&board, &reader);
}

uint64_t consumers_latest_held(const struct channel *channel)
{
    uint64_t held = 0;

    for_each_party(const struct consumer, consumer, channel->consumers)
        if (consumer->latest && consumer->state != CONSUMER_GONE)
            held += consumer->max_held;
    return held;
}

/* ---- Leaving ---- */

void consumer_withdraw(struct channel *channel, unsigned port)
{
    const struct consumer *consumer = channel->consumers[port];
    uint64_t in_use = consumer && consumer->state == CONSUMER_STOPPED ? consumer->attached : 0;

    for_each_party(struct producer, producer, channel->producers) {
        struct board board = producer_board(producer);

        if (in_use & port_bit(producer->port))
            board_exclude(&board, port);
        else
            board_dismiss(&board, port, true);
    }
    if (!consumer || consumer->state == CONSUMER_GONE)
        hub_leave_end(channel_hub(channel), port);
}

static void consumer_end(struct hold *hold, enum hold_end how)
{
    struct consumer *consumer = container_of(hold, struct consumer, hold);
    struct channel *channel = consumer->channel;

    consumer->state = CONSUMER_GONE;
    if (!channel) {
        consumer_free(consumer);
    } else if (how != HOLD_SHUTDOWN) {
        consumer_withdraw(channel, consumer->port);
        if (channel->delivery == GPUPOOL_DELIVERY_QUEUE)
            hub_wake_all(channel_hub(channel), channel->bell);
        channel->tally.skipped += atomic_load(&channel_hub(channel)->consumers[consumer->port].skipped);
        channel_save(channel);
        channel_settle(channel);
    }
}

/* Until it has exited, it or its GPU work may be reading cells. */
bool consumer_waits_for_exit(const struct hold *hold)
{
    (void)hold;
    return true;
}

static const struct hold_type consumer_type = {.end = consumer_end, .waits_for_exit = consumer_waits_for_exit};

int consumer_find(struct session *session, uint64_t hold, struct consumer **out, struct error *err)
{
    struct hold *found = hold_find(session, hold, &consumer_type);

    if (!found)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "the daemon does not know this consumer, as it was started afresh; open the channel again");
    *out = container_of(found, struct consumer, hold);
    return 0;
}

static int write_record(struct consumer *consumer, struct channel *channel, bool stopped, struct error *err)
{
    Wire__ChannelConsumerRecord body = WIRE__CHANNEL_CONSUMER_RECORD__INIT;
    Wire__ChannelRecord record = WIRE__CHANNEL_RECORD__INIT;

    body.id = consumer->id;
    body.seat = consumer->port;
    body.latest = consumer->latest;
    body.max_held = consumer->max_held;
    body.stopped = stopped;
    record.body_case = WIRE__CHANNEL_RECORD__BODY_CONSUMER;
    record.consumer = &body;
    return channel_record(channel, &record, &consumer->hold, NULL, err);
}

int consumer_handle_stop(struct request *request, uint64_t hold, struct error *err)
{
    struct consumer *consumer;

    int rc = consumer_find(request->session, hold, &consumer, err);
    if (rc == 0)
        rc = write_record(consumer, consumer->channel, true, err);
    if (rc != 0)
        return rc;
    consumer->state = CONSUMER_STOPPED;
    consumer_withdraw(consumer->channel, consumer->port);
    channel_settle(consumer->channel);
    channel_reply_empty(request);
    return 0;
}

int consumer_handle_dropped(struct request *request, uint64_t hold, struct error *err)
{
    struct consumer *consumer;

    int rc = consumer_find(request->session, hold, &consumer, err);
    if (rc != 0)
        return rc;
    channel_settle(consumer->channel);
    channel_reply_empty(request);
    return 0;
}

/* ---- Joining ---- */

static int check_latest(const struct channel *channel, unsigned max_held, struct error *err)
{
    uint64_t held = consumers_latest_held(channel);

    for_each_party(const struct producer, producer, channel->producers)
        if (producer_is_joined(producer) && held + max_held >= producer->n_cells)
            return error_set(err, GPUPOOL_E_LIMIT,
                             "a producer of channel '%s' has %u cells, and other `latest` consumers may hold %" PRIu64
                             ", so one with a max_held of %u could stall it; give it more cells, or lower max_held",
                             channel->name, producer->n_cells, held, max_held);
    return 0;
}

static int check_room(const struct channel *channel, struct consumer *consumer, struct error *err)
{
    while (consumer->port < GPUPOOL_MAX_CONSUMERS && channel->consumers[consumer->port])
        consumer->port++;
    if (consumer->port == GPUPOOL_MAX_CONSUMERS)
        return error_set(err, GPUPOOL_E_LIMIT, "channel '%s' has %d consumers, which is the limit", channel->name,
                         GPUPOOL_MAX_CONSUMERS);
    return consumer->latest ? check_latest(channel, consumer->max_held, err) : 0;
}

/* A queue keeps each cell until it is taken, so there a consumer that skips would hold the producers back. */
static int require_broadcast(struct channels *channels, struct terms *terms, const struct session *session,
                             struct error *err)
{
    struct channel *channel;

    int rc = channel_consider(channels, terms, session, &channel, err);
    if (rc != 0)
        return rc;
    if (terms->delivery == GPUPOOL_DELIVERY_QUEUE || (channel && channel->delivery == GPUPOOL_DELIVERY_QUEUE))
        return error_set(err, GPUPOOL_E_INVALID,
                         "channel '%s' cannot have both queue delivery and a `latest` consumer, which would stall its "
                         "producers; use broadcast",
                         terms->name);
    terms->delivery = GPUPOOL_DELIVERY_BROADCAST;
    return 0;
}

/* Runs just before the reply goes. A producer that saw the consumer sooner would count on one that a kill takes away.
 */
static void admit(struct outbox_waiter *waiter)
{
    struct consumer *consumer = container_of(waiter, struct consumer, recorded);

    if (consumer->state != CONSUMER_JOINING)
        return;
    consumer->state = CONSUMER_JOINED;
    for_each_party(struct producer, producer, consumer->channel->producers) {
        struct board board = producer_board(producer);

        if (producer_is_joined(producer))
            board_admit(&board, consumer->port, consumer->latest);
    }
}

static void take_port(struct consumer *consumer, struct channel *channel)
{
    struct hub_consumer *shown = &channel_hub(channel)->consumers[consumer->port];

    consumer->channel = channel;
    channel->consumers[consumer->port] = consumer;
    atomic_store(&shown->received, 0);
    atomic_store(&shown->skipped, 0);
    atomic_store(&shown->abort_at_join, atomic_load(&channel_hub(channel)->last_abort));
    snprintf(shown->name, sizeof(shown->name), "%.*s", HUB_NAME_SIZE - 1, session_name(consumer->hold.session).chars);
    consumer->recorded.reached = admit;
    outbox_await(ledger_outbox(channel->core->ledger), &consumer->recorded);
}

static int join(struct channels *channels, struct consumer *consumer, struct terms *terms, struct error *err)
{
    struct session *session = consumer->hold.session;
    struct channel *channel;

    int rc = consumer->latest ? require_broadcast(channels, terms, session, err) : 0;
    if (rc == 0)
        rc = channel_consider(channels, terms, session, &channel, err);
    if (rc == 0)
        rc = charge_take(&consumer->object, session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        rc = channel ? check_room(channel, consumer, err)
                     : channel_create(channels, terms, session->tenant, &channel, err);
    if (rc != 0)
        return rc;
    rc = write_record(consumer, channel, false, err);
    if (rc == 0)
        rc = channel_commit(channel, terms, channel->tally, err);
    if (rc == 0)
        take_port(consumer, channel);
    channel_settle(channel);
    return rc;
}

int consumer_handle(struct channels *channels, struct request *request, const Wire__ChannelConsume *consume,
                    struct error *err)
{
    Wire__ChannelReply body = WIRE__CHANNEL_REPLY__INIT;
    struct reply reply = {REPLY_INIT};
    struct terms terms;

    int rc = terms_read(&terms, consume->terms, request->session, ACCESS_READ, err);
    if (rc != 0)
        return rc;
    if (consume->latest && (consume->max_held == 0 || consume->max_held >= GPUPOOL_MAX_CELLS))
        return error_set(err, GPUPOOL_E_LIMIT, "a `latest` consumer may hold from 1 to %d cells, not %u",
                         GPUPOOL_MAX_CELLS - 1, consume->max_held);
    struct consumer *consumer = calloc(1, sizeof(*consumer));
    if (!consumer)
        return error_no_heap(err);

    list_init(&consumer->recorded.link);
    consumer->id = core_new_id(request->session->core);
    consumer->latest = consume->latest;
    consumer->max_held = consume->max_held;
    hold_begin(&consumer->hold, &consumer_type, request->session, request->message->id);
    rc = join(channels, consumer, &terms, err);
    if (rc != 0) {
        hold_end(&consumer->hold, HOLD_RELEASED);
        return rc;
    }
    Wire__ChannelJoined joined = channel_describe(consumer->channel, consumer->port, &reply);
    body.joined = &joined;
    channel_reply(request->session, request->message->id, &body, &reply);
    return 0;
}

bool consumer_restore(struct channel *channel, const Wire__ChannelConsumerRecord *record, struct session *session,
                      uint64_t hold, ledger_slot slot)
{
    if (record->seat >= GPUPOOL_MAX_CONSUMERS || channel->consumers[record->seat])
        return false;
    struct consumer *consumer = malloc(sizeof(*consumer));
    if (!consumer)
        return false;

    *consumer = (struct consumer){.channel = channel,
                                  .port = record->seat,
                                  .id = record->id,
                                  .state = record->stopped ? CONSUMER_STOPPED : CONSUMER_JOINED,
                                  .latest = record->latest,
                                  .max_held = record->max_held};
    list_init(&consumer->recorded.link);
    charge_force(&consumer->object, session->tenant, RESOURCE_OBJECTS, 1);
    hold_begin(&consumer->hold, &consumer_type, session, hold);
    consumer->hold.slot = slot;
    channel->consumers[consumer->port] = consumer;
    return true;
}
