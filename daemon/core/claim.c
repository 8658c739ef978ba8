/* The life of a claim, and the passes over a device's line. claim_step.c decides what each claim does in a pass. */
#include "daemon/core/claim.h"

#include <stdlib.h>

#include "daemon/core/claim_step.h"

/*
 * The daemon is not told when a client's lease becomes empty, or when a program outside the pool frees GPU memory. So a
 * waiting claim tries again at this interval, which is also when its deadline is checked.
 */
#define RETRY_NS (50 * NS_PER_MS)

void claims_advance(struct device *device)
{
    if (!list_is_empty(&device->claims))
        event_active(device->advance, EV_TIMEOUT, 0);
}

static void claim_free(struct claim *claim)
{
    list_remove(&claim->link);
    recall_cancel(claim->recall);
    demand_withdraw(&claim->demand);
    growth_cancel(claim->growth);
    probe_cancel(&claim->probe);
    charge_refund(&claim->descriptor);
    free(claim);
}

static void finish(struct claim *claim)
{
    struct claim_spec spec = claim->spec;
    struct node *node = claim->node;

    if (claim->granted) {
        claim_free(claim);
        spec.done(spec.arg, node, NULL);
    } else {
        struct error err = claim->err;
        claim_free(claim);
        spec.done(spec.arg, NULL, &err);
    }
}

/* One pass over the line, in order of arrival. The callbacks run after it, because they may start and cancel claims. */
static void on_advance(evutil_socket_t fd, short what, void *arg)
{
    struct device *device = arg;
    struct line line = {.now = now_ns()};
    uint64_t retry_at = NEVER;
    struct list ended;

    (void)fd, (void)what;
    list_init(&ended);
    list_init(&line.waiters);
    list_for_each_safe(struct claim, claim, &device->claims, link) {
        claim_step(claim, &line);
        /* A claim that has its own room still keeps what it has made for the rest of its wake. */
        line.promised += claim->growth || claim->granted ? claim->spec.following : 0;
        /* What the driver had free is good for one pass only. */
        claim->check = claim->check == CHECKED ? UNCHECKED : claim->check;
        if (claim->ended) {
            list_remove(&claim->link);
            list_append(&ended, &claim->link);
        } else if (claim->waiting) {
            retry_at = line.now + RETRY_NS;
        }
    }
    if (retry_at != NEVER && !evtimer_pending(device->retry, NULL))
        timer_set(device->retry, retry_at);
    while (!list_is_empty(&ended))
        finish(list_pop(&ended, struct claim, link));
}

/* Lets each waiting claim recall, evict and ask the driver once more. */
static void on_retry(evutil_socket_t fd, short what, void *arg)
{
    struct device *device = arg;
    uint64_t now = now_ns();

    (void)fd, (void)what;
    list_for_each(struct claim, claim, &device->claims, link) {
        if (!claim->waiting || claim->recall || claim->growth || claim->deadline <= now)
            continue;
        claim->efforts = (struct efforts){.asked_offers = true};
        claim->demand.tried_since = now;
    }
    claims_advance(device);
}

static uint64_t unit_of(const struct claim_spec *spec)
{
    return spec->pledge ? 1 : spec->device->granularity;
}

/* Rounds refusal->size up to a node size, and refuses it if it exceeds a whole limit, quota or cap. */
static int check_size(const struct claim_spec *spec, struct refusal *refusal, struct error *err)
{
    struct device *device = spec->device;

    if (spec->min_size == 0)
        return error_set(err, GPUPOOL_E_INVALID, "0 bytes were asked for");
    if (spec->min_size <= INT64_MAX)
        refusal->size = round_up(spec->min_size, unit_of(spec));

    if (refusal->size <= (spec->budget ? budget_ceiling(spec->budget) : tenant_ceiling(spec->tenant, device)))
        return 0;
    refuse_for_ceiling(refusal, err);
    claim_count_refusal(spec, err);
    return (int)err->status;
}

/* The asker's word is good for no more than its session's life. */
static uint64_t time_of_arrival(const struct claim_spec *spec)
{
    uint64_t now = now_ns(), most_ms = spec->asker ? excess(now, spec->asker->started) / NS_PER_MS : 0;

    if (spec->pledge && spec->pledge->reserves)
        return spec->budget->job->arrived;
    return spec->arrived != 0 ? spec->arrived : now - min_u64(spec->waited_ms, most_ms) * NS_PER_MS;
}

static uint64_t deadline_of(const struct claim_spec *spec)
{
    return spec->timeout_ms == 0 ? 0 : deadline_after(spec->timeout_ms);
}

static void take_place(struct claim *claim)
{
    struct list *line = &claim->spec.device->claims, *behind = line;

    while (behind->prev != line && container_of(behind->prev, struct claim, link)->arrived > claim->arrived)
        behind = behind->prev;
    list_append(behind, &claim->link);
}

int claim_start(const struct claim_spec *spec, struct claim **out, struct error *err)
{
    struct device *device = spec->device;
    struct refusal refusal = {.device = device,
                              .tenant = spec->tenant,
                              .budget = spec->budget,
                              .viewer = spec->asker ? spec->asker->peer.tenant : spec->tenant->id,
                              .admin = spec->asker && spec->asker->peer.admin,
                              .is_wake = spec->is_wake,
                              .size = spec->min_size};

    /* A job goes on while the daemon starts its driver again. */
    int rc = spec->pledge && !spec->pledge->reserves ? 0 : device_check(device, err);
    if (rc == 0)
        rc = check_size(spec, &refusal, err);
    if (rc != 0)
        return rc;
    /*
     * This reserves the quota for the node's descriptor. An IPC node needs none, but is charged all the same, so that
     * the quota limits how many claims one user can have in line. An idle node has its descriptor already, so the
     * daemon's own limit is checked only when a node is made.
     */
    rc = tenant_check_quota(spec->tenant, RESOURCE_DESCRIPTORS, 1, err);
    if (rc != 0)
        return rc;
    struct claim *claim = calloc(1, sizeof(*claim));
    if (!claim)
        return error_no_heap(err);
    charge_force(&claim->descriptor, spec->tenant, RESOURCE_DESCRIPTORS, 1);

    claim->spec = *spec;
    claim->spec.min_size = refusal.size;
    claim->spec.size = max_u64(refusal.size, round_up(min_u64(spec->size, device->size), unit_of(spec)));
    claim->spec.max_size = spec->max_size > 0 ? max_u64(spec->max_size, refusal.size) : 0;
    claim->refusal = refusal;
    claim->asker = spec->asker ? session_id(spec->asker) : 0;
    claim->arrived = time_of_arrival(spec);
    claim->deadline = deadline_of(spec);
    claim->is_patient = spec->timeout_ms != 0 || spec->will_wait;
    claim->capacity = UINT64_MAX;
    claim->demand = (struct demand){.device = device, .tried_since = now_ns()};
    list_init(&claim->probe.link);
    if (spec->driver_refused) {
        claim->frees_awaited = device->frees_finished;
        claim->efforts.driver_refusals = 1;
        error_set(&claim->err, GPUPOOL_E_NO_MEMORY, "the driver is out of memory");
    }
    take_place(claim);
    claims_advance(device);
    *out = claim;
    return 0;
}

void claim_cancel(struct claim *claim)
{
    if (!claim)
        return;
    struct device *device = claim->spec.device;

    budget_drop_node(claim->node);
    node_unref(claim->node);
    claim_free(claim);
    claims_advance(device);
}

void claim_join(struct claim *claim, const struct claim_spec *other)
{
    uint64_t arrived = time_of_arrival(other), deadline = deadline_of(other);

    if (arrived <= claim->arrived) {
        claim->spec.following = other->following;
        claim->spec.following_of_tenant = other->following_of_tenant;
    }
    if (arrived < claim->arrived) {
        claim->arrived = arrived;
        list_remove(&claim->link);
        take_place(claim);
    }
    if (deadline > claim->deadline) {
        claim->deadline = deadline;
        claim->spec.timeout_ms = other->timeout_ms;
        claim->spec.waited_ms = other->waited_ms;
        claim->is_patient = true;
    }
    /* All its askers get the same refusal. */
    claim->refusal.admin &= other->asker->peer.admin;
    if (claim->refusal.viewer != other->asker->peer.tenant)
        claim->refusal.viewer = (tenant_id)-1;
    claim->spec.is_wake &= other->is_wake;
    claim->spec.is_nested |= other->is_nested;
    claim->spec.is_part |= other->is_part;
    claims_advance(claim->spec.device);
}

bool claim_explain_wait(const struct claim *claim, const struct peer *viewer, struct error *out)
{
    struct refusal refusal = claim->refusal;

    if (!claim->is_held_up)
        return false;
    refusal.viewer = viewer->tenant;
    refusal.admin = viewer->admin;
    claim_describe_refusal(claim, &refusal, NULL, out);
    return true;
}

bool claim_is_stalled(const struct claim *claim, uint64_t now)
{
    const struct demand *demand = &claim->demand;
    uint64_t pause_ns = demand->device->core->config->switch_after_ms * NS_PER_MS;

    return claim->waiting &&
           (claim_lacks_prospect(claim, now) || (demand->gave_up_at && now - demand->gave_up_at < pause_ns));
}

size_t claims_waiting(const struct device *device)
{
    size_t count = 0;

    list_for_each(struct claim, claim, &device->claims, link)
        count += claim->waiting;
    return count;
}

uint64_t claims_waiting_bytes(const struct budget *budget)
{
    uint64_t bytes = 0;

    list_for_each(struct claim, claim, &budget->device->claims, link)
        bytes += claim->waiting && claim->spec.budget == budget ? claim->spec.min_size : 0;
    return bytes;
}

int claims_init(struct device *device, struct error *err)
{
    device->advance = evtimer_new(device->core->loop, on_advance, device);
    device->retry = evtimer_new(device->core->loop, on_retry, device);
    return device->advance && device->retry ? 0 : error_no_heap(err);
}
