#include "daemon/server/lease.h"

#include <stdlib.h>

#include "daemon/core/budget.h"
#include "daemon/core/claim.h"
#include "daemon/core/recall.h"
#include "daemon/server/client.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"

struct lease {
    struct hold hold;    /* has a reference to its node */
    struct claim *claim; /* until it has one */
    struct charge charge;
    struct list node_link; /* of an attachment, in its node's list */
    bool inherited, draining;
};

/* Their mappings would keep the node from everyone until they had been idle for long enough. */
static void tell_attachments(struct node *node)
{
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_ORPHANED;
    event.orphaned = node_id(node);
    list_for_each(struct lease, attachment, &node->attachments, node_link) {
        struct session *session = attachment->hold.session;

        /* It is only advice, so a client that is behind with its events does without. */
        if (session->client && session->client->protocol >= 2 && !link_has_backlog(&session->client->events.link))
            event_send(session, &event);
    }
}

static void lease_end(struct hold *hold, enum hold_end how)
{
    struct lease *lease = container_of(hold, struct lease, hold);

    if (hold->node) {
        hold->session->devices[hold->node->device->index].n_mapped--;
        list_remove(&lease->node_link);
    }
    if (hold->node && hold->type->is_lease) {
        budget_drop_node(hold->node);
        hold->node->is_leased = false;
        if (how != HOLD_SHUTDOWN)
            tell_attachments(hold->node);
    }
    if (lease->draining)
        recall_note_handing_back(hold->session, false);
    claim_cancel(lease->claim);
    node_unref(hold->node);
    charge_refund(&lease->charge);
    free(lease);
}

static const struct hold_type lease_type = {.end = lease_end, .is_lease = true};
static const struct hold_type attachment_type = {.end = lease_end};

static void take_node(struct hold *hold, struct node *node)
{
    struct lease *lease = container_of(hold, struct lease, hold);

    hold->node = node;
    list_init(&lease->node_link);
    if (hold->type->is_lease)
        node->is_leased = true;
    else
        list_append(&node->attachments, &lease->node_link);
    hold->session->devices[node->device->index].n_mapped++;
}

/* A full store is no reason to refuse: after a restart the client declares what it holds. */
static void record_if_possible(struct hold *hold)
{
    Wire__Record record = WIRE__RECORD__INIT;
    Wire__Node node;
    struct error ignored;

    node_describe(hold->node, &node);
    if (hold->type->is_lease) {
        record.body_case = WIRE__RECORD__BODY_LEASE;
        record.lease = &node;
    } else {
        record.body_case = WIRE__RECORD__BODY_ATTACHMENT;
        record.attachment = &node;
    }
    record_hold(hold, &record, &ignored);
}

static void grant(struct hold *hold, struct node *node)
{
    struct reply reply = {REPLY_INIT};
    struct described_memory memory;

    take_node(hold, node);
    record_if_possible(hold);
    reply.message.body_case = WIRE__REPLY__BODY_MEMORY;
    reply.message.memory = memory_describe(node, &reply, &memory);
    reply_send(hold->session, hold_id(hold), &reply);
}

static void on_claimed(void *arg, struct node *node, const struct error *err)
{
    struct lease *lease = arg;

    lease->claim = NULL;
    if (node) {
        grant(&lease->hold, node);
    } else {
        reply_error(lease->hold.session, hold_id(&lease->hold), err);
        hold_end(&lease->hold, HOLD_RELEASED);
    }
}

static void end_replaced(struct session *session, const Wire__Lease *message)
{
    for (size_t i = 0; i < message->n_replaces; i++) {
        struct hold *hold = hold_find(session, message->replaces[i], &lease_type);
        if (hold && hold->node)
            hold->node->replaced = true;
        if (hold)
            hold_end(hold, HOLD_RELEASED);
    }
}

int lease_handle(struct request *request, struct error *err)
{
    const Wire__Lease *message = request->message->lease;
    struct session *session = request->session;
    struct claim_spec spec = {
        .tenant = session->tenant,
        .asker = session,
        .use = NODE_LEASED,
        .min_size = message->min_size,
        .size = message->size,
        .max_size = message->max_size,
        .timeout_ms = message->timeout_ms,
        .will_wait = message->will_wait,
        .waited_ms = message->waited_ms,
        .thread = message->thread,
        .after_frees = message->n_replaces > 0,
        .done = on_claimed,
    };

    /* They end even if the request fails. */
    end_replaced(session, message);
    int rc = server_device(request->server, message->device, &spec.device, err);
    if (rc != 0)
        return rc;
    rc = device_choose_kind(spec.device, message->sharing ? (gpupool_sharing)message->sharing : session->sharing,
                            &spec.kind, err);
    if (rc == 0)
        rc = budget_get(session, spec.device, &spec.budget, err);
    if (rc != 0)
        return rc;

    struct lease *lease = spec.arg = calloc(1, sizeof(*lease));
    if (!lease)
        return error_no_heap(err);
    rc = claim_start(&spec, &lease->claim, err);
    if (rc == 0)
        hold_begin(&lease->hold, &lease_type, session, request->message->id);
    else
        free(lease);
    return rc;
}

int lease_handle_deferred(struct request *request)
{
    const Wire__Deferred *message = request->message->deferred;
    struct device *device;
    struct error ignored;

    if (server_device(request->server, message->device, &device, &ignored) == 0)
        request->session->devices[device->index].deferred_bytes = message->bytes;
    return 0;
}

int lease_attach(struct request *request, struct node *node, struct error *err)
{
    if (node->absent)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "this ticket's memory was shared by a CUDA IPC handle, which ended when the driver failed in "
                         "the daemon; sharing = vmm avoids that");

    struct lease *attachment = calloc(1, sizeof(*attachment));
    if (!attachment)
        return error_no_heap(err);
    int rc = charge_take(&attachment->charge, request->session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc != 0) {
        free(attachment);
        return rc;
    }
    hold_begin(&attachment->hold, &attachment_type, request->session, request->message->id);
    grant(&attachment->hold, node_ref(node));
    return 0;
}

bool lease_drain(struct hold *hold)
{
    if (hold->type->end != lease_end || !hold->node)
        return false;
    struct lease *lease = container_of(hold, struct lease, hold);
    if (!lease->draining)
        recall_note_handing_back(hold->session, true);
    lease->draining = true;
    return true;
}

/* Says whether it is lost. Its client would otherwise go on carving allocations that it cannot share. */
static bool tell_if_lost(struct hold *lease)
{
    Wire__Event event = WIRE__EVENT__INIT;

    if (!lease->node || !node_is_lost(lease->node))
        return false;
    event.body_case = WIRE__EVENT__BODY_LEASE_LOST;
    event.lease_lost = hold_id(lease);
    event_send(lease->session, &event);
    return true;
}

void leases_tell_lost(struct device *device)
{
    map_for_each(struct session, session, &device->core->sessions, link)
        map_for_each(struct hold, hold, &session->holds, link)
            if (hold->type == &lease_type && hold->node && hold->node->device == device)
                tell_if_lost(hold);
}

struct node *lease_node(struct session *session, uint64_t id)
{
    struct hold *hold = hold_find(session, id, &lease_type);

    /* A client that was just mapping or moving the lease has missed the first event. */
    return hold && !container_of(hold, struct lease, hold)->inherited && !tell_if_lost(hold) ? hold->node : NULL;
}

bool lease_inherit(struct session *session, uint64_t id, struct node *node, bool is_lease, ledger_slot slot)
{
    struct lease *lease = node->tenant == session->tenant ? calloc(1, sizeof(*lease)) : NULL;
    struct budget *budget = NULL;
    struct error ignored;

    if (!lease || (is_lease && budget_get(session, node->device, &budget, &ignored) != 0)) {
        free(lease);
        node_unref(node);
        return false;
    }
    budget_add_node(budget, node);
    node->tainted = true;
    lease->inherited = true;
    lease->hold.slot = slot;
    hold_begin(&lease->hold, is_lease ? &lease_type : &attachment_type, session, id);
    take_node(&lease->hold, node);
    if (!slot)
        record_if_possible(&lease->hold);
    return true;
}
