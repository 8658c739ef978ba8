#include <inttypes.h>

#include "client/ctl/models/listing.h"
#include "client/ctl/output.h"
#include "client/ctl/tenants.h"

static const char *delivery_name(gpupool_delivery delivery)
{
    return delivery == GPUPOOL_DELIVERY_BROADCAST ? "broadcast" : delivery == GPUPOOL_DELIVERY_QUEUE ? "queue" : NULL;
}

static const char *state_name(gpupool_party_state state)
{
    return state == GPUPOOL_PARTY_JOINED ? "joined" : state == GPUPOOL_PARTY_FINISHED ? "finished" : "left";
}

static void add_channel_row(struct table *table, const gpupool_channel_info *channel)
{
    const char *delivery = delivery_name(channel->delivery);

    table_cell(table, "%s", channel->name);
    table_cell(table, "%s", user_text(channel->uid).chars);
    table_cell(table, "%03o", channel->mode);
    table_cell(table, "%s", delivery ? delivery : "-");
    table_size(table, channel->bytes);
    table_cell(table, "%" PRIu64, channel->cells);
    table_cell(table, "%" PRIu64, channel->in_flight);
    table_cell(table, "%" PRIu64, channel->sent);
    table_cell(table, "%" PRIu64, channel->skipped);
}

/* Prints nothing unless there is a queue. */
static void print_queues(const gpupool_channel_info *channels, size_t count)
{
    size_t first = 0;

    while (first < count && channels[first].delivery != GPUPOOL_DELIVERY_QUEUE)
        first++;
    if (first == count)
        return;

    struct table table = table_new("QUEUE,>WAITING,>DELIVERIES,>REQUEUED,>DROPPED,STATE");
    for (const gpupool_channel_info *channel = channels + first; channel < channels + count; channel++) {
        if (channel->delivery != GPUPOOL_DELIVERY_QUEUE)
            continue;
        table_cell(&table, "%s", channel->name);
        table_cell(&table, "%" PRIu64, channel->queue.waiting);
        table_cell(&table, "%" PRIu64, channel->queue.deliveries);
        table_cell(&table, "%" PRIu64, channel->queue.requeued);
        table_cell(&table, "%" PRIu64, channel->queue.dropped);
        table_cell(&table, "%s", channel->n_consumers > 0 ? "served" : "no consumer");
    }
    putchar('\n');
    table_print(&table, stdout, 0);
}

static void add_party_row(struct table *table, const char *channel, const gpupool_party_info *party, bool produces)
{
    table_cell(table, "%s", channel);
    table_cell(table, "%s", produces ? "producer" : party->latest ? "latest consumer" : "consumer");
    table_cell(table, "%" PRIu32, party->pid);
    table_cell(table, "%s", party->label);
    table_cell(table, "%s", state_name(party->state));
    table_cell(table, "%u", party->in_flight);
    if (produces)
        table_cell(table, "sent %" PRIu64 " through %u x %s on %s", party->sent, party->cells,
                   size_text(party->cell_size).chars, party->device);
    else
        table_cell(table, "received %" PRIu64 ", skipped %" PRIu64, party->received, party->skipped);
}

void channels_print(const gpupool_channel_info *channels, size_t count)
{
    struct table table = table_new("CHANNEL,OWNER,MODE,DELIVERY,>SIZE,>CELLS,>IN FLIGHT,>SENT,>SKIPPED");

    for (size_t i = 0; i < count; i++)
        add_channel_row(&table, &channels[i]);
    table_print(&table, stdout, 0);
    print_queues(channels, count);

    table = table_new("CHANNEL,PARTY,>PID,LABEL,STATE,>IN FLIGHT,CELLS");
    for (const gpupool_channel_info *channel = channels; channel < channels + count; channel++) {
        for (size_t i = 0; i < channel->n_producers; i++)
            add_party_row(&table, channel->name, &channel->producers[i], true);
        for (size_t i = 0; i < channel->n_consumers; i++)
            add_party_row(&table, channel->name, &channel->consumers[i], false);
    }
    putchar('\n');
    table_print(&table, stdout, 0);
}

static void set_queue_counts(json_t *object, const gpupool_queue_counts *queue)
{
    json_set_number(object, "waiting", queue->waiting);
    json_set_number(object, "deliveries", queue->deliveries);
    json_set_number(object, "requeued", queue->requeued);
    json_set_number(object, "dropped", queue->dropped);
}

static json_t *party_json(const gpupool_party_info *party, bool produces)
{
    json_t *object = must(json_object());

    json_set_id(object, "id", party->id);
    json_set_number(object, "pid", party->pid);
    json_set_number(object, "uid", party->uid);
    json_set_text(object, "label", party->label);
    json_set_text(object, "state", state_name(party->state));
    json_set_number(object, "in_flight", party->in_flight);
    if (produces) {
        json_set_text(object, "device", party->device);
        json_set_number(object, "cells", party->cells);
        json_set_number(object, "cell_bytes", party->cell_size);
        json_set_number(object, "reserved_bytes", party->bytes);
        json_set_number(object, "sent", party->sent);
        set_queue_counts(object, &party->queue);
    } else {
        json_set(object, "latest", json_boolean(party->latest));
        json_set_number(object, "received", party->received);
        json_set_number(object, "skipped", party->skipped);
    }
    return object;
}

json_t *channel_json(const gpupool_channel_info *channel)
{
    json_t *object = must(json_object());

    json_set_text(object, "name", channel->name);
    json_set_access(object, channel->uid, channel->gid, channel->mode);
    json_set_text(object, "delivery", delivery_name(channel->delivery));
    json_set_number(object, "reserved_bytes", channel->bytes);
    json_set_number(object, "cells", channel->cells);
    json_set_number(object, "in_flight", channel->in_flight);
    json_set_number(object, "sent", channel->sent);
    json_set_number(object, "skipped", channel->skipped);
    set_queue_counts(object, &channel->queue);
    json_t *producers = json_set_array(object, "producers");
    for (size_t i = 0; i < channel->n_producers; i++)
        json_push(producers, party_json(&channel->producers[i], true));
    json_t *consumers = json_set_array(object, "consumers");
    for (size_t i = 0; i < channel->n_consumers; i++)
        json_push(consumers, party_json(&channel->consumers[i], false));
    return object;
}
