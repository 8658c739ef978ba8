#include "daemon/channel/listing.h"

#include <stdlib.h>

#include "daemon/channel/consumer.h"
#include "daemon/channel/producer.h"

/* One channel's message, with all that it points to. */
struct entry {
    Wire__ChannelInfo info; /* first, so that freeing it frees the entry */
    Wire__ChannelParty *producers[GPUPOOL_MAX_PRODUCERS];
    Wire__ChannelParty *consumers[GPUPOOL_MAX_CONSUMERS];
    Wire__QueueCounts total, queues[GPUPOOL_MAX_PRODUCERS];
    Wire__ChannelParty parties[];
};

/* Adds the cells that each consumer's port has of it to `held`. */
static void describe_producer(struct producer *producer, unsigned held[GPUPOOL_MAX_CONSUMERS], Wire__ChannelParty *out)
{
    struct board board = producer_board(producer);
    struct board_census census;

    board_count(&board, &census);
    for (unsigned port = 0; port < GPUPOOL_MAX_CONSUMERS; port++)
        held[port] += census.held[port];
    wire__channel_party__init(out);
    out->id = producer->id;
    out->label = producer->label;
    out->pid = producer->pid;
    out->uid = producer->node->tenant->id;
    if (atomic_load(&board.head->stage) == BOARD_FINISHED)
        out->state = WIRE__CHANNEL_PARTY__STATE__FINISHED;
    if (!producer_is_joined(producer))
        out->state = WIRE__CHANNEL_PARTY__STATE__LEFT;
    out->in_flight = census.in_flight;
    out->device = producer->node->device->name;
    out->cell_size = producer->cell_size;
    out->bytes = producer->node->size;
    out->sent = atomic_load(&board.head->sent);
    out->cells = producer->n_cells;
}

static void describe_consumer(const struct consumer *consumer, unsigned held, Wire__ChannelParty *out)
{
    const struct hub_consumer *counts = &channel_hub(consumer->channel)->consumers[consumer->port];
    struct session *session = consumer->hold.session;

    wire__channel_party__init(out);
    out->id = consumer->id;
    out->label = session->label;
    out->pid = (uint32_t)session->peer.pid;
    out->uid = session->tenant->id;
    if (consumer->state == CONSUMER_STOPPED)
        out->state = WIRE__CHANNEL_PARTY__STATE__FINISHED;
    out->in_flight = held;
    out->latest = consumer->latest;
    out->received = atomic_load(&counts->received);
    out->skipped = atomic_load(&counts->skipped);
}

static void describe_queue(const struct channel *channel, struct entry *entry)
{
    Wire__QueueCounts *total = entry->info.queue = &entry->total;
    size_t n = 0;

    wire__queue_counts__init(total);
    total->requeued = channel->tally.requeued;
    total->dropped = channel->tally.dropped;
    for_each_party(const struct producer, producer, channel->producers) {
        gpupool_queue_counts counts = producer_count_queue(producer);
        Wire__QueueCounts *own = &entry->queues[n];

        wire__queue_counts__init(own);
        own->waiting = counts.waiting;
        own->deliveries = counts.deliveries;
        own->requeued = counts.requeued;
        own->dropped = counts.dropped;
        entry->producers[n++]->queue = own;
        total->waiting += counts.waiting;
        total->deliveries = max_u64(total->deliveries, counts.deliveries);
        total->requeued += counts.requeued;
        total->dropped += counts.dropped;
    }
}

static size_t count_parties(const struct channel *channel)
{
    size_t n = 0;

    for_each_party(const struct producer, producer, channel->producers)
        n++;
    for_each_party(const struct consumer, consumer, channel->consumers)
        n++;
    return n;
}

/* NULL if out of heap. */
static Wire__ChannelInfo *describe(struct channel *channel)
{
    struct entry *entry = malloc(sizeof(*entry) + count_parties(channel) * sizeof(entry->parties[0]));
    unsigned held[GPUPOOL_MAX_CONSUMERS] = {0};

    if (!entry)
        return NULL;
    Wire__ChannelParty *party = entry->parties;
    Wire__ChannelInfo *info = &entry->info;
    wire__channel_info__init(info);
    info->name = channel->name;
    info->owner = channel->access.owner;
    info->group = channel->access.group;
    info->mode = channel->access.mode;
    info->delivery = (Wire__Delivery)channel->delivery;
    info->sent = channel->tally.sent;
    info->skipped = channel->tally.skipped;
    info->producers = entry->producers;
    info->consumers = entry->consumers;

    for_each_party(struct producer, producer, channel->producers) {
        describe_producer(producer, held, party);
        info->sent += producer_is_joined(producer) ? party->sent : 0;
        info->producers[info->n_producers++] = party++;
    }
    for_each_party(const struct consumer, consumer, channel->consumers) {
        if (consumer->state == CONSUMER_GONE)
            continue;
        describe_consumer(consumer, held[consumer->port], party);
        info->skipped += party->skipped;
        info->consumers[info->n_consumers++] = party++;
    }
    if (channel->delivery == GPUPOOL_DELIVERY_QUEUE)
        describe_queue(channel, entry);
    return info;
}

static bool is_listed(const struct channel *channel, const struct channel *only, const struct peer *peer)
{
    return (!only || channel == only) &&
           (peer_may_list(peer, channel->core, channel->access.owner) ||
            access_allows(&channel->access, peer, ACCESS_READ) || access_allows(&channel->access, peer, ACCESS_WRITE));
}

static int find_named(struct channels *channels, const Wire__ChannelName *name, const struct peer *peer,
                      struct channel **out, struct error *err)
{
    int rc = channel_find_named(channels, name, peer, out, err);
    if (rc != 0 || is_listed(*out, NULL, peer))
        return rc;
    return access_check((*out)->core, &(*out)->access, peer, ACCESS_READ, "see", "channel", name->name, err);
}

int listing_handle(struct channels *channels, struct request *request, const Wire__ChannelName *name, struct error *err)
{
    Wire__ChannelListing listing = WIRE__CHANNEL_LISTING__INIT;
    Wire__ChannelReply body = WIRE__CHANNEL_REPLY__INIT;
    const struct peer *peer = &request->session->peer;
    struct channel *only = NULL;
    size_t n = 0;

    int rc = name->name[0] ? find_named(channels, name, peer, &only, err) : 0;
    if (rc != 0)
        return rc;
    list_for_each(struct channel, channel, &channels->all, link)
        n += is_listed(channel, only, peer);
    listing.channels = calloc(n + 1, sizeof(*listing.channels));
    if (!listing.channels)
        return error_no_heap(err);

    list_for_each(struct channel, channel, &channels->all, link)
        if (rc == 0 && is_listed(channel, only, peer) && !(listing.channels[listing.n_channels++] = describe(channel)))
            rc = error_no_heap(err);
    body.listing = &listing;
    if (rc == 0)
        channel_reply(request->session, request->message->id, &body, &(struct reply){REPLY_INIT});
    for (size_t i = 0; i < listing.n_channels; i++)
        free(listing.channels[i]);
    free(listing.channels);
    return rc;
}
