#include "client/lib/session/rpc.h"

#include <errno.h>
#include <stdlib.h>

#include "client/lib/session/fork.h"
#include "client/lib/session/hello.h"

/* Limits how often a request is sent again: if it is what crashes the daemon, we would crash each new one. */
enum {
    MAX_ATTEMPTS = 3
};

struct pending {
    struct list link;
    struct call *call;
    struct held *held; /* made beforehand, so that nothing can fail between a grant and our record of it */
    bool fds_lost;
};

static void remember(struct connection *connection, struct pending *pending)
{
    const Wire__Reply *reply = pending->call->reply;
    struct held *held = pending->held;

    if (reply->body_case == WIRE__REPLY__BODY_MEMORY && reply->memory->node &&
        uuid_from_wire(reply->memory->node->device, &held->device)) {
        wire__node__init(&held->node);
        held->node.id = reply->memory->node->id;
        held->node.kind = reply->memory->node->kind;
        held->node.size = reply->memory->node->size;
        held->node.device = uuid_to_wire(&held->device);
    }
    map_insert(&connection->held, &held->link, reply->id);
    pending->held = NULL;
}

/* Takes the reply and its descriptors. One that nobody waits for any more was cancelled by a Release. */
static void deliver(struct connection *connection, Wire__Reply *reply, const struct fd_group *group)
{
    list_for_each(struct pending, pending, &connection->pending, link) {
        struct call *call = pending->call;
        if (call->request.id != reply->id || call->generation != connection->generation || call->reply)
            continue;
        call->reply = reply;
        call->n_reply_fds = group->n;
        memcpy(call->reply_fds, group->fds, sizeof(group->fds));
        pending->fds_lost = group->truncated;
        if (pending->held && reply->status == GPUPOOL_OK)
            remember(connection, pending);
        return;
    }
    link_close_fds(&connection->link, group->fds, group->n);
    wire__reply__free_unpacked(reply, NULL);
}

/* Reads for everyone, for at most one slice. LINK_FAILED sets *err. */
static enum link_result read_replies(struct connection *connection, bool soon, struct error *err)
{
    bool writing = link_has_backlog(&connection->link);
    struct frame frame;

    connection->reading = true;
    pthread_mutex_unlock(&connection->lock);
    enum link_result received = link_await(&connection->link, soon, writing, err);
    pthread_mutex_lock(&connection->lock);
    connection->reading = false;

    enum link_result result = received;
    while (result == LINK_OK && (result = link_next(&connection->link, &frame, err)) == LINK_OK) {
        Wire__Reply *reply = reply_unpack(&connection->link, &frame, err);
        if (reply)
            deliver(connection, reply, &frame.group);
        else
            result = LINK_FAILED;
    }
    if (result != LINK_AGAIN)
        connection_drop(connection);
    connection_flush(connection);
    pthread_cond_broadcast(&connection->changed);
    return result == LINK_AGAIN ? received : result;
}

static int lost_daemon(gpupool *pool, struct error *err)
{
    return error_set(err, GPUPOOL_E_NO_DAEMON, "the daemon at %s went away during the request; see its log",
                     pool->options.socket_path);
}

/* On failure, *lost says that it was the connection's. */
static int await_reply(gpupool *pool, struct call *call, uint64_t deadline, bool *lost, struct error *err)
{
    struct connection *connection = pool->connection;
    bool soon = !call->slow;
    uint64_t patient_until = 0;

    while (!call->reply) {
        *lost = connection->generation != call->generation || (!connection->up && !connection->reading);
        if (*lost)
            return lost_daemon(pool, err);
        if (connection->reading)
            connection_sleep(connection);
        else if (read_replies(connection, soon, err) == LINK_FAILED && !call->reply)
            return error_with_status(err, err->status);
        if (call->reply)
            break;

        uint64_t now = now_ns();
        soon = false;
        if (patient_until == 0)
            patient_until = now + WAIT_PATIENCE_NS;
        if (now >= patient_until && wait_is_interrupted(pool, err))
            return GPUPOOL_E_INTERRUPTED;
        if (call->should_cancel && call->should_cancel(call->arg))
            return error_set(err, GPUPOOL_E_INTERRUPTED, "the request is no longer needed");
        if (now >= deadline)
            return error_set(err, GPUPOOL_E_TIMEOUT, "the daemon at %s does not answer", pool->options.socket_path);
    }
    return 0;
}

static int exchange(gpupool *pool, struct pending *pending, uint64_t deadline, struct error *err)
{
    struct connection *connection = pool->connection;
    struct call *call = pending->call;

    for (int attempt = 1;; attempt++) {
        bool lost = false;

        if (call->now_or_never && !connection->up)
            return lost_daemon(pool, err);
        int rc = connection_ensure(pool, deadline, err);
        if (rc != 0)
            return rc;
        call->generation = connection->generation;
        connection_send(pool, &call->request, call->fds, call->n_fds);
        bool was_sent = connection->up;

        rc = await_reply(pool, call, deadline, &lost, err);
        if (rc != 0 && !lost) {
            connection_send_release(pool, call->request.id, 0);
            connection->gave_up = true;
            session_wake(pool);
        }
        if (rc == 0 || !lost || (call->once && was_sent) || attempt == MAX_ATTEMPTS)
            return rc;
    }
}

static int check_reply(const struct call *call, bool fds_lost, struct error *err)
{
    if (fds_lost) {
        errno = EMFILE;
        return error_errno(err, "cannot receive a descriptor from the daemon");
    }
    if (call->reply->body_case != call->expect)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply is of type %d where %d was due",
                         (int)call->reply->body_case, (int)call->expect);
    return 0;
}

int rpc_call(gpupool *pool, struct call *call, struct error *err)
{
    struct connection *connection = pool->connection;
    struct pending pending = {.call = call};

    call->reply = NULL;
    call->n_reply_fds = 0;
    call->generation = 0;
    if (call->resumable && !(pending.held = calloc(1, sizeof(*pending.held))))
        return error_no_heap(err);

    pthread_mutex_lock(&connection->lock);
    call->request.id = ++connection->last_id;
    list_append(&connection->pending, &pending.link);
    int rc = exchange(pool, &pending, call->deadline != 0 ? call->deadline : NEVER, err);
    list_remove(&pending.link);
    pthread_mutex_unlock(&connection->lock);
    free(pending.held);

    if (rc == 0)
        rc = reply_status(call->reply, err);
    if (rc == 0 && (rc = check_reply(call, pending.fds_lost, err)) != 0)
        rpc_release(pool, call->request.id, 0);
    if (rc != 0)
        call_end(call);
    return rc;
}

int rpc_connect(gpupool *pool, struct error *err)
{
    int rc = connection_new(pool, err);
    if (rc != 0)
        return rc;
    pthread_mutex_lock(&pool->connection->lock);
    rc = connection_ensure(pool, NEVER, err);
    pthread_mutex_unlock(&pool->connection->lock);
    return rc;
}

int rpc_call_job(gpupool *pool, struct call *call, Wire__JobRequest *request, struct error *err)
{
    call->request.body_case = WIRE__REQUEST__BODY_JOB;
    call->request.job = request;
    return rpc_call(pool, call, err);
}

void call_end(struct call *call)
{
    for (unsigned i = 0; i < call->n_reply_fds; i++)
        fd_close(call->reply_fds[i]);
    call->n_reply_fds = 0;
    wire__reply__free_unpacked(call->reply, NULL);
    call->reply = NULL;
}

bool rpc_post(gpupool *pool, Wire__Request *request, uint64_t generation)
{
    struct connection *connection = pool->connection;

    pthread_mutex_lock(&connection->lock);
    request->id = ++connection->last_id;
    /* The daemon stops reading a client while a reply to it is held up, and only a call under way can have one. */
    bool sent = connection->generation == generation && connection_send(pool, request, NULL, 0) &&
                list_is_empty(&connection->pending);
    pthread_mutex_unlock(&connection->lock);
    return sent;
}

static void forget(struct connection *connection, uint64_t id)
{
    struct held *held = map_get(&connection->held, id, struct held, link);

    if (held && connection_is_declaring(connection)) {
        held->released = true;
    } else if (held) {
        map_remove(&connection->held, &held->link);
        free(held);
    }
}

void rpc_forget(gpupool *pool, uint64_t id)
{
    pthread_mutex_lock(&pool->connection->lock);
    forget(pool->connection, id);
    pthread_mutex_unlock(&pool->connection->lock);
}

void rpc_release(gpupool *pool, uint64_t id, unsigned flags)
{
    /* Nothing was waited for or unmapped, so this is no orderly hand-back. The daemon will see the exit. */
    if (gpu_process_is_exiting())
        return;
    pthread_mutex_lock(&pool->connection->lock);
    if (!(flags & RELEASE_DRAINING))
        forget(pool->connection, id);
    connection_send_release(pool, id, flags);
    pthread_mutex_unlock(&pool->connection->lock);
}

static int call_empty(gpupool *pool, struct call call, Wire__Request__BodyCase body, struct error *err)
{
    Wire__Empty empty = WIRE__EMPTY__INIT;

    call.request.body_case = body;
    call.request.ping = &empty; /* one union member, whichever the body */
    int rc = rpc_call(pool, &call, err);
    call_end(&call);
    return rc;
}

int rpc_ping(gpupool *pool, struct error *err)
{
    return call_empty(pool, (struct call){CALL_INIT}, WIRE__REQUEST__BODY_PING, err);
}

void rpc_goodbye(gpupool *pool, uint64_t deadline)
{
    struct error ignored;

    call_empty(pool, (struct call){CALL_INIT, .deadline = deadline}, WIRE__REQUEST__BODY_GOODBYE, &ignored);
}

void rpc_discard_late_replies(gpupool *pool)
{
    struct error ignored;

    pthread_mutex_lock(&pool->connection->lock);
    bool gave_up = pool->connection->gave_up;
    pool->connection->gave_up = false;
    pthread_mutex_unlock(&pool->connection->lock);
    if (gave_up)
        call_empty(pool, (struct call){CALL_INIT, .slow = true, .now_or_never = true}, WIRE__REQUEST__BODY_PING,
                   &ignored);
}

struct session_info rpc_session(gpupool *pool)
{
    struct connection *connection = pool->connection;

    pthread_mutex_lock(&connection->lock);
    const Wire__Welcome *welcome = connection->welcome->welcome;
    struct session_info info = {.generation = connection->up ? connection->generation : 0,
                                .id = welcome->session,
                                .uid = welcome->uid,
                                .admin = welcome->admin};
    pthread_mutex_unlock(&connection->lock);
    return info;
}
