#include "daemon/server/hello.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/server/job.h"
#include "daemon/server/lease.h"
#include "daemon/server/peer.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"

static int check(const struct client *client, const struct request *request, struct error *err)
{
    const Wire__Hello *hello = request->message->hello;

    if (hello->protocol == 0)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the hello names no protocol version; this daemon speaks 1 to %d",
                         PROTOCOL_VERSION);
    if (request->n_fds != 1 && request->n_fds != 2)
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "a hello must carry a pidfd and a socket, or the socket alone, and has %u descriptors",
                         request->n_fds);
    if (strlen(hello->label) > PROTOCOL_MAX_TEXT || strlen(hello->command) > PROTOCOL_MAX_TEXT)
        return error_set(err, GPUPOOL_E_INVALID, "a label or a command may have at most %d bytes", PROTOCOL_MAX_TEXT);
    if (client->named && tenant_has_left(client->named))
        return error_set(err, GPUPOOL_E_DENIED, "tenant %s is no longer in the daemon's config", client->named->name);
    /* Given up while the daemon was away. Resuming its session would end that, and leave the next hello nothing. */
    if (hello->resume != 0 && poll(&(struct pollfd){.fd = client->replies.link.fd}, 1, 0) > 0)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the client hung up before its hello was read");
    return 0;
}

static struct session *find_resumable(const struct client *client, uint64_t id)
{
    struct session *session = session_find(client->server->core, id);

    return session && session->state == SESSION_DETACHED && session->peer.tenant == client->peer.tenant &&
                   session->peer.pid == client->peer.pid
               ? session
               : NULL;
}

/* A session that holds nothing has no record, and needs none: what it published has survived with the ledger. */
static bool missed_nothing(const struct core *core, const Wire__Hello *hello)
{
    return hello->resume != 0 && hello->n_held == 0 && ledger_is_inherited(core->ledger);
}

/* Nobody saw these end, so nobody knows that they ended in order. */
static void end_undeclared(struct session *session, const Wire__Hello *hello)
{
    for (size_t i = 0; i < hello->n_held; i++) {
        struct hold *hold = hold_find(session, hello->held[i]->id, NULL);
        if (hold)
            hold->declared = true;
    }
    map_for_each(struct hold, hold, &session->holds, link) {
        if (hold->declared)
            hold->declared = false;
        else
            hold_end(hold, HOLD_TAINTED);
    }
}

/* What the client has mapped takes room, recorded or not. Its word is good for as much as it may ask for. */
static void count_declared(struct server *server, struct session *session, const Wire__Held *held)
{
    if (!held->node || held->id == 0 || hold_find(session, held->id, NULL) ||
        !record_may_count(server, held->node, session->tenant))
        return;

    Wire__Node described = *held->node;
    described.tenant = session->tenant->id;
    struct node *node = record_restore_node(server, &described, NODE_LEASED);
    if (node)
        lease_inherit(session, held->id, node, true, 0);
}

static int introduce(struct session *session, const Wire__Hello *hello, struct error *err)
{
    struct job_terms terms = job_terms_from_wire(hello->job);

    snprintf(session->label, sizeof(session->label), "%s", hello->label);
    snprintf(session->command, sizeof(session->command), "%s", hello->command);
    return job_join(session, &terms, err);
}

static void attach(struct client *client, struct session *session, const Wire__Hello *hello)
{
    session->peer = client->peer;
    session->state = SESSION_CONNECTED;
    session->client = client;
    session->sharing = (gpupool_sharing)hello->sharing;
    peer_read_cgroup(&session->peer, session->cgroup);

    client->peer.groups = NULL;
    client->session = session;
    client->protocol = (unsigned)min_u64(hello->protocol, PROTOCOL_VERSION);
    client->greeter->n_greeting--;
    client->greeter = NULL;
}

static void welcome(struct session *session, const Wire__Request *request, bool resumed, int mark,
                    Wire__Device **devices)
{
    const struct core *core = session->core;
    Wire__Welcome message = WIRE__WELCOME__INIT;
    struct reply reply = {REPLY_INIT, .fds = {mark}, .n_fds = mark >= 0};

    for (size_t i = 0; i < core->n_devices; i++)
        device_describe(core->devices[i], devices[i]);
    message.protocol = session->client->protocol;
    message.session = session_id(session);
    message.resumed = resumed;
    message.idle_timeout_ms = core->config->idle_timeout_ms;
    message.sharing = (Wire__Sharing)core->config->sharing;
    message.devices = devices;
    message.n_devices = core->n_devices;
    message.no_gpu_reason = (char *)core->no_gpu_reason;
    message.version = GPUPOOL_VERSION;
    message.uid = session->peer.tenant;
    message.admin = session->peer.admin;
    reply.message.body_case = WIRE__REPLY__BODY_WELCOME;
    reply.message.welcome = &message;
    reply_send(session, request->id, &reply);
}

/* Takes `process`. A resumed session needs no new mark, as its client still has the first one mapped. */
static int begin_session(struct client *client, const Wire__Hello *hello, int process, struct session **out, int *mark,
                         struct error *err)
{
    struct core *core = client->server->core;
    enum session_origin origin = !hello->for_control  ? SESSION_OF_PROGRAM
                                 : client->peer.admin ? SESSION_OF_ADMIN
                                                      : SESSION_OF_CONTROL;

    int rc = session_new(core, core_new_id(core), client->peer.tenant, process, origin, out, err);
    if (rc != 0 || !hello->wants_mark)
        return rc;
    rc = program_mark(*out, mark, err);
    if (rc != 0)
        session_free(*out);
    return rc;
}

int hello_handle(struct client *client, struct request *request, struct error *err)
{
    const Wire__Hello *hello = request->message->hello;
    struct core *core = client->server->core;
    int process, mark = -1;

    int rc = check(client, request, err);
    if (rc == 0)
        rc = peer_open_process(&client->peer, request->n_fds == 2 ? &request->fds[0] : NULL, &process, err);
    if (rc != 0)
        return rc;
    Wire__Device **devices = (Wire__Device **)repeated_new(core->n_devices, &wire__device__descriptor);
    rc = devices ? client_set_event_socket(client, &request->fds[request->n_fds - 1], err) : error_no_heap(err);

    client->peer.admin = peer_is_admin(&client->peer);
    struct session *session = find_resumable(client, hello->resume);
    bool resumed = session != NULL;
    if (rc == 0 && !resumed)
        rc = begin_session(client, hello, process, &session, &mark, err);
    else
        close(process);
    if (rc == 0 && (rc = introduce(session, hello, err)) != 0 && !resumed)
        session_free(session);
    if (rc == 0) {
        attach(client, session, hello);
        welcome(session, request->message, resumed || missed_nothing(core, hello), mark, devices);
        if (session->job && hello->job && hello->job->revision < session->job->terms.revision)
            job_send_terms(session);
        end_undeclared(session, hello);
        for (size_t i = 0; i < hello->n_held; i++)
            count_declared(client->server, session, hello->held[i]);
    }
    if (mark >= 0)
        close(mark);
    free((void *)devices);
    return rc;
}
