#include "daemon/channel/channel.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/channel/arrival.h"
#include "daemon/channel/consumer.h"
#include "daemon/channel/drops.h"
#include "daemon/channel/producer.h"
#include "daemon/log.h"
#include "daemon/server/record.h"
#include "proto/object_name.h"

enum {
    CHANNEL_DESCRIPTORS = 2 /* the hub and the bell */
};

static const char *delivery_name(gpupool_delivery delivery)
{
    return delivery == GPUPOOL_DELIVERY_QUEUE ? "queue" : "broadcast";
}

int terms_read(struct terms *out, const Wire__ChannelTerms *given, const struct session *session, unsigned rights,
               struct error *err)
{
    if (!given || !given->name || (unsigned)given->delivery > GPUPOOL_DELIVERY_QUEUE)
        return error_set(err, GPUPOOL_E_INVALID, "a channel needs a name, and a delivery that this daemon knows");
    int rc = name_check("channel", given->name->name, err);
    if (rc != 0)
        return rc;

    *out = (struct terms){.owner = given->name->has_owner ? given->name->owner : session->peer.tenant,
                          .delivery = (gpupool_delivery)given->delivery,
                          .rights = rights};
    snprintf(out->name, sizeof(out->name), "%s", given->name->name);
    if (out->owner != session->peer.tenant)
        return 0;
    out->has_group = given->has_group;
    out->has_mode = given->mode != 0;
    return access_init(&out->access, session, given->has_group, given->group, given->mode, err);
}

struct channel *channel_find(struct channels *channels, tenant_id owner, const char *name)
{
    list_for_each(struct channel, channel, &channels->all, link)
        if (channel->access.owner == owner && strcmp(channel->name, name) == 0)
            return channel;
    return NULL;
}

int channel_find_named(struct channels *channels, const Wire__ChannelName *name, const struct peer *peer,
                       struct channel **out, struct error *err)
{
    int rc = name_check("channel", name->name, err);
    if (rc != 0)
        return rc;
    *out = channel_find(channels, name->has_owner ? name->owner : peer->tenant, name->name);
    return *out ? 0 : error_set(err, GPUPOOL_E_NOT_FOUND, "there is no channel '%s'", name->name);
}

int channel_consider(struct channels *channels, const struct terms *terms, const struct session *session,
                     struct channel **out, struct error *err)
{
    struct channel *channel = *out = channel_find(channels, terms->owner, terms->name);

    if (!channel && terms->owner != session->peer.tenant)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "there is no channel '~%s/%s'; its owner must open it first",
                         tenant_word(session->core, terms->owner).chars, terms->name);
    if (!channel)
        return 0;
    int rc = access_check(channel->core, &channel->access, &session->peer, terms->rights,
                          terms->rights == ACCESS_WRITE ? "produce on" : "consume", "channel", channel->name, err);
    if (rc == 0 && terms->delivery && channel->delivery && terms->delivery != channel->delivery)
        return error_set(err, GPUPOOL_E_INVALID,
                         "channel '%s' has %s delivery, not %s; that lasts until all its parties have closed%s",
                         channel->name, delivery_name(channel->delivery), delivery_name(terms->delivery),
                         channel->delivery == GPUPOOL_DELIVERY_QUEUE
                             ? ", and its cells are consumed or removed with gpupoolctl rm"
                             : "");
    return rc;
}

struct channel *channel_new(struct channels *channels, uint64_t id)
{
    struct channel *channel = malloc(sizeof(*channel));

    if (channel) {
        *channel = (struct channel){.channels = channels, .core = channels->server->core, .id = id, .bell = -1};
        list_append(&channels->all, &channel->link);
    }
    return channel;
}

static int make_bell(struct channel *channel, struct error *err)
{
    channel->bell = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK);
    if (channel->bell < 0)
        return error_errno(err, "the daemon cannot make an eventfd for a channel");
    channel->bell_key = core_new_id(channel->core);
    return ledger_store_fd(channel->core->ledger, channel->bell_key, channel->bell, err);
}

int channel_create(struct channels *channels, const struct terms *terms, struct tenant *owner, struct channel **out,
                   struct error *err)
{
    struct channel *channel = channel_new(channels, core_new_id(channels->server->core));
    if (!channel)
        return error_no_heap(err);
    memcpy(channel->name, terms->name, sizeof(channel->name));
    channel->access = terms->access;

    int rc = charge_take(&channel->object, owner, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        rc = charge_take(&channel->descriptors, owner, RESOURCE_DESCRIPTORS, CHANNEL_DESCRIPTORS, err);
    if (rc == 0)
        rc = shared_create(&channel->hub, channel->core->ledger, channel->id, sizeof(struct hub),
                           sizeof(struct hub_annex), err);
    if (rc == 0)
        rc = make_bell(channel, err);
    if (rc != 0)
        channel_free(channel);
    else
        *out = channel;
    return rc;
}

void channel_free(struct channel *channel)
{
    struct ledger *ledger = channel->core->ledger;

    for_each_party(struct consumer, consumer, channel->consumers)
        consumer_free(consumer);
    for_each_party(struct producer, producer, channel->producers)
        producer_free(producer);
    ledger_erase(ledger, &channel->slot);
    shared_destroy(&channel->hub, ledger);
    if (channel->bell >= 0) {
        ledger_drop_fd(ledger, channel->bell_key);
        close(channel->bell);
    }
    charge_refund(&channel->object);
    charge_refund(&channel->descriptors);
    list_remove(&channel->link);
    free(channel);
}

/* The first that has not closed, for a message. NULL if there is none. */
static const struct session *first_party(const struct channel *channel)
{
    for_each_party(const struct producer, producer, channel->producers)
        if (producer->held)
            return producer->hold.session;
    for_each_party(const struct consumer, consumer, channel->consumers)
        return consumer->hold.session;
    return NULL;
}

int channel_handle_remove(struct channels *channels, struct request *request, const Wire__ChannelName *name,
                          struct error *err)
{
    const struct peer *peer = &request->session->peer;
    struct channel *channel;
    uint64_t waiting = 0;

    int rc = channel_find_named(channels, name, peer, &channel, err);
    if (rc == 0)
        rc = access_check(channel->core, &channel->access, peer, ACCESS_WRITE, "remove", "channel", channel->name, err);
    if (rc != 0)
        return rc;
    const struct session *party = first_party(channel);
    if (party)
        return error_set(err, GPUPOOL_E_DENIED,
                         "channel '%s' is open in %s; only one that has no producer or consumer can be removed",
                         channel->name, session_name(party).chars);

    for_each_party(const struct producer, producer, channel->producers)
        waiting += producer_count_queue(producer).waiting;
    log_info("%s has removed channel '~%s/%s' with its waiting cells: %" PRIu64, session_name(request->session).chars,
             tenant_word(channel->core, channel->access.owner).chars, channel->name, waiting);
    channel_free(channel);
    channel_reply_empty(request);
    return 0;
}

/* ---- The record ---- */

int channel_record(struct channel *channel, Wire__ChannelRecord *body, struct hold *hold, ledger_slot *slot,
                   struct error *err)
{
    Wire__Record record = WIRE__RECORD__INIT;

    body->channel = channel->id;
    record.body_case = WIRE__RECORD__BODY_CHANNEL;
    record.channel = body;
    return hold ? record_hold(hold, &record, err) : record_write(channel->core, slot, &record, err);
}

static int write_state(struct channel *channel, struct error *err)
{
    Wire__ChannelStateRecord state = WIRE__CHANNEL_STATE_RECORD__INIT;
    Wire__ChannelRecord record = WIRE__CHANNEL_RECORD__INIT;

    state.name = channel->name;
    state.owner = channel->access.owner;
    state.group = channel->access.group;
    state.mode = channel->access.mode;
    state.delivery = (Wire__Delivery)channel->delivery;
    state.bell = channel->bell_key;
    state.joined = channel->tally.joined;
    state.replacing = channel->tally.replacing;
    state.closed = channel->tally.closed;
    state.superseded = channel->tally.superseded;
    state.finished = channel->tally.finished;
    state.vacancies = channel->tally.vacancies;
    state.sent = channel->tally.sent;
    state.skipped = channel->tally.skipped;
    state.requeued = channel->tally.requeued;
    state.dropped = channel->tally.dropped;
    record.body_case = WIRE__CHANNEL_RECORD__BODY_STATE;
    record.state = &state;
    return channel_record(channel, &record, NULL, &channel->slot, err);
}

bool channel_restore(struct channel *channel, const Wire__ChannelStateRecord *record, ledger_slot slot)
{
    struct ledger *ledger = channel->core->ledger;
    struct tenant *owner;
    struct error ignored;

    if (channel->hub.base || name_check("channel", record->name, &ignored) != 0 ||
        (unsigned)record->delivery > GPUPOOL_DELIVERY_QUEUE ||
        tenant_get(channel->core, record->owner, &owner, &ignored) != 0 ||
        !shared_restore(&channel->hub, ledger, channel->id, sizeof(struct hub)))
        return false;
    channel->bell_key = record->bell;
    channel->bell = ledger_take_fd(ledger, record->bell);
    if (channel->bell < 0)
        return false;

    snprintf(channel->name, sizeof(channel->name), "%s", record->name);
    channel->access = (struct access){.owner = record->owner, .group = record->group, .mode = record->mode};
    channel->delivery = (gpupool_delivery)record->delivery;
    channel->tally = (struct tally){.joined = record->joined,
                                    .replacing = record->replacing,
                                    .closed = record->closed,
                                    .superseded = record->superseded,
                                    .finished = record->finished,
                                    .vacancies = record->vacancies,
                                    .sent = record->sent,
                                    .skipped = record->skipped,
                                    .requeued = record->requeued,
                                    .dropped = record->dropped};
    channel->slot = slot;
    charge_force(&channel->object, owner, RESOURCE_OBJECTS, 1);
    charge_force(&channel->descriptors, owner, RESOURCE_DESCRIPTORS, CHANNEL_DESCRIPTORS);
    return true;
}

int channel_commit(struct channel *channel, const struct terms *terms, struct tally tally, struct error *err)
{
    struct channel before = *channel;

    channel->tally = tally;
    if (terms->delivery)
        channel->delivery = terms->delivery;
    if (terms->has_group)
        channel->access.group = terms->access.group;
    if (terms->has_mode)
        channel->access.mode = terms->access.mode;
    int rc = write_state(channel, err);
    if (rc != 0)
        *channel = before;
    return rc;
}

void channel_save(struct channel *channel)
{
    struct error err;

    if (write_state(channel, &err) != 0)
        log_warning("channel '%s' may not survive a restart as it is now: %s", channel->name, err.text);
}

/* ---- Telling the parties ---- */

void channel_announce(struct channel *channel)
{
    Wire__ChannelEvent change = WIRE__CHANNEL_EVENT__INIT;
    Wire__Event event = WIRE__EVENT__INIT;
    struct roster shown, roster = {.joined = channel->tally.joined,
                                   .superseded = channel->tally.superseded,
                                   .finished = channel->tally.finished,
                                   .vacancies = channel->tally.vacancies};

    for_each_party(struct producer, producer, channel->producers) {
        uint64_t bit = port_bit(producer->port);

        if (!producer->is_hidden) {
            roster.ids[producer->port] = producer->id;
        } else if (roster.joined & bit) {
            roster.joined &= ~bit;
            roster.vacancies += (channel->tally.replacing & bit) != 0;
        }
    }
    if (hub_try_roster(channel_hub(channel), atomic_load(&channel_hub(channel)->version), &shown) &&
        memcmp(&shown, &roster, sizeof(roster)) == 0)
        return;
    hub_write_roster(channel_hub(channel), &roster);
    hub_wake_all(channel_hub(channel), channel->bell);

    event.body_case = WIRE__EVENT__BODY_CHANNEL;
    event.channel = &change;
    for_each_party(struct consumer, consumer, channel->consumers)
        if (consumer->state == CONSUMER_JOINED)
            event_send(consumer->hold.session, &event);
}

void channel_settle(struct channel *channel)
{
    bool is_wanted = false;

    for_each_party(struct consumer, consumer, channel->consumers) {
        if (consumer->state == CONSUMER_GONE && consumer->attached == 0)
            consumer_free(consumer);
        else
            is_wanted = true;
    }
    arrivals_review(channel);
    for_each_party(struct producer, producer, channel->producers) {
        if (producer_is_wanted(producer)) {
            drops_log(producer);
            is_wanted = true;
        } else {
            drops_close(producer);
            producer_free(producer);
        }
    }
    if (is_wanted)
        channel_announce(channel);
    else
        channel_free(channel);
}

Wire__ChannelJoined channel_describe(const struct channel *channel, unsigned port, struct reply *reply)
{
    Wire__ChannelJoined joined = WIRE__CHANNEL_JOINED__INIT;

    joined.seat = port;
    joined.hub_fd_index = reply->n_fds;
    reply->fds[reply->n_fds++] = channel->hub.fd;
    joined.bell_fd_index = reply->n_fds;
    reply->fds[reply->n_fds++] = channel->bell;
    return joined;
}

void channel_reply(struct session *session, uint64_t id, Wire__ChannelReply *body, struct reply *reply)
{
    reply->message.body_case = WIRE__REPLY__BODY_CHANNEL;
    reply->message.channel = body;
    reply_send(session, id, reply);
}

void channel_reply_empty(const struct request *request)
{
    channel_reply(request->session, request->message->id, &(Wire__ChannelReply)WIRE__CHANNEL_REPLY__INIT,
                  &(struct reply){REPLY_INIT});
}
