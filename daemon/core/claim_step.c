/*
 * What one claim does when a pass over the line reaches it. In order, it:
 *  1. is refused, if it is beyond its job's limit;
 *  2. stays behind an earlier claim that is waiting, if turn.h says so;
 *  3. takes an idle node that fits;
 *  4. has a new node made, or its pledge granted, if the quota and the device's cap leave room;
 *  5. makes room: it takes back unused charges, retires idle nodes, then recalls empty leases, then evicts bundles;
 *  6. waits if it has a timeout, and is otherwise refused.
 * Recalls, evictions, frees and new nodes take time. Each starts another pass when it ends, which begins again at 1.
 *
 * What a job has reserved is counted already, so only the rest of a claim has to find room, or wait its turn.
 */
#include "daemon/core/claim_step.h"

#include "daemon/core/claim_driver.h"

/*
 * After the driver has refused a claim, it is asked again each time that a node has been freed. On a busy device that
 * could go on for ever, so the claim stops asking after this many refusals.
 */
enum {
    MAX_DRIVER_REFUSALS = 6
};

/* See awaits_late_free(). */
#define LATE_FREE_NS (250 * NS_PER_MS)
#define LATE_FREE_STEP_NS NS_PER_MS

/* See claim_lacks_prospect(). */
#define LONG_WAIT_NS (250 * NS_PER_MS)
#define BRIEF_OBSTACLE_NS (100 * NS_PER_MS)

static uint64_t device_room(const struct device *device)
{
    return excess(device->limit, device->reserved + device->growing);
}

static uint64_t credit_of(const struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;

    return spec->pledge && spec->pledge->reserves ? 0 : budget_credit(spec->budget);
}

/* Comes before the bytes are counted for the job. */
static void date_budget(const struct claim *claim)
{
    struct budget *budget = claim->spec.budget;

    if (budget && budget_held(budget) == 0) {
        budget->lent_at = now_ns();
        budget->took_spare_room = claim->takes_spare_room;
    }
}

static void grant(struct claim *claim, struct node *node)
{
    node->lent_at = now_ns();
    node->lent_to = claim->spec.thread;
    node->took_spare_room = claim->takes_spare_room;
    claim->node = node;
    claim->ended = claim->granted = true;
}

/*
 * Of the idle nodes that fit, picks the smallest that has the preferred size or, if none has, the largest. Among nodes
 * of one size it picks the one that became idle last, so that the others stay idle long enough to be freed.
 */
static struct node *best_idle_node(const struct claim_spec *spec, uint64_t allowed)
{
    uint64_t max_size = min_u64(spec->max_size > 0 ? spec->max_size : 2 * spec->size, allowed);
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

static void on_recalled(void *arg, bool any_busy)
{
    struct claim *claim = arg;

    claim->recall = NULL;
    claim->efforts.recalled &= !any_busy;
    claim->efforts.recalled_job &= !any_busy;
    /* What has come back is a reason to ask the driver again, however often it has refused. */
    if (claim->efforts.driver_refusals > 1)
        claim->efforts.driver_refusals = 1;
    claims_advance(claim->spec.device);
}

enum recall_reach {
    ASK_OFFERS_GENTLY,
    ASK_OFFERS,
    ASK_ALL,
    ASK_JOB
};

/* Returns true if any session was asked, and so the claim has answers to wait for. */
static bool recall_for(struct claim *claim, const struct tenant *tenant, enum recall_reach reach)
{
    if (claim->efforts.busy_deadline == 0)
        claim->efforts.busy_deadline = deadline_after(RECALL_BUSY_WAIT_MS);
    claim->recall = recall_start(&(struct recall_spec){.core = claim->spec.device->core,
                                                       .device = claim->spec.device,
                                                       .tenant = tenant,
                                                       .spared = reach == ASK_OFFERS_GENTLY ? claim->asker : 0,
                                                       .job = reach == ASK_JOB ? claim->spec.budget->job : NULL,
                                                       .offers_only = reach < ASK_ALL,
                                                       .gentle = reach == ASK_OFFERS_GENTLY,
                                                       .yield = claim->turn.is_on,
                                                       .busy_deadline = claim->efforts.busy_deadline,
                                                       .done = on_recalled,
                                                       .arg = claim});
    return claim->recall != NULL;
}

/*
 * Returns true if it has begun a recall. The sessions that have offered memory are asked first, so that idle ones cost
 * nothing. An offer may still be on its way, so all are asked before the claim gives up: once, and again after each
 * recall that found a session busy.
 */
static bool try_recall(struct claim *claim, const struct tenant *tenant)
{
    if (!claim->efforts.asked_offers) {
        claim->efforts.asked_offers = true;
        if (recall_for(claim, tenant, ASK_OFFERS))
            return true;
    }
    if (claim->efforts.recalled)
        return false;
    claim->efforts.recalled = true;
    return recall_for(claim, tenant, ASK_ALL);
}

static bool may_wait(const struct claim *claim, const struct line *line)
{
    const struct budget *budget = claim->spec.budget;

    return claim->deadline > line->now && !(budget && line->now < budget->job->impatient_until);
}

/* Takes only `tenant`'s memory, or anyone's if that is NULL. Returns true while some is about to come free. */
static bool try_evict(struct claim *claim, const struct line *line, const struct tenant *tenant, uint64_t bytes)
{
    claim->demand.arrived = claim->arrived;
    claim->demand.is_patient = claim->is_patient;
    claim->demand.can_wait = may_wait(claim, line);
    return demand_press(&claim->demand, tenant,
                        bytes + (tenant ? claim->spec.following_of_tenant : claim->spec.following));
}

/*
 * On a busy GPU some load, open or lease is often in the way for a moment. A claim that has waited long outlasts that
 * before it lets others by, or a wake of several bundles could lose a part again each time that it comes back.
 */
bool claim_lacks_prospect(const struct claim *claim, uint64_t now)
{
    uint64_t since = claim->demand.stuck_since;

    return claim->allowance == 0 ||
           (since != 0 && (since < claim->arrived + LONG_WAIT_NS || now >= since + BRIEF_OBSTACLE_NS));
}

/* Tries the next way to free `bytes`. Returns true while one is under way, and false once all have been tried. */
static bool make_room(struct claim *claim, const struct line *line, const struct tenant *tenant, uint64_t bytes)
{
    return try_recall(claim, tenant) || try_evict(claim, line, tenant, bytes);
}

/* The reason is in claim->err. */
static void note_driver_refusal(struct claim *claim)
{
    struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;

    claim->efforts.driver_refusals++;
    claim->efforts.probed = false;
    /* Freeing idle nodes helps when the daemon is short of memory or of descriptors. Any other error is final. */
    if (claim->err.status != GPUPOOL_E_NO_MEMORY && claim->err.status != GPUPOOL_E_LIMIT) {
        claim->ended = true;
        return;
    }
    nodes_retire_idle(device, UINT64_MAX);
    /* The preferred size was too much, so start over with the least that the claim accepts. */
    if (spec->size > spec->min_size) {
        spec->size = spec->min_size;
        claim->efforts.driver_refusals = 0;
        claim->frees_awaited = device->frees_started;
    }
}

static void on_grown(void *arg, struct node *node, const struct error *err)
{
    struct claim *claim = arg;

    claim->growth = NULL;
    if (node) {
        grant(claim, node);
    } else {
        claim->err = *err;
        note_driver_refusal(claim);
    }
}

static void grow(struct claim *claim, struct line *line, uint64_t room)
{
    const struct claim_spec *spec = &claim->spec;
    uint64_t credit = credit_of(claim), in_driver;

    if (!claim_check_driver(claim, credit, &in_driver))
        return;
    claim->frees_awaited = spec->device->frees_finished;
    if (in_driver < spec->min_size) {
        note_driver_refusal(claim);
        claims_advance(spec->device);
        return;
    }

    /* A charge can be taken back at any time, so it may have all the room that is left. A node cannot. */
    uint64_t most = min_u64(room, in_driver);
    uint64_t size = spec->size <= most ? spec->size : spec->pledge ? max_u64(most, spec->min_size) : spec->min_size;
    date_budget(claim);
    if (spec->pledge) {
        pledge_grant(spec->pledge, size);
        claim->ended = claim->granted = true;
    } else {
        struct node_spec node = {
            .device = spec->device, .tenant = spec->tenant, .kind = spec->kind, .use = spec->use, .size = size};

        claim->growth_size = size;
        claim->growth = growth_start(&node, spec->budget, spec->sealable, on_grown, claim);
        claim->ended = !claim->growth && error_no_heap(&claim->err);
    }
    if (claim->growth || claim->granted)
        turns_note_taken(claim, line, excess(size, credit));
}

/*
 * Keeps the pool's peak low, in two ways. If the new node would take the pool past half its cap, the user's other
 * sessions are first asked for leases that they have offered. And nodes that a client has handed back in exchange for
 * the new one are freed before it is made. Returns true if the claim has to wait for a recall.
 */
static bool avoid_growing(struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;

    if (spec->use == NODE_LEASED && !claim->asked_gently && device->reserved + spec->size > device->limit / 2) {
        claim->asked_gently = true;
        if (recall_for(claim, spec->tenant, ASK_OFFERS_GENTLY))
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

void claim_count_refusal(const struct claim_spec *spec, const struct error *err)
{
    spec->device->refusals++;
    if (spec->budget && !spec->will_wait)
        job_note_refusal(spec->budget->job, err);
}

/* Ends the claim with the refusal that is in claim->err. */
static void refuse(struct claim *claim, const struct line *line)
{
    if (claim->deadline != 0 && claim->deadline <= line->now)
        error_append(&claim->err, " (waited %jd ms)",
                     (intmax_t)((uint64_t)claim->spec.timeout_ms + claim->spec.waited_ms));
    claim_count_refusal(&claim->spec, &claim->err);
    claim->ended = true;
}

/* Says what is in the way of a claim that has found no room, or that has to stay behind a waiter. */
static enum obstacle obstacle_of(const struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;

    if (tenant_room(spec->tenant, spec->device) < claim->need)
        return OBSTACLE_QUOTA;
    if (claim->allowance > 0)
        return claim->efforts.driver_refusals > 0 ? OBSTACLE_DRIVER : OBSTACLE_CAP;
    return device_bytes_in_use(spec->device) + claim->need > spec->device->limit ? OBSTACLE_CAP : OBSTACLE_TURN;
}

static void tell_wait(struct claim *claim)
{
    struct error why;
    size_t n_ahead = 0;

    if (!claim->spec.waits || claim->has_told_wait)
        return;
    claim->has_told_wait = true;
    for (const struct list *link = claim->link.prev; link != &claim->spec.device->claims; link = link->prev)
        n_ahead++;
    explain_wait(&claim->refusal, claim->obstacle, n_ahead, &why);
    claim->spec.waits(claim->spec.arg, why.text);
}

void claim_describe_refusal(const struct claim *claim, const struct refusal *refusal, const struct claim *waiter,
                            struct error *out)
{
    struct error cause = claim->err;

    if (claim->obstacle == OBSTACLE_QUOTA)
        refuse_for_quota(refusal, out);
    else if (claim->obstacle == OBSTACLE_DRIVER)
        refuse_for_driver(refusal, &cause, out);
    else if (claim->obstacle == OBSTACLE_TURN && waiter)
        refuse_for_turn(refusal, &waiter->refusal, waiter->asker, out);
    else
        refuse_for_cap(refusal, out);
}

/* For a claim that has found no way to make room, or that has to stay behind `waiter`. */
static void wait_or_refuse(struct claim *claim, struct line *line, const struct claim *waiter)
{
    claim->obstacle = obstacle_of(claim);
    bool for_driver = claim->obstacle == OBSTACLE_DRIVER;

    claim->is_held_up = !claim->demand.is_lingering;
    /* Nothing can be taken from a stopped process, and a server had better hear of that than hang with it. */
    bool would_hang = claim->spec.is_wake && claim->deadline == NEVER && claim->demand.needs_stopped;
    claim->waiting = may_wait(claim, line) && !would_hang &&
                     !(for_driver && (claim->err.status == GPUPOOL_E_LIMIT || claim_is_in_its_own_way(claim)));
    if (claim->waiting && claim->allowance > 0) {
        if (!for_driver)
            claim->capacity = UINT64_MAX;
        else if (!claim->efforts.probed)
            claim_measure_capacity(claim);
        claim->efforts.probed = for_driver;
    }
    if (claim->waiting) {
        tell_wait(claim);
        return;
    }
    /* Unused charges take nothing from the driver, so they may still stand. The reason must not count them. */
    if (for_driver)
        budgets_settle(claim->spec.device);
    claim_describe_refusal(claim, &claim->refusal, waiter, &claim->err);
    refuse(claim, line);
}

/*
 * The store has a descriptor of each bundle too, and closes it a moment after the daemon has. So when the driver still
 * refuses a claim that has had its victims, it asks again for a while before it takes more, unless another claim has
 * got that room. Returns true meanwhile.
 */
static bool awaits_late_free(struct claim *claim, struct line *line, uint64_t room)
{
    if (claim->demand.met_at == 0 || line->now > claim->demand.met_at + LATE_FREE_NS ||
        device_bytes_held(claim->spec.device) > claim->demand.most_held + claim->spec.following)
        return false;
    if (line->now < claim->next_try) {
        timer_set(claim->spec.device->advance, claim->next_try);
        return true;
    }
    claim->next_try = line->now + LATE_FREE_STEP_NS;
    claim->efforts.driver_refusals = 1;
    grow(claim, line, room);
    return true;
}

/* Returns true while it is measuring how much the driver is short of, or while some memory is about to come free. */
static bool try_evict_for_driver(struct claim *claim, const struct line *line)
{
    uint64_t missing = claim->spec.min_size;

    if (claim->spec.device->bytes[NODE_BUNDLE] > 0 && !claim_measure_shortage(claim, &missing))
        return true;
    return try_evict(claim, line, NULL, missing);
}

/* The cap has room, but the driver has none. So free what is unused, and ask again whenever a free has finished. */
static void step_after_driver_refusal(struct claim *claim, struct line *line, uint64_t room)
{
    struct device *device = claim->spec.device;
    bool may_ask = claim->efforts.driver_refusals < MAX_DRIVER_REFUSALS;

    nodes_retire_idle(device, UINT64_MAX);
    if (may_ask && device->frees_finished > claim->frees_awaited) {
        grow(claim, line, room);
    } else if (may_ask && device->bytes[NODE_FREEING] > 0) {
        claim->frees_awaited = device->frees_started - 1;
    } else if (!awaits_late_free(claim, line, room) && !try_recall(claim, NULL) &&
               !(may_ask && try_evict_for_driver(claim, line))) {
        wait_or_refuse(claim, line, NULL);
    }
}

/* Returns true if the claim has to stay behind a waiter. It then waits, or is refused. */
static bool stays_behind(struct claim *claim, struct line *line)
{
    const struct claim *waiter = turns_admit(claim, line);

    if (!waiter && !(may_wait(claim, line) && turns_have_tried(claim, line)))
        return false;
    claim->allowance = 0;
    demand_withdraw(&claim->demand);
    wait_or_refuse(claim, line, waiter);
    return true;
}

/*
 * Returns true if the claim is more than its job could have with the GPU to itself. It never waits for that, since
 * frameworks need the refusal to empty their caches.
 */
static bool is_beyond_limit(struct claim *claim, const struct line *line)
{
    struct budget *budget = claim->spec.budget;

    if (budget_room(budget) < claim->spec.min_size)
        budget_settle(budget);
    if (budget_room(budget) >= claim->spec.min_size)
        return false;
    if (!claim->recall && !claim->efforts.recalled_job) {
        claim->efforts.recalled_job = true;
        recall_for(claim, NULL, ASK_JOB);
    }
    if (!claim->recall) {
        refuse_for_ceiling(&claim->refusal, &claim->err);
        refuse(claim, line);
    }
    return true;
}

/* Sets claim->need. Jobs keep their unused charges only for as long as there is room for everyone. */
static void measure_need(struct claim *claim, struct line *line)
{
    const struct claim_spec *spec = &claim->spec;
    uint64_t room = min_u64(tenant_room(spec->tenant, spec->device), excess(device_room(spec->device), line->promised));

    if (spec->budget && spec->budget->reserved > 0 && spec->min_size > credit_of(claim))
        budget_settle(spec->budget);
    if (!line->settled && excess(spec->min_size, credit_of(claim)) > room) {
        line->settled = true;
        budgets_settle(spec->device);
    }
    claim->need = excess(spec->min_size, credit_of(claim));
}

/* Returns false if it is the quota that has no room. */
static bool seek_room(struct claim *claim, struct line *line)
{
    const struct claim_spec *spec = &claim->spec;
    struct device *device = spec->device;
    uint64_t credit = credit_of(claim), in_quota = tenant_room(spec->tenant, device);
    /* A claim that its job's credit covers has not been through the line, so it takes nothing beyond that. */
    uint64_t beyond_credit = claim->need == 0 ? 0 : min_u64(min_u64(in_quota, claim->allowance), INT64_MAX);
    uint64_t allowed = min_u64(credit + beyond_credit, budget_room(spec->budget));

    struct node *idle = spec->use == NODE_LEASED ? best_idle_node(spec, allowed) : NULL;
    if (idle) {
        node_revive(idle);
        date_budget(claim);
        budget_add_node(spec->budget, idle);
        grant(claim, idle);
        turns_note_taken(claim, line, excess(idle->size, credit));
        return true;
    }
    if (in_quota < claim->need) {
        if (!claim->recall && !make_room(claim, line, spec->tenant, claim->need - in_quota))
            wait_or_refuse(claim, line, NULL);
        return false;
    }

    /* The claims ahead are served from the frees and evictions under way first, so this one need not wait those out. */
    uint64_t room = device_room(device);
    uint64_t unpromised = excess(room, excess(line->promised, device->bytes[NODE_FREEING] + device->spilling));
    if (claim->recall || (room >= claim->need && avoid_growing(claim))) {
        /* Wait for the recall, because a lease that it brings back may fit. */
    } else if (room < claim->need) {
        uint64_t missing =
            excess(device->reserved + device->growing + claim->need, device->limit + device->bytes[NODE_FREEING]);
        missing = excess(missing, nodes_retire_idle(device, missing));
        claim->efforts.driver_refusals = 0;
        if (missing > 0 && !make_room(claim, line, NULL, missing))
            wait_or_refuse(claim, line, NULL);
    } else if (unpromised >= claim->need && device->frees_finished >= claim->frees_awaited) {
        if (claim->efforts.driver_refusals > 0)
            step_after_driver_refusal(claim, line, min_u64(credit + unpromised, allowed));
        else
            grow(claim, line, min_u64(credit + unpromised, allowed));
    }
    return true;
}

void claim_step(struct claim *claim, struct line *line)
{
    const struct claim_spec *spec = &claim->spec;
    bool was_refused_by_driver = claim->capacity != UINT64_MAX;

    claim->is_held_up = false;
    if (claim->ended)
        return;
    if (!claim->growth) {
        if (is_beyond_limit(claim, line))
            return;
        measure_need(claim, line);
        if (stays_behind(claim, line))
            return;
    }
    bool within_quota = claim->growth || seek_room(claim, line);
    if (claim->ended)
        return;

    /* One that the driver has refused keeps its place while it asks again. */
    bool waits = claim->waiting && may_wait(claim, line) && (!claim->growth || was_refused_by_driver);
    claim->turn.for_quota = !within_quota;
    if (waits)
        turn_join(claim, line);
    /* If it is about to be served, not even the claims that may pass it take the room that it needs. */
    if (within_quota && !claim->growth &&
        (!waits || device_bytes_in_use(spec->device) + claim->need <= min_u64(spec->device->limit, claim->capacity)))
        line->promised += claim->need + spec->following;
}
