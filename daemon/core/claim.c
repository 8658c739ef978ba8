#include "daemon/core/claim.h"

#include <stdlib.h>

#include "daemon/core/growth.h"
#include "daemon/core/recall.h"
#include "daemon/core/refusal.h"

/* Neither a client that empties a lease nor another program that frees memory says so, so a waiting claim retries. */
#define RETRY_NS (50 * NS_PER_MS)

/* Others' frees renew a claim's hope after the driver has refused it. This ends that on a busy device. */
enum {
    MAX_DRIVER_REFUSALS = 6
};

/* What a claim has done to make room. A claim that waits starts afresh at each retry. */
struct efforts {
    bool recalled, spilled;
    unsigned driver_refusals;
};

struct claim {
    struct claim_spec spec;
    struct refusal refusal;
    uint64_t asker;
    uint64_t deadline; /* 0 if it does not wait */
    struct charge descriptor;
    struct list link; /* in device->claims until it has ended */

    bool asked_gently, dropped_replaced;
    uint64_t frees_awaited; /* grows only once device->frees_finished has reached this */
    struct efforts efforts;
    bool waiting; /* it has tried everything */
    struct recall *recall;
    struct growth *growth;

    bool ended;
    struct node *node;
    struct error err; /* the driver's last refusal, and in the end the claim's */
};

/* What the earlier claims mean for the later ones, during one pass. */
struct line {
    uint64_t now;
    uint64_t promised; /* room that they are busy making */
    bool blocked;      /* one waits for the device's memory, and others that can wait stay behind it */
};

void claims_advance(struct device *device)
{
    if (!list_is_empty(&device->claims))
        event_active(device->advance, EV_TIMEOUT, 0);
}

static uint64_t device_room(const struct device *device)
{
    return excess(device->limit, device->reserved + device->growing);
}

static void grant(struct claim *claim, struct node *node)
{
    claim->node = node;
    claim->ended = true;
}

/* The smallest of at least the preferred size, else the largest; of equals the warmest, so that the others expire. */
static struct node *best_idle_node(const struct claim_spec *spec, uint64_t quota_room)
{
    uint64_t max_size = min_u64(spec->max_size ? max_u64(spec->max_size, spec->size) : 2 * spec->size, quota_room);
    struct node *best = NULL;

    for (struct list *link = spec->device->idle.prev; link != &spec->device->idle; link = link->prev) {
        struct node *node = container_of(link, struct node, idle_link);
        if (node->tenant != spec->tenant || node->kind != spec->kind || node->size < spec->min_size ||
            node->size > max_size)
            continue;
        if (node->size == spec->size)
            return node;
        if (!best ||
            (best->size < spec->size ? node->size > best->size : node->size > spec->size && node->size < best->size))
            best = node;
    }
    return best;
}

static void on_recalled(void *arg)
{
    struct claim *claim = arg;

    claim->recall = NULL;
    claims_advance(claim->spec.device);
}

/* Says whether there is something to wait for. */
static bool recall_for(struct claim *claim, const struct tenant *tenant, bool gentle)
{
    claim->recall = recall_start(&(struct recall_spec){.core = claim->spec.device->core,
                                                       .device = claim->spec.device,
                                                       .tenant = tenant,
                                                       .spared = gentle ? claim->asker : 0,
                                                       .gentle = gentle,
                                                       .done = on_recalled,
                                                       .arg = claim});
    return claim->recall != NULL;
}

/* Takes the next step towards `bytes` more room: `tenant`'s, or anyone's if NULL. False once none is left. */
static bool make_room(struct claim *claim, struct tenant *tenant, uint64_t bytes)
{
    struct device *device = claim->spec.device;
    const struct core_hooks *hooks = &device->core->hooks;

    if (!claim->efforts.recalled) {
        claim->efforts.recalled = true;
        if (recall_for(claim, tenant, false))
            return true;
    }
    if (!claim->efforts.spilled && device->spills == 0) {
        claim->efforts.spilled = true;
        hooks->make_room(hooks->arg, device, tenant, bytes);
    }
    return device->spills > 0;
}

static void on_grown(void *arg, struct node *node, const struct error *err)
{
    struct claim *claim = arg;
    struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;

    claim->growth = NULL;
    if (node) {
        grant(claim, node);
        return;
    }
    claim->err = *err;
    claim->efforts.driver_refusals++;
    /* Idle nodes take descriptors as well as memory. */
    if (err->status != GPUPOOL_E_NO_MEMORY && err->status != GPUPOOL_E_LIMIT) {
        claim->ended = true;
        return;
    }
    nodes_retire_idle(device, UINT64_MAX);
    if (spec->size > spec->min_size) {
        spec->size = spec->min_size;
        claim->efforts.driver_refusals = 0;
        claim->frees_awaited = device->frees_started;
    }
}

static void grow(struct claim *claim, uint64_t room)
{
    const struct claim_spec *spec = &claim->spec;
    struct node_spec node = {.device = spec->device,
                             .tenant = spec->tenant,
                             .kind = spec->kind,
                             .use = spec->use,
                             .size = spec->size <= room ? spec->size : spec->min_size};

    claim->frees_awaited = spec->device->frees_finished;
    claim->growth = growth_start(&node, spec->sealable, on_grown, claim);
    if (!claim->growth)
        claim->ended = error_no_heap(&claim->err);
}

/* Before the pool grows, memory that it has already gets a chance. Says whether there is something to wait for. */
static bool avoid_growing(struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;

    if (spec->use == NODE_LEASED && !claim->asked_gently && device->reserved + spec->size > device->limit / 2) {
        claim->asked_gently = true;
        if (recall_for(claim, spec->tenant, true))
            return true;
    }
    if (spec->after_frees && !claim->dropped_replaced) {
        claim->dropped_replaced = true;
        list_for_each_safe(struct node, node, &device->idle, idle_link)
            if (node->replaced)
                node_retire(node);
        claim->frees_awaited = device->frees_started;
    }
    return false;
}

static bool may_wait(const struct claim *claim, const struct line *line)
{
    return claim->deadline > line->now;
}

/* Everything has been tried. */
static void wait_or_refuse(struct claim *claim, struct line *line, bool for_quota)
{
    claim->waiting = may_wait(claim, line) && (for_quota || claim->err.status != GPUPOOL_E_LIMIT);
    if (claim->waiting) {
        line->blocked |= !for_quota;
        return;
    }
    struct error cause = claim->err;
    if (for_quota)
        refuse_for_quota(&claim->refusal, &claim->err);
    else if (claim->efforts.driver_refusals > 0)
        refuse_for_driver(&claim->refusal, &cause, &claim->err);
    else
        refuse_for_cap(&claim->refusal, &claim->err);
    if (claim->deadline != 0 && claim->deadline <= line->now)
        error_append(&claim->err, " (waited %jd ms)", (intmax_t)claim->spec.timeout_ms);
    claim->spec.device->refusals++;
    claim->ended = true;
}

/* The driver does not say how much is missing. It is asked again whenever something has gone back to it. */
static void advance_after_driver_refusal(struct claim *claim, struct line *line, uint64_t room)
{
    struct device *device = claim->spec.device;
    bool hopeful = claim->efforts.driver_refusals < MAX_DRIVER_REFUSALS;

    nodes_retire_idle(device, UINT64_MAX);
    if (hopeful && device->frees_finished > claim->frees_awaited) {
        grow(claim, room);
    } else if (hopeful && device->bytes[NODE_FREEING] > 0) {
        claim->frees_awaited = device->frees_started - 1;
    } else if (!hopeful || !make_room(claim, NULL, claim->spec.min_size)) {
        wait_or_refuse(claim, line, false);
    }
}

static void advance(struct claim *claim, struct line *line)
{
    const struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;
    uint64_t quota_room = tenant_room(spec->tenant, device);

    if (claim->ended || claim->growth)
        return;
    if (line->blocked && may_wait(claim, line)) {
        claim->waiting = true;
        return;
    }
    struct node *idle = spec->use == NODE_LEASED ? best_idle_node(spec, quota_room) : NULL;
    if (idle) {
        node_revive(idle);
        grant(claim, idle);
        return;
    }
    if (quota_room < spec->min_size) {
        if (!claim->recall && !make_room(claim, spec->tenant, spec->min_size - quota_room))
            wait_or_refuse(claim, line, true);
        return;
    }

    uint64_t room = device_room(device);
    if (claim->recall || (room >= spec->min_size && avoid_growing(claim))) {
        /* Its answers may yet bring a node that fits. */
    } else if (room < spec->min_size) {
        uint64_t missing =
            excess(device->reserved + device->growing + spec->min_size, device->limit + device->bytes[NODE_FREEING]);
        missing = excess(missing, nodes_retire_idle(device, missing));
        claim->efforts.driver_refusals = 0;
        if (missing > 0 && !make_room(claim, NULL, missing))
            wait_or_refuse(claim, line, false);
    } else if (room >= line->promised + spec->min_size && device->frees_finished >= claim->frees_awaited) {
        room = min_u64(room - line->promised, quota_room);
        if (claim->efforts.driver_refusals > 0)
            advance_after_driver_refusal(claim, line, room);
        else
            grow(claim, room);
    }

    if (claim->ended || claim->growth)
        return;
    if (claim->waiting && may_wait(claim, line))
        line->blocked = true;
    else
        line->promised += spec->min_size;
}

static void claim_free(struct claim *claim)
{
    list_remove(&claim->link);
    recall_cancel(claim->recall);
    growth_cancel(claim->growth);
    charge_refund(&claim->descriptor);
    free(claim);
}

static void finish(struct claim *claim)
{
    struct claim_spec spec = claim->spec;
    struct node *node = claim->node;

    if (node) {
        claim_free(claim);
        spec.done(spec.arg, node, NULL);
    } else {
        struct error err = claim->err;
        claim_free(claim);
        spec.done(spec.arg, NULL, &err);
    }
}

/* The callbacks come after the pass, since they may start and cancel claims. */
static void on_advance(evutil_socket_t fd, short what, void *arg)
{
    struct device *device = arg;
    struct line line = {.now = now_ns()};
    uint64_t retry_at = NEVER;
    struct list ended;

    (void)fd, (void)what;
    list_init(&ended);
    list_for_each_safe(struct claim, claim, &device->claims, link) {
        advance(claim, &line);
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

static void on_retry(evutil_socket_t fd, short what, void *arg)
{
    struct device *device = arg;

    (void)fd, (void)what;
    list_for_each(struct claim, claim, &device->claims, link)
        if (claim->waiting && !claim->recall && !claim->growth && claim->deadline > now_ns())
            claim->efforts = (struct efforts){0};
    claims_advance(device);
}

static int check_size(const struct claim_spec *spec, struct refusal *refusal, struct error *err)
{
    struct device *device = spec->device;

    if (spec->min_size == 0)
        return error_set(err, GPUPOOL_E_INVALID, "a node of 0 bytes was asked for");
    if (spec->min_size <= INT64_MAX)
        refusal->size = round_up(spec->min_size, device->granularity);
    if (refusal->size <= min_u64(device->limit, INT64_MAX / 4) && refusal->size <= tenant_quota(spec->tenant, device))
        return 0;
    device->refusals++;
    return refusal->size <= device->limit ? refuse_for_quota(refusal, err) : refuse_for_cap(refusal, err);
}

int claim_start(const struct claim_spec *spec, struct claim **out, struct error *err)
{
    struct device *device = spec->device;
    struct refusal refusal = {.device = device,
                              .tenant = spec->tenant,
                              .admin = spec->asker && spec->asker->peer.admin,
                              .size = spec->min_size};

    int rc = check_size(spec, &refusal, err);
    if (rc != 0)
        return rc;
    struct claim *claim = calloc(1, sizeof(*claim));
    if (!claim)
        return error_no_heap(err);
    /* Also for an IPC node, which will need none: it bounds the number of claims. */
    rc = charge_take(&claim->descriptor, spec->tenant, RESOURCE_DESCRIPTORS, 1, err);
    if (rc != 0) {
        free(claim);
        return rc;
    }

    claim->spec = *spec;
    claim->spec.min_size = refusal.size;
    claim->spec.size = max_u64(refusal.size, round_up(min_u64(spec->size, device->size), device->granularity));
    claim->refusal = refusal;
    claim->asker = spec->asker ? session_id(spec->asker) : 0;
    claim->deadline = spec->timeout_ms == 0 ? 0 : deadline_after(spec->timeout_ms);
    list_append(&device->claims, &claim->link);
    claims_advance(device);
    *out = claim;
    return 0;
}

void claim_cancel(struct claim *claim)
{
    if (!claim)
        return;
    struct device *device = claim->spec.device;

    node_unref(claim->node);
    claim_free(claim);
    claims_advance(device);
}

size_t claims_waiting(const struct device *device)
{
    size_t count = 0;

    list_for_each(struct claim, claim, &device->claims, link)
        count += claim->waiting;
    return count;
}

int claims_init(struct device *device, struct error *err)
{
    device->advance = evtimer_new(device->core->loop, on_advance, device);
    device->retry = evtimer_new(device->core->loop, on_retry, device);
    return device->advance && device->retry ? 0 : error_no_heap(err);
}
