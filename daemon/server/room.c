#include "daemon/server/room.h"

#include <stdlib.h>

#include "daemon/core/budget.h"
#include "daemon/core/probe.h"
#include "daemon/core/recall.h"
#include "daemon/server/client.h"
#include "daemon/server/reply.h"
#include "daemon/server/report.h"

enum {
    MAX_WAITING = 256, /* for one connection; no quota counts these, so that they work when quotas are full */
    FREES_POLL_MS = 1,
};

static int check_waiting(const struct session *session, struct error *err)
{
    if (session->client->n_waiting >= MAX_WAITING)
        return error_set(err, GPUPOOL_E_LIMIT, "this context has %d such requests unanswered already", MAX_WAITING);
    return 0;
}

static void begin_waiting(struct hold *hold, const struct hold_type *type, const struct request *request)
{
    request->session->client->n_waiting++;
    hold_begin(hold, type, request->session, request->message->id);
}

static void end_waiting(const struct hold *hold)
{
    if (hold->session->client)
        hold->session->client->n_waiting--;
}

/* ---- How much room ---- */

struct inquiry {
    struct hold hold;
    struct device *device;
    struct budget *budget; /* or NULL */
    struct probe probe;
};

static void inquiry_end(struct hold *hold, enum hold_end how)
{
    struct inquiry *inquiry = container_of(hold, struct inquiry, hold);

    (void)how;
    end_waiting(hold);
    probe_cancel(&inquiry->probe);
    free(inquiry);
}

static const struct hold_type inquiry_type = {.end = inquiry_end};

static void on_probed(struct probe *probe, uint64_t free_bytes, const struct error *err)
{
    struct inquiry *inquiry = container_of(probe, struct inquiry, probe);
    const struct device *device = inquiry->device;
    struct session *session = inquiry->hold.session;
    const struct budget *budget = inquiry->budget;
    uint64_t obtainable =
        excess(free_bytes + device->bytes[NODE_IDLE] + device->bytes[NODE_FREEING], budgets_promised(device, budget));
    uint64_t allowed = budget ? budget_available(budget) : budgets_leave(device, session->tenant);
    Wire__Room room = WIRE__ROOM__INIT;
    struct reply reply = {REPLY_INIT};

    room.available = min_u64(obtainable, allowed) / device->granularity * device->granularity;
    room.limit = budget ? budget_ceiling(budget) : tenant_ceiling(session->tenant, device);
    reply.message.body_case = WIRE__REPLY__BODY_ROOM;
    reply.message.room = &room;
    if (err)
        reply_error(session, hold_id(&inquiry->hold), err);
    else
        reply_send(session, hold_id(&inquiry->hold), &reply);
    hold_end(&inquiry->hold, HOLD_RELEASED);
}

int room_handle_mem_info(struct request *request, struct error *err)
{
    struct device *device;
    struct budget *budget;

    int rc = server_device(request->server, request->message->mem_info->device, &device, err);
    if (rc == 0)
        rc = device_check(device, err);
    if (rc == 0)
        rc = check_waiting(request->session, err);
    if (rc == 0)
        rc = budget_get(request->session, device, &budget, err);
    if (rc != 0)
        return rc;
    struct inquiry *inquiry = calloc(1, sizeof(*inquiry));
    if (!inquiry)
        return error_no_heap(err);
    inquiry->device = device;
    inquiry->budget = budget;
    inquiry->probe.done = on_probed;
    begin_waiting(&inquiry->hold, &inquiry_type, request);
    probe_start(&inquiry->probe, device);
    return 0;
}

/* ---- Reclaiming: a recall, then the idle nodes, then a wait until the driver has them ---- */

struct reclaim {
    struct hold hold;
    const struct device *only; /* NULL for all */
    uint64_t busy_deadline;
    uint64_t dropped_tickets;
    struct recall *recall;
    struct event *timer;
    struct reclaimed {
        uint64_t bytes_before, nodes_before; /* of the device's counts of what it has given back */
        uint64_t frees_awaited;
    } devices[];
};

static void reclaim_end(struct hold *hold, enum hold_end how)
{
    struct reclaim *reclaim = container_of(hold, struct reclaim, hold);

    (void)how;
    end_waiting(hold);
    recall_cancel(reclaim->recall);
    timer_free(reclaim->timer);
    free(reclaim);
}

static const struct hold_type reclaim_type = {.end = reclaim_end};

static bool covers(const struct reclaim *reclaim, const struct device *device)
{
    return !reclaim->only || reclaim->only == device;
}

static void report_reclaimed(struct reclaim *reclaim)
{
    struct session *session = reclaim->hold.session;
    const struct core *core = session->core;
    Wire__Reclaimed reclaimed = WIRE__RECLAIMED__INIT;
    struct reply reply = {REPLY_INIT};
    struct error err;

    reclaimed.results = (Wire__Reclaimed__Result **)repeated_new(core->n_devices, &wire__reclaimed__result__descriptor);
    reclaimed.dropped_tickets = reclaim->dropped_tickets;
    reclaimed.silent = report_clients(session, true, &reclaimed.n_silent);
    for (size_t i = 0; reclaimed.results && i < core->n_devices; i++) {
        struct device *device = core->devices[i];
        if (!covers(reclaim, device) || !device_matters(device))
            continue;
        Wire__Reclaimed__Result *result = reclaimed.results[reclaimed.n_results++];
        result->device = device->name;
        result->freed_bytes = device->bytes_given_back - reclaim->devices[i].bytes_before;
        result->freed_nodes = device->nodes_given_back - reclaim->devices[i].nodes_before;
        result->kept_bytes = device->reserved;
    }
    reply.message.body_case = WIRE__REPLY__BODY_RECLAIMED;
    reply.message.reclaimed = &reclaimed;
    if (reclaimed.results && reclaimed.silent) {
        reply_send(session, hold_id(&reclaim->hold), &reply);
    } else {
        error_no_heap(&err);
        reply_error(session, hold_id(&reclaim->hold), &err);
    }
    report_free_clients(reclaimed.silent, reclaimed.n_silent);
    free((void *)reclaimed.results);
    hold_end(&reclaim->hold, HOLD_RELEASED);
}

static void await_frees(evutil_socket_t fd, short what, void *arg)
{
    struct reclaim *reclaim = arg;
    const struct core *core = reclaim->hold.session->core;

    (void)fd, (void)what;
    for (size_t i = 0; i < core->n_devices; i++) {
        if (core->devices[i]->frees_finished < reclaim->devices[i].frees_awaited) {
            timer_set(reclaim->timer, deadline_after(FREES_POLL_MS));
            return;
        }
    }
    report_reclaimed(reclaim);
}

/* It goes on recalling while a session is busy handing back. */
static void recall_then_free(void *arg, bool should_recall)
{
    struct reclaim *reclaim = arg;
    const struct session *session = reclaim->hold.session;
    struct recall_spec spec = {.core = session->core,
                               .device = reclaim->only,
                               .tenant = session->peer.admin ? NULL : session->tenant,
                               .busy_deadline = reclaim->busy_deadline,
                               .done = recall_then_free,
                               .arg = reclaim};

    reclaim->recall = should_recall ? recall_start(&spec) : NULL;
    if (reclaim->recall)
        return;
    for (size_t i = 0; i < session->core->n_devices; i++) {
        struct device *device = session->core->devices[i];
        if (!covers(reclaim, device))
            continue;
        budgets_settle(device);
        list_for_each_safe(struct node, node, &device->idle, idle_link)
            if (session->peer.admin || node->tenant == session->tenant)
                node_retire(node);
        reclaim->devices[i].frees_awaited = device->frees_started;
    }
    await_frees(-1, 0, reclaim);
}

int room_handle_reclaim(struct request *request, struct error *err)
{
    const Wire__Reclaim *message = request->message->reclaim;
    struct session *session = request->session;
    struct core *core = session->core;
    struct device *only = NULL;

    int rc = message->all_devices ? 0 : server_device(request->server, message->device, &only, err);
    if (rc == 0)
        rc = check_waiting(session, err);
    if (rc != 0)
        return rc;
    struct reclaim *reclaim = calloc(1, sizeof(*reclaim) + MAX_DEVICES * sizeof(reclaim->devices[0]));
    if (!reclaim || !(reclaim->timer = evtimer_new(core->loop, await_frees, reclaim))) {
        free(reclaim);
        return error_no_heap(err);
    }
    reclaim->only = only;
    for (size_t i = 0; i < core->n_devices; i++) {
        reclaim->devices[i].bytes_before = core->devices[i]->bytes_given_back;
        reclaim->devices[i].nodes_before = core->devices[i]->nodes_given_back;
    }
    if (message->tickets)
        reclaim->dropped_tickets = stays_drop(core, session->peer.admin ? NULL : session->tenant, only);
    begin_waiting(&reclaim->hold, &reclaim_type, request);
    reclaim->busy_deadline = deadline_after(RECALL_BUSY_WAIT_MS);
    recall_then_free(reclaim, true);
    return 0;
}
