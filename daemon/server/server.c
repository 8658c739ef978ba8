#include "daemon/server/server.h"

#include <stdlib.h>
#include <sys/socket.h>

#include "daemon/core/recall.h"
#include "daemon/core/survey.h"
#include "daemon/log.h"
#include "daemon/server/client.h"
#include "daemon/server/job.h"
#include "daemon/server/lease.h"
#include "daemon/server/listener.h"
#include "daemon/server/named_tenant.h"
#include "daemon/server/pledge.h"
#include "daemon/server/prolong.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"
#include "daemon/server/ticket.h"

const struct feature *const features[FEATURE_COUNT] = {
    [FEATURE_BUNDLES] = &bundle_feature,
    [FEATURE_CHANNELS] = &channel_feature,
};

static void send_recall(struct session *session, uint64_t sequence, const struct recall_spec *spec)
{
    Wire__Recall recall = WIRE__RECALL__INIT;
    Wire__Event event = WIRE__EVENT__INIT;

    if (!session->client)
        return;
    /* Shares that have ended may be all that keeps a lease from being empty. */
    ticket_send_unshared(session);
    recall.sequence = sequence;
    recall.all_devices = !spec->device;
    if (spec->device)
        recall.device = uuid_to_wire(&spec->device->uuid);
    recall.gentle = spec->gentle;
    recall.yield = spec->yield;
    event.body_case = WIRE__EVENT__BODY_RECALL;
    event.recall = &recall;
    event_send(session, &event);
}

/* What a process handed back just before its exit may still be unread. After the shutdown nothing is added to it. */
static void close_session(struct session *session)
{
    struct client *client = session->client;

    if (!session->core->stopping && shutdown(client->replies.link.fd, SHUT_RD) == 0)
        while (!client_catch_up(client))
            continue;
    client_free(client);
}

static void make_room(void *arg, struct demand *demand)
{
    struct server *server = arg;

    if (server->features[FEATURE_BUNDLES] && !server->core->stopping)
        bundle_feature.make_room(server->features[FEATURE_BUNDLES], demand);
}

static void spare_victims(void *arg, struct demand *demand)
{
    bundle_feature.spare_victims(((struct server *)arg)->features[FEATURE_BUNDLES], demand);
}

static void explain_bundles(void *arg, const struct refusal *refusal, struct error *err)
{
    bundle_feature.explain_bundles(((struct server *)arg)->features[FEATURE_BUNDLES], refusal, err);
}

static void device_changed(void *arg, struct device *device)
{
    struct server *server = arg;

    leases_tell_lost(device);
    for (size_t i = 0; i < FEATURE_COUNT; i++)
        if (server->features[i] && features[i]->device_changed)
            features[i]->device_changed(server->features[i], device);
}

static void on_resolve(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    tickets_resolve(arg);
}

static void on_jobs_returned(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    pledges_start_early(arg);
}

int server_new(struct event_base *loop, const struct config *config, struct ledger *ledger, struct server **out,
               struct error *err)
{
    struct server *server = calloc(1, sizeof(*server));
    const struct core_hooks hooks = {.send_recall = send_recall,
                                     .send_unshared = ticket_announce_unshared,
                                     .close = close_session,
                                     .make_room = make_room,
                                     .spare_victims = spare_victims,
                                     .explain_bundles = explain_bundles,
                                     .device_changed = device_changed,
                                     .job_revised = job_announce_terms,
                                     .arg = server};

    if (!server) {
        ledger_free(ledger);
        return error_no_heap(err);
    }
    server->started = now_ns();
    list_init(&server->clients);
    list_init(&server->opens);
    list_init(&server->invited);
    list_init(&server->early_pledges);

    int rc = core_new(loop, config, ledger, hooks, &server->core, err);
    if (rc == 0 && !(server->resolve = evtimer_new(loop, on_resolve, server)))
        rc = error_no_heap(err);
    if (rc == 0 && !(server->jobs_returned = evtimer_new(loop, on_jobs_returned, server)))
        rc = error_no_heap(err);
    for (size_t i = 0; rc == 0 && i < FEATURE_COUNT; i++)
        rc = features[i]->start(server, &server->features[i], err);
    if (rc == 0) {
        survey_run(server->core);
        rc = records_restore(server, err);
    }
    if (rc != 0) {
        server_free(server);
        return rc;
    }
    survey_settle(server->core);
    *out = server;
    return 0;
}

int server_listen(struct server *server, int fd, struct error *err)
{
    server->core->serving_since = now_ns();
    /* From now on there are clients, who must not wait for the store. */
    int rc = outbox_run_on(ledger_outbox(server->core->ledger), server->core->loop, err);

    if (rc == 0)
        rc = listener_new(server, fd, NULL, &server->listener, err);
    return rc != 0 ? rc : named_tenants_serve(server, err);
}

int server_reconfigure(struct server *server, const struct config *config, struct error *err)
{
    int rc = core_reconfigure(server->core, config, err);

    if (rc == 0 && named_tenants_serve(server, err) != 0)
        log_error("some tenants have no socket until the next reload: %s", err->text);
    return rc;
}

static void stop(struct server *server)
{
    prolong_save_all(server);
    core_stop(server->core);
    named_tenants_free(server);
    list_for_each_safe(struct client, client, &server->clients, link)
        client_free(client);
    for (size_t i = 0; i < FEATURE_COUNT; i++)
        if (server->features[i])
            features[i]->stop(server->features[i]);
    core_drain(server->core);
    for (size_t i = 0; i < FEATURE_COUNT; i++)
        if (server->features[i])
            features[i]->free(server->features[i]);
    core_free(server->core);
}

void server_free(struct server *server)
{
    if (!server)
        return;
    listener_free(server->listener);
    if (server->core)
        stop(server);
    timer_free(server->resolve);
    timer_free(server->jobs_returned);
    free(server);
}

int server_device(struct server *server, ProtobufCBinaryData uuid, struct device **out, struct error *err)
{
    struct uuid wanted;

    if (!uuid_from_wire(uuid, &wanted))
        return error_set(err, GPUPOOL_E_PROTOCOL, "a device is named by 16 bytes or none, not by %zu", uuid.len);
    return device_find(server->core, &wanted, out, err);
}
