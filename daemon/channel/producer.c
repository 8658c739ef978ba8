#include "daemon/channel/producer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/channel/consumer.h"
#include "daemon/server/record.h"
#include "proto/channel_record.h"

struct producer *producer_find(const struct channel *channel, uint64_t id)
{
    for_each_party(struct producer, producer, channel->producers)
        if (producer->id == id)
            return producer;
    return NULL;
}

void producer_free(struct producer *producer)
{
    arrival_end(&producer->arrival, false);
    if (producer->is_hidden)
        list_remove(&producer->recorded.link);
    if (producer->node) {
        struct ledger *ledger = producer->node->device->core->ledger;

        ledger_erase(ledger, &producer->slot);
        shared_destroy(&producer->shared, ledger);
        node_unref(producer->node);
    }
    if (producer->channel)
        producer->channel->producers[producer->port] = NULL;
    charge_refund(&producer->object);
    charge_refund(&producer->descriptor);
    free(producer);
}

/* ---- Leaving ---- */

void producer_leave(struct producer *producer)
{
    struct tally *tally = &producer->channel->tally;
    struct board board = producer_board(producer);
    uint32_t stage = atomic_load(&board.head->stage);
    uint64_t bit = port_bit(producer->port);

    board_mend(&board);
    if (stage == BOARD_FINISHED) {
        tally->finished++;
    } else if (stage != BOARD_OPENING || (tally->replacing & bit)) {
        tally->vacancies++;
    }
    tally->joined &= ~bit;
    tally->sent += atomic_load(&board.head->sent);
    channel_save(producer->channel);
}

bool producer_is_wanted(const struct producer *producer)
{
    struct board board = producer_board(producer);
    struct board_census census;

    if (producer_is_joined(producer))
        return true;
    for_each_party(struct consumer, consumer, producer->channel->consumers)
        if ((consumer->attached & port_bit(producer->port)) || consumer_wants(consumer, producer))
            return true;
    board_count(&board, &census);
    return board.queue && census.in_flight > 0 && !producer_is_out_of_reach(producer);
}

static void producer_end(struct hold *hold, enum hold_end how)
{
    struct producer *producer = container_of(hold, struct producer, hold);

    producer->held = false;
    if (!producer->channel) {
        producer_free(producer);
        return;
    }
    producer->node->tainted |= how != HOLD_RELEASED;
    if (how != HOLD_SHUTDOWN) {
        producer_leave(producer);
        channel_settle(producer->channel);
    }
}

/* Until it has exited it may be in the middle of a send. */
static bool has_port(const struct hold *hold)
{
    return container_of(hold, struct producer, hold)->channel != NULL;
}

static const struct hold_type producer_type = {.end = producer_end, .waits_for_exit = has_port};

/* ---- Joining ---- */

static int check_latest(const struct channel *channel, unsigned n_cells, struct error *err)
{
    uint64_t latest_held = channel ? consumers_latest_held(channel) : 0;

    if (n_cells > latest_held)
        return 0;
    return error_set(err, GPUPOOL_E_LIMIT,
                     "the `latest` consumers of channel '%s' may hold %" PRIu64
                     " cells, which would stall a producer of %u; give it at least %" PRIu64,
                     channel->name, latest_held, n_cells, latest_held + 1);
}

static int find_port(const struct channel *channel, unsigned *port, struct error *err)
{
    for (*port = 0; *port < GPUPOOL_MAX_PRODUCERS; ++*port)
        if (!channel || !channel->producers[*port])
            return 0;
    return error_set(err, GPUPOOL_E_LIMIT,
                     "channel '%s' has %d producers, which is the limit; those that have left count until their "
                     "cells are released: see gpupoolctl ls",
                     channel->name, GPUPOOL_MAX_PRODUCERS);
}

static int write_records(struct producer *producer, struct channel *channel, struct error *err)
{
    Wire__ChannelProducerRecord body = WIRE__CHANNEL_PRODUCER_RECORD__INIT;
    Wire__ChannelRecord record = WIRE__CHANNEL_RECORD__INIT;
    Wire__Node node;

    node_describe(producer->node, &node);
    body.id = producer->id;
    body.seat = producer->port;
    body.cell_size = producer->cell_size;
    body.cells = producer->n_cells;
    body.node = &node;
    body.label = producer->label;
    body.pid = producer->pid;
    record.body_case = WIRE__CHANNEL_RECORD__BODY_PRODUCER;
    record.producer = &body;
    int rc = channel_record(channel, &record, NULL, &producer->slot, err);
    if (rc != 0)
        return rc;
    record.body_case = WIRE__CHANNEL_RECORD__BODY_PRODUCING;
    record.producing = producer->id;
    return channel_record(channel, &record, &producer->hold, NULL, err);
}

static struct tally tally_with(const struct channel *channel, unsigned port)
{
    struct tally tally = channel->tally;
    uint64_t bit = port_bit(port);

    tally.joined |= bit;
    tally.superseded = ~tally.joined;
    tally.closed &= ~bit;
    tally.replacing &= ~bit;
    if (tally.vacancies > 0) {
        tally.vacancies--;
        tally.replacing |= bit;
    }
    return tally;
}

static void reveal(struct outbox_waiter *waiter)
{
    struct producer *producer = container_of(waiter, struct producer, recorded);
    struct hub *hub = channel_hub(producer->channel);

    producer->is_hidden = false;
    atomic_store(&hub->old_abort, atomic_load(&hub->last_abort));
    channel_announce(producer->channel);
}

static int take_port(struct producer *producer, struct channel *channel, struct error *err)
{
    int rc = shared_create(&producer->shared, channel->core->ledger, producer->id, board_size(producer->n_cells),
                           board_annex_size(producer->n_cells), err);
    if (rc != 0)
        return rc;
    struct board board = board_at(producer->shared.base, producer->n_cells, false);
    atomic_store(&board.head->stage, BOARD_OPENING);
    for_each_party(struct consumer, consumer, channel->consumers)
        if (consumer->state == CONSUMER_JOINED)
            board_admit(&board, consumer->port, consumer->latest);

    if (!channel->delivery && !producer->terms.delivery)
        producer->terms.delivery = GPUPOOL_DELIVERY_BROADCAST;
    rc = node_store(producer->node, err);
    if (rc == 0)
        rc = write_records(producer, channel, err);
    if (rc == 0)
        rc = channel_commit(channel, &producer->terms, tally_with(channel, producer->port), err);
    if (rc == 0) {
        producer->channel = channel;
        channel->producers[producer->port] = producer;
        producer->is_hidden = true;
        producer->recorded.reached = reveal;
        outbox_await(ledger_outbox(channel->core->ledger), &producer->recorded);
    }
    return rc;
}

/* The channel may have changed, come or gone while the node was being made. */
static int join(struct producer *producer, struct error *err)
{
    struct session *session = producer->hold.session;
    struct channel *channel;

    int rc = channel_consider(producer->channels, &producer->terms, session, &channel, err);
    if (rc == 0)
        rc = check_latest(channel, producer->n_cells, err);
    if (rc == 0)
        rc = find_port(channel, &producer->port, err);
    if (rc == 0 && !channel)
        rc = channel_create(producer->channels, &producer->terms, session->tenant, &channel, err);
    if (rc != 0)
        return rc;
    rc = take_port(producer, channel, err);
    channel_settle(channel);
    return rc;
}

Wire__ChannelCells producer_describe(const struct producer *producer, struct reply *reply,
                                     struct described_memory *memory)
{
    Wire__ChannelCells cells = WIRE__CHANNEL_CELLS__INIT;

    cells.producer = producer->id;
    cells.cell_size = producer->cell_size;
    cells.cells = producer->n_cells;
    cells.queue = producer->channel->delivery == GPUPOOL_DELIVERY_QUEUE;
    cells.memory = memory_describe(producer->node, reply, memory);
    cells.board_fd_index = reply->n_fds;
    reply->fds[reply->n_fds++] = producer->shared.fd;
    return cells;
}

static void send_joined(const struct producer *producer)
{
    Wire__ChannelReply body = WIRE__CHANNEL_REPLY__INIT;
    struct reply reply = {REPLY_INIT};
    struct described_memory memory;
    Wire__ChannelJoined joined = channel_describe(producer->channel, producer->port, &reply);
    Wire__ChannelCells cells = producer_describe(producer, &reply, &memory);

    body.joined = &joined;
    body.cells = &cells;
    channel_reply(producer->hold.session, hold_id(&producer->hold), &body, &reply);
}

static void node_claimed(void *arg, struct node *node, const struct error *refusal)
{
    struct producer *producer = arg;
    struct error err;

    arrival_end(&producer->arrival, true);
    producer->node = producer->hold.node = node;
    if (node && join(producer, &err) == 0) {
        send_joined(producer);
        return;
    }
    reply_error(producer->hold.session, hold_id(&producer->hold), node ? &err : refusal);
    hold_end(&producer->hold, HOLD_RELEASED);
}

static int check_request(struct channels *channels, const struct session *session, const Wire__ChannelProduce *produce,
                         struct terms *terms, struct claim_spec *spec, struct error *err)
{
    struct channel *channel;
    unsigned port;

    if (!cells_fit(produce->cell_size, produce->cells, BOARD_MAX_BYTES) ||
        (unsigned)produce->sharing > GPUPOOL_SHARING_VMM)
        return error_set(err, GPUPOOL_E_INVALID, "a producer cannot have %u cells of %" PRIu64 " bytes, shared as %u",
                         produce->cells, produce->cell_size, (unsigned)produce->sharing);
    int rc = terms_read(terms, produce->terms, session, ACCESS_WRITE, err);
    if (rc == 0)
        rc = channel_consider(channels, terms, session, &channel, err);
    if (rc == 0)
        rc = check_latest(channel, produce->cells, err);
    /* With `latest` consumers, the arrival itself may free a port. */
    if (rc == 0 && channel && consumers_latest_held(channel) == 0)
        rc = find_port(channel, &port, err);
    if (rc == 0)
        rc = server_device(channels->server, produce->device, &spec->device, err);
    if (rc == 0)
        rc = device_choose_kind(spec->device, (gpupool_sharing)produce->sharing, &spec->kind, err);
    spec->min_size = cell_stride(produce->cell_size) * produce->cells;
    return rc;
}

int producer_handle(struct channels *channels, struct request *request, const Wire__ChannelProduce *produce,
                    struct error *err)
{
    struct session *session = request->session;
    struct producer *producer = calloc(1, sizeof(*producer));
    struct claim_spec spec = {.tenant = session->tenant,
                              .asker = session,
                              .use = NODE_CHANNEL,
                              .timeout_ms = produce->timeout_ms,
                              .done = node_claimed,
                              .arg = producer};

    if (!producer)
        return error_no_heap(err);
    arrival_init(&producer->arrival);
    int rc = check_request(channels, session, produce, &producer->terms, &spec, err);
    if (rc == 0)
        rc = charge_take(&producer->object, session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        rc = charge_take(&producer->descriptor, session->tenant, RESOURCE_DESCRIPTORS, 1, err);
    if (rc == 0)
        rc = arrival_start(&producer->arrival, channels, &producer->terms, &spec, err);
    if (rc != 0) {
        producer_free(producer);
        return rc;
    }
    producer->channels = channels;
    producer->id = core_new_id(session->core);
    producer->cell_size = produce->cell_size;
    producer->n_cells = produce->cells;
    producer->pid = (uint32_t)session->peer.pid;
    memcpy(producer->label, session->label, sizeof(producer->label));
    producer->held = true;
    hold_begin(&producer->hold, &producer_type, session, request->message->id);
    return 0;
}

/* ---- Restoring ---- */

bool producer_restore(struct server *server, struct channel *channel, const Wire__ChannelProducerRecord *record,
                      ledger_slot slot)
{
    if (record->id == 0 || record->seat >= GPUPOOL_MAX_PRODUCERS || channel->producers[record->seat])
        return false;
    struct producer *producer = calloc(1, sizeof(*producer));
    if (!producer)
        return false;

    arrival_init(&producer->arrival);
    producer->node = record_restore_node(server, record->node, NODE_CHANNEL);
    if (!producer->node || !cells_fit(record->cell_size, record->cells, producer->node->size) ||
        !shared_restore(&producer->shared, server->core->ledger, record->id, board_size(record->cells))) {
        producer_free(producer);
        return false;
    }
    producer->node->tainted = true; /* who has it mapped may not all be on record */
    producer->channel = channel;
    producer->port = record->seat;
    producer->id = record->id;
    producer->cell_size = record->cell_size;
    producer->n_cells = record->cells;
    producer->pid = record->pid;
    producer->slot = slot;
    snprintf(producer->label, sizeof(producer->label), "%s", record->label);
    charge_force(&producer->object, producer->node->tenant, RESOURCE_OBJECTS, 1);
    charge_force(&producer->descriptor, producer->node->tenant, RESOURCE_DESCRIPTORS, 1);
    channel->producers[producer->port] = producer;
    return true;
}

bool producer_restore_hold(struct channel *channel, uint64_t id, struct session *session, uint64_t hold,
                           ledger_slot slot)
{
    struct producer *producer = producer_find(channel, id);

    if (!producer || producer->held || !producer_is_joined(producer))
        return false;
    producer->held = true;
    hold_begin(&producer->hold, &producer_type, session, hold);
    producer->hold.node = producer->node;
    producer->hold.slot = slot;
    return true;
}
