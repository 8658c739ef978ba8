/* Listing channels. The result is one block: the channels, their parties, and then all the text. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/channel/party.h"

struct cursor {
    gpupool_party_info *party;
    char *text;
};

static size_t parties_size(Wire__ChannelParty *const *parties, size_t n)
{
    size_t size = n * sizeof(gpupool_party_info);

    for (size_t i = 0; i < n; i++)
        size += strlen(parties[i]->label) + strlen(parties[i]->device) + 2;
    return size;
}

static const char *add_text(struct cursor *at, const char *text)
{
    char *copy = at->text;

    at->text = stpcpy(copy, text) + 1;
    return copy;
}

static gpupool_queue_counts queue_counts(const Wire__QueueCounts *wire)
{
    if (!wire)
        return (gpupool_queue_counts){0};
    return (gpupool_queue_counts){
        .waiting = wire->waiting, .deliveries = wire->deliveries, .requeued = wire->requeued, .dropped = wire->dropped};
}

static const gpupool_party_info *add_parties(struct cursor *at, Wire__ChannelParty *const *parties, size_t n)
{
    const gpupool_party_info *first = at->party;

    for (size_t i = 0; i < n; i++, at->party++) {
        const Wire__ChannelParty *wire = parties[i];

        *at->party = (gpupool_party_info){.id = wire->id,
                                          .pid = wire->pid,
                                          .uid = wire->uid,
                                          .state = (gpupool_party_state)wire->state,
                                          .in_flight = wire->in_flight,
                                          .cell_size = wire->cell_size,
                                          .bytes = wire->bytes,
                                          .sent = wire->sent,
                                          .cells = wire->cells,
                                          .latest = wire->latest,
                                          .received = wire->received,
                                          .skipped = wire->skipped,
                                          .queue = queue_counts(wire->queue)};
        at->party->label = add_text(at, wire->label);
        at->party->device = add_text(at, wire->device);
    }
    return first;
}

static void add_channel(struct cursor *at, const Wire__ChannelInfo *wire, gpupool_channel_info *out)
{
    *out = (gpupool_channel_info){.uid = wire->owner,
                                  .gid = wire->group,
                                  .mode = wire->mode,
                                  .delivery = (gpupool_delivery)wire->delivery,
                                  .sent = wire->sent,
                                  .skipped = wire->skipped,
                                  .n_producers = wire->n_producers,
                                  .n_consumers = wire->n_consumers,
                                  .queue = queue_counts(wire->queue)};
    out->name = add_text(at, wire->name);
    out->producers = add_parties(at, wire->producers, wire->n_producers);
    out->consumers = add_parties(at, wire->consumers, wire->n_consumers);
    for (size_t i = 0; i < out->n_producers; i++) {
        out->bytes += out->producers[i].bytes;
        out->cells += out->producers[i].cells;
        out->in_flight += out->producers[i].in_flight;
    }
}

static int compare_channels(const void *first, const void *second)
{
    const gpupool_channel_info *a = first, *b = second;

    return a->uid != b->uid ? (a->uid > b->uid) - (a->uid < b->uid) : strcmp(a->name, b->name);
}

static int copy_listing(const Wire__ChannelListing *listing, gpupool_channel_info **out, size_t *count,
                        struct error *err)
{
    size_t size = 1, n_parties = 0;

    if (!listing)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply lists no channels");
    for (size_t i = 0; i < listing->n_channels; i++) {
        const Wire__ChannelInfo *wire = listing->channels[i];

        size += sizeof(**out) + strlen(wire->name) + 1 + parties_size(wire->producers, wire->n_producers) +
                parties_size(wire->consumers, wire->n_consumers);
        n_parties += wire->n_producers + wire->n_consumers;
    }
    gpupool_channel_info *list = malloc(size);
    if (!list)
        return error_no_heap(err);

    struct cursor at = {.party = (gpupool_party_info *)(list + listing->n_channels)};
    at.text = (char *)(at.party + n_parties);
    for (size_t i = 0; i < listing->n_channels; i++)
        add_channel(&at, listing->channels[i], &list[i]);
    qsort(list, listing->n_channels, sizeof(*list), compare_channels);
    *out = list;
    *count = listing->n_channels;
    return 0;
}

gpupool_status gpupool_channel_list(gpupool *pool, const char *name, gpupool_channel_info **out, size_t *count)
{
    Wire__ChannelName wanted = WIRE__CHANNEL_NAME__INIT;
    struct error *err = thread_error();
    struct call call = {CALL_INIT};

    int rc = context_check(pool, err);
    if (rc == 0 && (!out || !count))
        rc = error_set(err, GPUPOOL_E_INVALID, "gpupool_channel_list() was given a NULL pointer");
    if (rc == 0 && name)
        rc = channel_name_to_wire(pool, name, &wanted, err);
    if (rc == 0)
        rc = channel_call(pool, &call, &CHANNEL_REQUEST(LIST, .list = &wanted), err);
    if (rc != 0)
        return rc;
    rc = copy_listing(call.reply->channel->listing, out, count, err);
    call_end(&call);
    return rc;
}

void gpupool_channel_list_free(gpupool_channel_info *list)
{
    free(list);
}
