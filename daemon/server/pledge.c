#include "daemon/server/pledge.h"

#include <stdlib.h>

#include "daemon/core/claim.h"
#include "daemon/server/account.h"
#include "daemon/server/job.h"
#include "daemon/server/reply.h"
#include "proto/account.h"

/*
 * A daemon that starts without a store does not know which jobs are running, and with one it does not know who was in
 * line. Clients try to reconnect twice a second, so it waits until they have all had time to.
 */
#define RETURN_WAIT_NS NS_PER_S

struct held_pledge {
    struct hold hold;
    struct pledge pledge;
    struct charge object;
    struct claim_spec spec;
    struct list early_link; /* in server->early_pledges */
    struct claim *claim;
};

static void on_pledge_ended(struct hold *hold, enum hold_end how)
{
    struct held_pledge *held = container_of(hold, struct held_pledge, hold);

    (void)how;
    list_remove(&held->early_link);
    claim_cancel(held->claim);
    pledge_end(&held->pledge);
    charge_refund(&held->object);
    free(held);
}

static const struct hold_type pledge_type = {.end = on_pledge_ended};

static void on_claimed(void *arg, struct node *node, const struct error *err)
{
    struct held_pledge *held = arg;

    (void)node;
    held->claim = NULL;
    if (!err) {
        reply_ok(held->hold.session, hold_id(&held->hold));
        return;
    }
    reply_error(held->hold.session, hold_id(&held->hold), err);
    hold_end(&held->hold, HOLD_RELEASED);
}

static void on_reservation_waits(void *arg, const char *why)
{
    struct held_pledge *held = arg;
    Wire__JobEvent event = WIRE__JOB_EVENT__INIT;

    event.body_case = WIRE__JOB_EVENT__BODY_WAITING;
    event.waiting = (char *)why;
    job_send_event(held->hold.session, &event);
}

static void start_claim(struct held_pledge *held)
{
    struct error err;

    if (claim_start(&held->spec, &held->claim, &err) != 0)
        on_claimed(held, NULL, &err);
}

void pledges_start_early(struct server *server)
{
    while (!list_is_empty(&server->early_pledges))
        start_claim(list_pop(&server->early_pledges, struct held_pledge, early_link));
}

int pledge_handle(struct request *request, const Wire__Charge *message, struct error *err)
{
    struct session *session = request->session;
    struct account *account = account_of_hold(session, message->account);
    const struct core *core = session->core;
    uint64_t ready_at = core->serving_since + RETURN_WAIT_NS;
    /* Other processes of such a job may be using its limit, unknown to this daemon. */
    bool is_forgotten = session->job->terms.started_ns < request->server->started && !ledger_is_inherited(core->ledger);
    bool is_early =
        (message->reserves || is_forgotten) && (now_ns() < ready_at || !list_is_empty(&request->server->early_pledges));

    if (!account)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "this session has no such account");
    if (!message->reserves && !account->page)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "this account has no page; open it again");

    struct held_pledge *held = calloc(1, sizeof(*held));
    if (!held)
        return error_no_heap(err);
    int rc = charge_take(&held->object, session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc != 0) {
        free(held);
        return rc;
    }
    held->spec = (struct claim_spec){
        .device = account->budget->device,
        .tenant = session->tenant,
        .asker = session,
        .budget = account->budget,
        .pledge = &held->pledge,
        .use = NODE_JOB,
        .min_size = message->min_size,
        .size = message->reserves ? 0 : message->size,
        .timeout_ms = message->timeout_ms,
        .waited_ms = message->waited_ms,
        .driver_refused = message->driver_refused,
        .done = on_claimed,
        .waits = message->reserves ? on_reservation_waits : NULL,
        .arg = held,
    };
    hold_begin(&held->hold, &pledge_type, session, request->message->id);
    pledge_begin(&held->pledge, account, min_u64(message->min_size, MAX_COUNT), message->reserves);

    /* The process asks for a whole allocation, so that it keeps no unused charge from others while it waits. */
    budget_update_peak(account->budget);
    account_settle(account, 0);
    budget_update(account->budget);
    list_init(&held->early_link);
    if (is_early) {
        list_append(&request->server->early_pledges, &held->early_link);
        timer_set(request->server->jobs_returned, ready_at);
    } else {
        start_claim(held);
    }
    return 0;
}
