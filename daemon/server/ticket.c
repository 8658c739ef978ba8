/*
 * Sharing and freeing need no reply, so a ticket can overtake the message that made it or ended it. Those messages are
 * in their sockets by the time anyone can ask, and so an Open is answered only after these sockets have been read.
 */
#include "daemon/server/ticket.h"

#include <stdlib.h>

#include "daemon/core/share.h"
#include "daemon/server/client.h"
#include "daemon/server/lease.h"
#include "daemon/server/notes.h"
#include "daemon/server/reply.h"

/* More than a socket holds: whatever was in it at first has been read by then, however fast its client writes. */
#define SOCKET_BACKLOG (1 * MIB)
#define RESOLVE_TURN_NS UINT64_C(200000)

enum {
    UNSHARED_DELAY_MS = 10,
    UNSHARED_BATCH = 4096,
};

struct open {
    struct hold hold; /* has a node once answered */
    struct share_reference reference;
    struct charge charge;

    struct list link; /* until answered: in server->opens, or in the opens of a stalled client */
    uint64_t owner_id, share_id;
    uint64_t reading;    /* the session whose socket it is waiting for */
    uint64_t read_until; /* in that client's `consumed` */
};

static int read_ticket(ProtobufCBinaryData bytes, uint64_t *owner_id, uint64_t *share_id, struct error *err)
{
    gpupool_ticket ticket;

    if (bytes.len != sizeof(ticket.bytes))
        return error_set(err, GPUPOOL_E_PROTOCOL, "a ticket has %zu bytes, not %zu", sizeof(ticket.bytes), bytes.len);
    memcpy(ticket.bytes, bytes.data, bytes.len);
    ticket_split(&ticket, owner_id, share_id);
    return 0;
}

static int find_share(const struct session *session, uint64_t owner_id, uint64_t share_id, struct share **out,
                      struct error *err)
{
    struct share *share = share_find(session->core, owner_id, share_id);

    if (!share)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "this ticket names nothing: everybody has freed its allocation, it is mistyped, or it was "
                         "made before the daemon restarted; share with hold_ms if the sender does not wait");
    if (share->node->tenant != session->tenant)
        return error_set(err, GPUPOOL_E_DENIED,
                         "this ticket belongs to %s, and only its processes may use it; between users, use a "
                         "bundle or a channel",
                         tenant_text_if(session->core, share->node->tenant->id, session->peer.admin).chars);
    *out = share;
    return 0;
}

int ticket_handle_share(struct request *request, struct error *err)
{
    const Wire__Share *message = request->message->share;
    struct session *session = request->session;
    struct share_spec spec = {
        .id = request->message->id,
        .node = lease_node(session, message->lease),
        .offset = message->offset,
        .size = message->size,
        .charged = message->confirm || session->n_shares >= PROTOCOL_FREE_SHARES,
    };

    if (!spec.node)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "this memory is in no lease of this run of the daemon, so it cannot be shared; after a "
                         "restart, or a failure of the driver with sharing = ipc, copy it into a new allocation");
    int rc = share_new(session, &spec, err);
    if (rc == 0 && message->confirm)
        reply_ok(session, spec.id);
    return rc;
}

int ticket_find(const struct session *session, ProtobufCBinaryData ticket, struct share **out, struct error *err)
{
    uint64_t owner_id, share_id;

    int rc = read_ticket(ticket, &owner_id, &share_id, err);
    return rc != 0 ? rc : find_share(session, owner_id, share_id, out, err);
}

/* ---- Opening ---- */

static void open_end(struct hold *hold, enum hold_end how)
{
    struct open *open = container_of(hold, struct open, hold);

    (void)how;
    list_remove(&open->link);
    if (hold->node)
        share_close(&open->reference);
    charge_refund(&open->charge);
    free(open);
}

/* The owner would reuse the range, and a process that has only hung up can still write to it. */
static bool open_waits_for_exit(const struct hold *hold)
{
    return hold->node != NULL;
}

static const struct hold_type open_type = {.end = open_end, .waits_for_exit = open_waits_for_exit, .is_open = true};

int ticket_handle_open(struct request *request, struct error *err)
{
    struct open *open = calloc(1, sizeof(*open));

    if (!open)
        return error_no_heap(err);
    int rc = read_ticket(request->message->open->ticket, &open->owner_id, &open->share_id, err);
    if (rc == 0)
        rc = charge_take(&open->charge, request->session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc != 0) {
        free(open);
        return rc;
    }
    hold_begin(&open->hold, &open_type, request->session, request->message->id);
    if (list_is_empty(&request->server->opens))
        event_active(request->server->resolve, EV_TIMEOUT, 0);
    list_append(&request->server->opens, &open->link);
    return 0;
}

static void answer(struct open *open)
{
    struct session *session = open->hold.session;
    struct reply reply = {REPLY_INIT};
    Wire__Opened opened = WIRE__OPENED__INIT;
    Wire__Node node;
    struct share *share;
    struct error err;

    list_remove(&open->link);
    if (find_share(session, open->owner_id, open->share_id, &share, &err) != 0) {
        reply_error(session, hold_id(&open->hold), &err);
        hold_end(&open->hold, HOLD_RELEASED);
        return;
    }
    share_open(&open->reference, share, session);
    open->hold.node = share->node;

    node_describe(share->node, &node);
    opened.node = &node;
    opened.offset = share->offset;
    opened.size = share->size;
    opened.orphaned = !share->node->is_leased;
    reply.message.body_case = WIRE__REPLY__BODY_OPENED;
    reply.message.opened = &opened;
    reply_send(session, hold_id(&open->hold), &reply);
}

/* The client whose unread messages could change the answer: the one that holds the share, or that may yet make it. */
static struct client *deciding_client(const struct open *open)
{
    struct core *core = open->hold.session->core;
    const struct share *share = share_find(core, open->owner_id, open->share_id);
    struct session *session = share ? share_witness(share) : session_find(core, open->owner_id);

    return session && session != open->hold.session ? session->client : NULL;
}

/* Reading a socket can end any open, so this one goes to the back first, and is afterwards found by its ids. */
static void resolve(struct server *server, struct open *open)
{
    struct session *session = open->hold.session;
    uint64_t id = hold_id(&open->hold);
    struct client *client = deciding_client(open);

    list_remove(&open->link);
    list_append(&server->opens, &open->link);
    if (client) {
        if (open->reading != session_id(client->session)) {
            open->reading = session_id(client->session);
            open->read_until = client->consumed + SOCKET_BACKLOG;
        }
        if (client->consumed < open->read_until && !client_catch_up(client))
            return;
    }
    struct hold *hold = hold_find(session, id, &open_type);
    if (!hold || hold->node)
        return;
    open = container_of(hold, struct open, hold);
    struct client *next = deciding_client(open);
    if (next && next->stalled) {
        list_remove(&open->link);
        list_append(&next->opens, &open->link);
    } else if (!next || next == client) {
        answer(open);
    }
}

void tickets_resume(struct client *client)
{
    if (!list_is_empty(&client->opens))
        event_active(client->server->resolve, EV_TIMEOUT, 0);
    while (!list_is_empty(&client->opens))
        list_append(&client->server->opens, list_shift(&client->opens));
}

void tickets_resolve(struct server *server)
{
    uint64_t turn_ends = now_ns() + RESOLVE_TURN_NS;

    while (!list_is_empty(&server->opens)) {
        resolve(server, list_first(&server->opens, struct open, link));
        if (!list_is_empty(&server->opens) && now_ns() >= turn_ends) {
            timer_set(server->resolve, 0);
            return;
        }
    }
}

int ticket_handle_attach(struct request *request, struct error *err)
{
    struct hold *hold = hold_find(request->session, request->message->attach->open, &open_type);

    if (!hold || !hold->node)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "the ticket is not open any more; the daemon may have restarted");
    return lease_attach(request, hold->node, err);
}

bool ticket_drain(struct hold *hold)
{
    if (hold->type != &open_type || !hold->node)
        return false;
    share_drain(&container_of(hold, struct open, hold)->reference);
    return true;
}

/* ---- Telling the owner ---- */

void ticket_announce_unshared(struct session *session)
{
    struct client *client = session->client;

    if (client && session->n_unshared > 0 && !evtimer_pending(client->unshared, NULL))
        timer_set(client->unshared, deadline_after(UNSHARED_DELAY_MS));
}

static Wire__Unshared collect(struct session *session, uint64_t ids[UNSHARED_BATCH])
{
    Wire__Unshared unshared = WIRE__UNSHARED__INIT;

    unshared.shares = ids;
    unshared.n_shares = shares_collect(session, ids, UNSHARED_BATCH);
    return unshared;
}

void ticket_send_unshared(struct session *session)
{
    if (session->client && session->client->notes && session->client->protocol >= 2) {
        notes_return_shares(session->client->notes);
        return;
    }
    while (session->n_unshared > 0) {
        uint64_t ids[UNSHARED_BATCH];
        Wire__Unshared unshared = collect(session, ids);
        Wire__Event event = WIRE__EVENT__INIT;

        event.body_case = WIRE__EVENT__BODY_UNSHARED;
        event.unshared = &unshared;
        event_send(session, &event);
    }
}

int ticket_handle_collect(struct request *request)
{
    uint64_t ids[UNSHARED_BATCH];
    Wire__Unshared unshared = collect(request->session, ids);
    struct reply reply = {REPLY_INIT};

    reply.message.body_case = WIRE__REPLY__BODY_UNSHARED;
    reply.message.unshared = &unshared;
    reply_send(request->session, request->message->id, &reply);
    return 0;
}
