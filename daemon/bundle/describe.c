#include "daemon/bundle/describe.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/bundle/residence.h"
#include "daemon/bundle/wake.h"
#include "daemon/server/reply.h"

static void send_bundle_reply(struct session *session, uint64_t request, struct reply *reply, Wire__BundleReply *body)
{
    reply->message.body_case = WIRE__REPLY__BODY_BUNDLE;
    reply->message.bundle = body;
    reply_send(session, request, reply);
}

/* The result borrows from the bundle. */
static Wire__BundleInfo bundle_info(struct bundle *bundle)
{
    Wire__BundleInfo info = WIRE__BUNDLE_INFO__INIT;
    struct bundle_settings *settings = &bundle->settings;
    uint64_t now = now_ns();

    info.id = bundle_id(bundle);
    info.name = (char *)bundle->title->name;
    info.owner = settings->access.owner;
    info.group = settings->access.group;
    info.mode = settings->access.mode;
    info.spillable = settings->spillable;
    info.state = (Wire__BundleState)bundle_state(bundle);
    info.standing = (Wire__BundleStanding)bundle->standing;
    info.version = bundle->version;
    info.size = bundle->size;
    info.reserved_bytes = bundle->node ? bundle->node->size : 0;
    info.n_blocks = bundle->n_blocks;
    info.device = uuid_to_wire(&settings->device->uuid);
    info.device_name = settings->device->name;
    info.unavailable = settings->device->unavailable;
    info.survives = bundle == bundle->title->current && bundle->node && bundle->node->kind != NODE_IPC &&
                    ledger_would_survive(bundle_registry(bundle)->core->ledger);
    info.source_key = settings->source_key;
    info.ttl_ms = settings->ttl_ms;
    info.age_ms = excess(now, bundle->born) / NS_PER_MS;
    info.idle_ms = bundle_is_held(bundle) ? 0 : excess(now, bundle->last_used) / NS_PER_MS;
    info.host_copy_bytes = bundle->host_copy ? bundle->host_copy->size : 0;
    info.switches = bundle->switches;
    info.switch_ns = bundle->switch_ns;
    return info;
}

static void send_grant(struct session *session, uint64_t request, struct bundle *bundle, struct node *node,
                       bool catalog, bool asleep)
{
    struct reply reply = {REPLY_INIT};
    struct described_memory described;
    Wire__BundleInfo info = bundle_info(bundle);
    Wire__BundleGrant grant = WIRE__BUNDLE_GRANT__INIT;
    Wire__BundleReply body = WIRE__BUNDLE_REPLY__INIT;

    grant.info = &info;
    grant.asleep = asleep;
    if (node)
        grant.memory = memory_describe(node, &reply, &described);
    if (catalog) {
        grant.catalog_index = reply.n_fds;
        reply.fds[reply.n_fds++] = bundle->catalog;
    }
    body.body_case = WIRE__BUNDLE_REPLY__BODY_GRANT;
    body.grant = &grant;
    send_bundle_reply(session, request, &reply, &body);
}

void describe_grant(struct holder *holder, uint64_t request, bool memory, bool catalog)
{
    send_grant(holder->hold.session, request, holder->bundle, memory ? holder->hold.node : NULL, catalog,
               reader_is_asleep(holder));
}

void describe_catalog(struct session *session, uint64_t request, struct bundle *bundle)
{
    send_grant(session, request, bundle, NULL, true, false);
}

void describe_answer(struct session *session, uint64_t request, const struct error *err)
{
    if (err)
        reply_error(session, request, err);
    else
        reply_ok(session, request);
}

void describe_nodes(struct session *session, uint64_t request, uint64_t *ids, size_t n)
{
    Wire__BundleNodes nodes = WIRE__BUNDLE_NODES__INIT;
    Wire__BundleReply body = WIRE__BUNDLE_REPLY__INIT;

    nodes.ids = ids;
    nodes.n_ids = n;
    body.body_case = WIRE__BUNDLE_REPLY__BODY_NODES;
    body.nodes = &nodes;
    send_bundle_reply(session, request, &(struct reply){REPLY_INIT}, &body);
}

void describe_memory(struct holder *reader, uint64_t request)
{
    struct reply reply = {REPLY_INIT};
    struct described_memory described;
    Wire__BundleReply body = WIRE__BUNDLE_REPLY__INIT;

    body.body_case = WIRE__BUNDLE_REPLY__BODY_MEMORY;
    body.memory = memory_describe(reader->hold.node, &reply, &described);
    send_bundle_reply(reader->hold.session, request, &reply, &body);
}

void describe_ask(struct session *session)
{
    Wire__Empty empty = WIRE__EMPTY__INIT;
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_ASKED;
    event.asked = &empty;
    event_send(session, &event);
}

static Wire__BundleEvent reader_news(const struct holder *reader)
{
    Wire__BundleEvent news = WIRE__BUNDLE_EVENT__INIT;

    news.hold = hold_id(&reader->hold);
    news.newest = reader->title->current ? reader->title->current->version : 0;
    news.lost = reader->bundle->lost;
    return news;
}

void describe_tell(struct holder *reader)
{
    Wire__BundleEvent news = reader_news(reader);
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_BUNDLE;
    event.bundle = &news;
    event_send(reader->hold.session, &event);
}

int describe_news(const struct request *request, struct error *err)
{
    struct session *session = request->session;
    Wire__BundleEvent *events = calloc(session->holds.count + 1, sizeof(*events));
    Wire__BundleNews news = WIRE__BUNDLE_NEWS__INIT;
    Wire__BundleReply body = WIRE__BUNDLE_REPLY__INIT;

    news.readers = calloc(session->holds.count + 1, sizeof(Wire__BundleEvent *));
    int rc = events && news.readers ? 0 : error_no_heap(err);
    if (rc == 0) {
        map_for_each(struct hold, hold, &session->holds, link) {
            const struct holder *holder = hold->type == &holder_type ? container_of(hold, struct holder, hold) : NULL;

            if (!holder || !holder->bundle || holder->bundle->version == 0)
                continue;
            events[news.n_readers] = reader_news(holder);
            news.readers[news.n_readers] = &events[news.n_readers];
            news.n_readers++;
        }
        body.body_case = WIRE__BUNDLE_REPLY__BODY_NEWS;
        body.news = &news;
        send_bundle_reply(session, request->message->id, &(struct reply){REPLY_INIT}, &body);
    }
    free(news.readers);
    free(events);
    return rc;
}

/* ---- Listings ---- */

struct listed_holder {
    Wire__BundleHolder message;
    struct session *session;
    const struct holder *holder;
};

/* Each array has room for the most there could be. */
struct listing {
    const struct peer *asker;
    Wire__BundleListing message;
    Wire__BundleInfo *infos;
    struct listed_holder *holders;
    Wire__BundleHolder **holder_pointers;
    size_t n_holders;
};

static int compare_holders(const void *left, const void *right)
{
    uint64_t a = session_id(((const struct listed_holder *)left)->session);
    uint64_t b = session_id(((const struct listed_holder *)right)->session);

    return (a > b) - (a < b);
}

static int compare_infos(const void *left, const void *right)
{
    const Wire__BundleInfo *a = *(Wire__BundleInfo *const *)left, *b = *(Wire__BundleInfo *const *)right;
    int names = strcmp(a->name, b->name);

    if (a->owner != b->owner)
        return a->owner < b->owner ? -1 : 1;
    /* Minus one, so that a draft's 0 comes last. */
    return names ? names : (a->version - 1 > b->version - 1) - (a->version - 1 < b->version - 1);
}

static Wire__BundleHolder session_as_holder(struct session *session, const struct peer *asker)
{
    Wire__BundleHolder message = WIRE__BUNDLE_HOLDER__INIT;

    message.uid = session->peer.tenant;
    message.state = WIRE__HOLDER_STATE__HOLDER_ASLEEP;
    if (peer_may_list(asker, session->core, session->peer.tenant)) {
        message.pid = (uint32_t)session->peer.pid;
        message.label = session->label;
        message.command = session->command;
    }
    return message;
}

static void add_holder(Wire__BundleHolder *message, const struct holder *holder)
{
    uint64_t now = now_ns(), waiting_since = wakes_oldest(holder);
    bool is_waiting = waiting_since != NEVER;

    message->references++;
    message->waiting_ms = max_u64(message->waiting_ms, excess(now, waiting_since) / NS_PER_MS);
    if (message->state == WIRE__HOLDER_STATE__HOLDER_SILENT || reader_is_silent(holder, now))
        message->state = WIRE__HOLDER_STATE__HOLDER_SILENT;
    else if (!reader_is_asleep(holder) && (!is_waiting || bundle_state(holder->bundle) == GPUPOOL_BUNDLE_LOADED))
        message->state = WIRE__HOLDER_STATE__HOLDER_AWAKE;
    else if (is_waiting && message->state != WIRE__HOLDER_STATE__HOLDER_AWAKE)
        message->state = WIRE__HOLDER_STATE__HOLDER_WAITING;
}

/* One entry for each session, however often it has the bundle open. */
static void list_holders(struct listing *listing, const struct bundle *bundle, Wire__BundleInfo *info)
{
    struct listed_holder *holders = listing->holders + listing->n_holders;
    size_t n = 0;

    info->holders = listing->holder_pointers + listing->n_holders;
    list_for_each(struct holder, holder, &bundle->holders, link)
        holders[n++] = (struct listed_holder){.session = holder->hold.session, .holder = holder};
    listing->n_holders += n;
    qsort(holders, n, sizeof(*holders), compare_holders);
    for (size_t i = 0; i < n; i++) {
        if (i == 0 || holders[i].session != holders[i - 1].session) {
            holders[i].message = session_as_holder(holders[i].session, listing->asker);
            info->holders[info->n_holders++] = &holders[i].message;
        }
        add_holder(info->holders[info->n_holders - 1], holders[i].holder);
    }
}

static bool is_listed(const struct bundle *bundle, const struct title *only, const struct peer *asker)
{
    if (only && bundle->title != only)
        return false;
    if (peer_may_list(asker, bundle->tenant->core, bundle->title->owner))
        return true;
    return bundle->version != 0 && access_allows(&bundle->settings.access, asker, ACCESS_READ);
}

static int listing_reserve(struct listing *listing, struct registry *registry, const struct title *only,
                           struct error *err)
{
    size_t n_bundles = 1, n_holders = 1; /* never 0, for which calloc may give NULL */

    map_for_each(struct bundle, bundle, &registry->bundles, link) {
        if (!is_listed(bundle, only, listing->asker))
            continue;
        n_bundles++;
        list_for_each(struct holder, holder, &bundle->holders, link)
            n_holders++;
    }
    listing->message.bundles = calloc(n_bundles, sizeof(Wire__BundleInfo *));
    listing->infos = calloc(n_bundles, sizeof(*listing->infos));
    listing->holders = calloc(n_holders, sizeof(*listing->holders));
    listing->holder_pointers = calloc(n_holders, sizeof(Wire__BundleHolder *));
    if (!listing->message.bundles || !listing->infos || !listing->holders || !listing->holder_pointers)
        return error_no_heap(err);
    return 0;
}

int describe_listing(struct registry *registry, const struct title *only, const struct request *request,
                     struct error *err)
{
    struct listing listing = {.asker = &request->session->peer, .message = WIRE__BUNDLE_LISTING__INIT};
    Wire__BundleReply body = WIRE__BUNDLE_REPLY__INIT;
    int rc = listing_reserve(&listing, registry, only, err);

    if (rc == 0) {
        map_for_each(struct bundle, bundle, &registry->bundles, link) {
            if (!is_listed(bundle, only, listing.asker))
                continue;

            Wire__BundleInfo *info = &listing.infos[listing.message.n_bundles];
            *info = bundle_info(bundle);
            list_holders(&listing, bundle, info);
            listing.message.bundles[listing.message.n_bundles++] = info;
        }
        qsort(listing.message.bundles, listing.message.n_bundles, sizeof(Wire__BundleInfo *), compare_infos);
        body.body_case = WIRE__BUNDLE_REPLY__BODY_LISTING;
        body.listing = &listing.message;
        send_bundle_reply(request->session, request->message->id, &(struct reply){REPLY_INIT}, &body);
    }
    free(listing.message.bundles);
    free(listing.infos);
    free(listing.holders);
    free(listing.holder_pointers);
    return rc;
}
