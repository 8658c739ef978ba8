#include "daemon/server/client.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/core/files.h"
#include "daemon/log.h"
#include "daemon/server/dispatch.h"
#include "daemon/server/notes.h"
#include "daemon/server/peer.h"
#include "daemon/server/ticket.h"
#include "daemon/server/withheld.h"

#define TURN_NS UINT64_C(100000)
#define MAX_UNREAD_EVENTS (4 * MIB)

enum {
    MIN_GREETINGS = 16, /* allowed even beyond a small quota, since resuming a session takes no new one */
    MAX_WITHHELD = 64,
    LONGEST_STALL_MS = 100,
};

static void take_turn_soon(struct client *client)
{
    timer_set(client->turn, 0);
}

static void fail(struct client *client, const struct error *err)
{
    if (err && !client->failed && client->session)
        log_warning("disconnecting %s: %s", session_name(client->session).chars, err->text);
    else if (err && !client->failed)
        log_warning("disconnecting pid %d of %s: %s", client->peer.pid,
                    tenant_text(client->server->core, client->peer.tenant).chars, err->text);
    client->failed = true;
    event_active(client->turn, EV_TIMEOUT, 0);
}

static Wire__Reply error_reply(uint64_t id, const struct error *err)
{
    Wire__Reply reply = WIRE__REPLY__INIT;

    reply.id = id;
    reply.status = err->status;
    reply.error = (char *)err->text;
    return reply;
}

static void expel(struct client *client, uint64_t id, const struct error *err)
{
    Wire__Reply reply = error_reply(id, err);

    client_send_reply(client, &reply, NULL, 0);
    fail(client, err);
}

/* ---- Writing ---- */

static void fail_to_watch(struct client *client)
{
    struct error err;

    error_errno(&err, "the daemon cannot watch its socket");
    fail(client, &err);
}

/* libevent cannot watch one socket by level and by edge at once, so one event always goes before the other comes. */
static void set_paused(struct client *client, bool paused)
{
    if (paused == client->paused)
        return;
    client->paused = paused;
    event_del(paused ? client->readable : client->replies.writable);
    if ((paused || !client->stalled) && event_add(paused ? client->replies.writable : client->readable, NULL) < 0)
        fail_to_watch(client);
    else if (!paused)
        take_turn_soon(client);
}

static void after_replying(struct client *client, enum link_result result, const struct error *err)
{
    if (result == LINK_FAILED) {
        fail(client, err);
        return;
    }
    /* What it sent before it hung up still counts, and reading ends the connection after that. */
    if (result == LINK_CLOSED)
        link_discard_backlog(&client->replies.link);
    set_paused(client, link_has_backlog(&client->replies.link));
}

void client_send_reply(struct client *client, const Wire__Reply *reply, const int *fds, unsigned n_fds)
{
    struct error err;
    bool must_wait = withheld_is_needed(client, reply, n_fds);

    if (client->failed)
        return;
    if (!must_wait)
        after_replying(client, link_send(&client->replies.link, &reply->base, fds, n_fds, &err), &err);
    else if (withheld_add(client, reply, fds, n_fds, &err) != 0)
        fail(client, &err);
}

void client_send_packed(struct client *client, struct packed *reply)
{
    struct error err;

    if (client->failed)
        link_discard(&client->replies.link, reply);
    else
        after_replying(client, link_send_packed(&client->replies.link, reply, &err), &err);
}

static void on_replies_writable(evutil_socket_t fd, short what, void *arg)
{
    struct client *client = arg;
    struct error err;

    (void)fd, (void)what;
    after_replying(client, link_flush(&client->replies.link, &err), &err);
}

static void after_event(struct client *client, enum link_result result, struct error *err)
{
    struct outlet *events = &client->events;

    if (result == LINK_CLOSED)
        link_discard_backlog(&events->link);
    if (result == LINK_FAILED) {
        fail(client, err);
    } else if (events->link.queued_bytes > MAX_UNREAD_EVENTS) {
        error_set(err, GPUPOOL_E_LIMIT, "it has left %s of events unread", size_text(MAX_UNREAD_EVENTS).chars);
        fail(client, err);
    } else if (link_has_backlog(&events->link) && event_add(events->writable, NULL) < 0) {
        fail_to_watch(client);
    }
}

void client_send_event(struct client *client, const Wire__Event *event)
{
    struct error err;

    if (!client->failed)
        after_event(client, link_send(&client->events.link, &event->base, NULL, 0, &err), &err);
}

static void on_events_writable(evutil_socket_t fd, short what, void *arg)
{
    struct client *client = arg;
    struct error err;

    (void)fd, (void)what;
    after_event(client, link_flush(&client->events.link, &err), &err);
    ticket_announce_unshared(client->session);
}

static void on_unshared(evutil_socket_t fd, short what, void *arg)
{
    struct client *client = arg;

    (void)fd, (void)what;
    /* Until they are sent they count against its quota, which a backlog would not. */
    if (!link_has_backlog(&client->events.link))
        ticket_send_unshared(client->session);
}

int client_set_event_socket(struct client *client, int *passed, struct error *err)
{
    int fd = *passed, domain = 0, type = 0;
    socklen_t size = sizeof(int);

    if (getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) < 0 ||
        getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) < 0 || domain != AF_UNIX || type != SOCK_STREAM)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a hello's last descriptor must be a Unix stream socket");
    /* Nothing is read from it, so nothing may pile up in it. */
    shutdown(fd, SHUT_RD);
    *passed = -1;
    client->events.link.fd = fd;
    client->events.writable = event_new(client->server->core->loop, fd, EV_WRITE, on_events_writable, client);
    client->unshared = evtimer_new(client->server->core->loop, on_unshared, client);
    return client->events.writable && client->unshared ? 0 : error_no_heap(err);
}

/* ---- Reading ---- */

static void handle_frame(struct client *client, const struct frame *frame)
{
    struct error err;
    Wire__Request *message = message_unpack(&wire__request__descriptor, frame->data, frame->size, &err);
    struct request request = {
        .server = client->server, .session = client->session, .message = message, .n_fds = frame->group.n};

    memcpy(request.fds, frame->group.fds, sizeof(request.fds));
    client->consumed += sizeof(struct frame_header) + frame->size;
    notes_before_request(client, message ? message->id : 0);
    client->handling = message;
    if (!message) {
        expel(client, 0, &err);
    } else if (dispatch_check(client, message, &err) != 0) {
        expel(client, message->id, &err);
    } else if (dispatch(client, &request, frame->group.truncated, &err) != 0) {
        Wire__Reply reply = error_reply(message->id, &err);
        client_send_reply(client, &reply, NULL, 0);
        if (!client->session)
            fail(client, &err);
    }
    client->handling = NULL;
    intake_close_fds(&client->intake, request.fds, request.n_fds);
    wire__request__free_unpacked(message, NULL);
}

void client_handle_note(struct client *client, const uint8_t *bytes, size_t size)
{
    Wire__Request *message = wire__request__unpack(NULL, size, bytes);
    struct request request = {.server = client->server, .session = client->session, .message = message};
    struct error err;

    if (!message ||
        (message->body_case != WIRE__REQUEST__BODY_RELEASE && message->body_case != WIRE__REQUEST__BODY_SHARE) ||
        (message->body_case == WIRE__REQUEST__BODY_SHARE && message->share->confirm)) {
        error_set(&err, GPUPOOL_E_PROTOCOL, "a note is garbled, or is neither a Release nor an unconfirmed Share");
        expel(client, 0, &err);
    } else if (dispatch_check(client, message, &err) != 0) {
        expel(client, message->id, &err);
    } else {
        /* Its client waits for no reply, and might never read one. */
        dispatch(client, &request, false, &err);
    }
    wire__request__free_unpacked(message, NULL);
}

/* Stalls are rare, so a timer will do to find their end. It slows down, as a close can hang for good. */
static void stall(struct client *client)
{
    client->stalled = true;
    client->stall_ms = (unsigned)min_u64(2 * client->stall_ms + 1, LONGEST_STALL_MS);
    event_del(client->readable);
    timer_set(client->turn, deadline_after(client->stall_ms));
}

static void end_stall(struct client *client)
{
    client->stalled = false;
    tickets_resume(client);
    if (!client->paused && event_add(client->readable, NULL) < 0)
        fail_to_watch(client);
}

/* Handles a page of notes or a request, or reads the socket if *reads_left allows. */
static enum link_result take_step(struct client *client, unsigned *reads_left, struct error *err)
{
    struct link *link = &client->replies.link;
    struct frame frame;

    if (client->n_withheld >= MAX_WITHHELD)
        return LINK_PACED;
    if (notes_read_due(client))
        return LINK_OK;

    enum link_result result = link_next(link, &frame, err);
    if (result == LINK_OK)
        handle_frame(client, &frame);
    if (result != LINK_AGAIN || *reads_left == 0)
        return result;

    --*reads_left;
    result = intake_receive(&client->intake, link, err);
    if (result == LINK_OK) {
        client->stall_ms = 0;
        notes_fall_due(client);
    }
    return result;
}

/* Reads the socket up to `max_reads` times. False if its turn ran out first. */
static bool handle_requests(struct client *client, unsigned max_reads)
{
    uint64_t turn_ends = 0;
    struct error err;

    while (!client->failed && !client->paused && !client->stalled) {
        enum link_result result = take_step(client, &max_reads, &err);
        if (result == LINK_AGAIN)
            break;
        if (result == LINK_PACED) {
            stall(client);
            break;
        }
        if (result == LINK_CLOSED) {
            notes_read_own(client);
            fail(client, NULL);
        } else if (result == LINK_FAILED) {
            expel(client, 0, &err);
        }

        uint64_t now = now_ns();
        if (turn_ends == 0) {
            turn_ends = now + TURN_NS;
        } else if (now >= turn_ends && !client->failed) {
            take_turn_soon(client);
            return false;
        }
    }
    return true;
}

bool client_catch_up(struct client *client)
{
    return handle_requests(client, UINT_MAX);
}

/* One read is enough, as the event comes again while there is more. */
static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    struct client *client = arg;
    struct error err;

    (void)what;
    if (client->peer.is_unknown) {
        if (peer_identify_sender(fd, &client->peer, &err) != 0 ||
            peer_assign_tenant(&client->peer, client->server->core, client->named, &err) != 0) {
            expel(client, 0, &err);
            return;
        }
        client->intake.user = client->peer.tenant;
    }
    handle_requests(client, 1);
}

static void on_turn(evutil_socket_t fd, short what, void *arg)
{
    struct client *client = arg;
    struct session *session = client->session;

    (void)fd, (void)what;
    if (!client->failed) {
        bool was_stalled = client->stalled;

        if (was_stalled)
            end_stall(client);
        handle_requests(client, was_stalled ? 1 : 0);
        return;
    }
    client_free(client);
    if (session)
        session_hang_up(session);
}

/* ---- Coming and going ---- */

void client_turn_away(int fd, const struct error *err)
{
    struct link link = {.fd = fd};
    Wire__Reply reply = error_reply(0, err);
    struct ucred peer = {0};
    struct error ignored;

    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    link_init(&link);
    link_send(&link, &reply.base, NULL, 0, &ignored);
    intake_close_link(&(struct intake){.user = peer.uid}, &link);
}

static bool is_in_reserve(int fd)
{
    return files_are_reserved_from(fd, FILES_FOR_PROGRAMS);
}

/*
 * Connections that say nothing must not keep gpupoolctl out, so the oldest makes way for a new one. They are limited
 * for each user, and in the reserve of descriptors. A client that was only slow tries again.
 */
static void limit_greetings(struct server *server, const struct tenant *tenant, int fd)
{
    uint64_t quota = max_u64(config_user_quota(server->core->config, tenant->id).sessions, MIN_GREETINGS);
    bool is_over_quota = tenant->n_greeting >= quota;
    struct client *oldest = NULL;
    unsigned count = 0;

    if (!is_over_quota && !is_in_reserve(fd))
        return;
    list_for_each(struct client, other, &server->clients, link)
        if (other->greeter && (is_over_quota ? other->greeter == tenant : is_in_reserve(other->replies.link.fd)) &&
            count++ == 0)
            oldest = other;
    if (oldest && (is_over_quota || count >= files_reserve_size() / 8))
        client_free(oldest);
}

static int count_greeting(struct client *client, int fd, struct error *err)
{
    struct tenant *tenant;

    int rc = tenant_get(client->server->core, client->peer.tenant, &tenant, err);
    if (rc != 0)
        return rc;
    limit_greetings(client->server, tenant, fd);
    tenant->n_greeting++;
    client->greeter = tenant;
    return 0;
}

static int watch(struct client *client, int fd, struct error *err)
{
    struct event_base *loop = client->server->core->loop;

    client->readable = event_new(loop, fd, EV_READ | EV_PERSIST, on_readable, client);
    /* By edge: a reply with descriptors waits until the peer has read the last one, while the socket has room. */
    client->replies.writable = event_new(loop, fd, EV_WRITE | EV_ET | EV_PERSIST, on_replies_writable, client);
    client->turn = evtimer_new(loop, on_turn, client);
    if (!client->readable || !client->replies.writable || !client->turn || event_add(client->readable, NULL) < 0)
        return error_errno(err, "the daemon cannot watch another socket");
    return 0;
}

void client_accept(struct server *server, const struct tenant *named, int fd)
{
    struct client *client = calloc(1, sizeof(*client));
    struct error err;

    if (!client) {
        error_no_heap(&err);
        client_turn_away(fd, &err);
        return;
    }
    client->server = server;
    client->named = named;
    client->replies.link = (struct link){.fd = -1, .max_size = PROTOCOL_MAX_REQUEST, .pace_fds = true};
    client->events.link.fd = -1;
    link_init(&client->replies.link);
    link_init(&client->events.link);
    list_init(&client->withheld);
    list_init(&client->opens);
    list_append(&server->clients, &client->link);

    if (peer_identify(fd, &client->peer, &err) != 0 ||
        peer_assign_tenant(&client->peer, server->core, named, &err) != 0 || count_greeting(client, fd, &err) != 0 ||
        watch(client, fd, &err) != 0) {
        client_free(client);
        client_turn_away(fd, &err);
        return;
    }
    client->replies.link.fd = fd;
    intake_init(&client->intake, client->peer.tenant, fd);
}

void client_free(struct client *client)
{
    struct event *events[] = {client->readable, client->turn, client->unshared, client->replies.writable,
                              client->events.writable};

    for (size_t i = 0; i < ARRAY_SIZE(events); i++)
        if (events[i])
            event_free(events[i]);
    notes_free(client->notes);
    withheld_drop_all(client);
    tickets_resume(client);
    intake_close_link(&client->intake, &client->replies.link);
    intake_close_link(&client->intake, &client->events.link);
    if (client->greeter)
        client->greeter->n_greeting--;
    if (client->session)
        client->session->client = NULL;
    list_remove(&client->link);
    free(client->peer.groups);
    free(client);
}
