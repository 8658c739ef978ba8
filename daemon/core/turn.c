#include "daemon/core/turn.h"

#include "daemon/core/claim_step.h"
#include "daemon/core/hold.h"

#define SHORTEST_TURN_NS (10 * NS_PER_S)
#define MOMENT_NS (250 * NS_PER_MS)

#define for_each_waiter(name, line) list_for_each(struct claim, name, &(line)->waiters, turn.link)

static bool holds_on(const struct session *session, const struct device *device)
{
    map_for_each(struct hold, hold, &session->holds, link)
        if (hold->node && hold->node->device == device)
            return true;
    return budget_held(budget_find(session, device)) > 0;
}

/* A program may have several contexts, as PyTorch's allocator has one of its own. A pid of 0 is an unknown one. */
static bool process_holds_on(const struct session *asker, const struct device *device)
{
    map_for_each(struct session, other, &asker->core->sessions, link)
        if (other->peer.pid != 0 && other->peer.pid == asker->peer.pid && holds_on(other, device))
            return true;
    return false;
}

static struct session *asker_of(const struct claim *claim)
{
    return session_find(claim->spec.device->core, claim->asker);
}

static const struct standing *standing_of(struct claim *claim)
{
    struct standing *standing = &claim->standing;
    const struct device *device = claim->spec.device;
    const struct session *asker = standing->known ? NULL : asker_of(claim);

    standing->known = true;
    if (!asker)
        return standing;
    standing->process_holds = holds_on(asker, device) || process_holds_on(asker, device);
    standing->leased = claim->spec.budget ? budget_held(claim->spec.budget) : session_usage(asker, device).leased_bytes;
    return standing;
}

/* ---- The waiter's side ---- */

/* The bytes in use that a waiter competes with, by when they were lent. */
struct ages {
    uint64_t older, older_bundles; /* than the waiter; the first includes the second */
    uint64_t before_turn;          /* after the waiter came, but before its latest turn began */
    uint64_t all;
};

static void count(struct ages *ages, const struct turn *turn, uint64_t lent_at, enum node_use use, uint64_t bytes)
{
    if (lent_at <= turn->since) {
        ages->older += bytes;
        ages->older_bundles += use == NODE_BUNDLE ? bytes : 0;
    } else if (lent_at <= turn->began) {
        ages->before_turn += bytes;
    }
}

static struct ages measure(const struct claim *waiter)
{
    const struct turn *turn = &waiter->turn;
    const struct device *device = waiter->spec.device;
    const struct tenant *tenant = waiter->spec.tenant;
    struct ages ages = {.all = turn->for_quota ? tenant->bytes[device->index] : device_bytes_in_use(device)};

    ages.all -= waiter->growth ? waiter->growth_size : 0;
    map_for_each(struct node, node, &device->core->nodes, link)
        if (node->device == device && node->references > 0 && (!turn->for_quota || node->tenant == tenant))
            count(&ages, turn, node->lent_at, node->use, node->size);
    list_for_each(struct budget, budget, &device->budgets, device_link)
        if (!turn->for_quota || budget->job->tenant == tenant)
            count(&ages, turn, budget->lent_at, NODE_JOB, budget->beyond_nodes);
    return ages;
}

static void begin_turn(struct claim *waiter, uint64_t now)
{
    struct turn *turn = &waiter->turn;

    turn->is_on = true;
    turn->began = now;
    turn->ends = now + max_u64(SHORTEST_TURN_NS, 2 * excess(now, waiter->arrived));
}

void turn_join(struct claim *waiter, struct line *line)
{
    const struct claim_spec *spec = &waiter->spec;
    struct turn *turn = &waiter->turn;
    uint64_t capacity =
        turn->for_quota ? tenant_quota(spec->tenant, spec->device) : min_u64(spec->device->limit, waiter->capacity);

    if (turn->began == 0) {
        turn->since = waiter->arrived;
        begin_turn(waiter, line->now);
    } else if (turn->is_on && line->now >= turn->ends) {
        turn->since = turn->is_due ? line->now : turn->since;
        turn->is_on = turn->is_due = false;
    }

    struct ages ages = measure(waiter);
    bool is_due = ages.older + waiter->need <= capacity;
    if (is_due && !turn->is_due) {
        begin_turn(waiter, line->now);
        ages = measure(waiter);
    }
    turn->is_due = is_due;

    /* What will still be in use when the holders that it waits for have ended. */
    uint64_t staying =
        is_due ? ages.all - ages.before_turn : ages.all - ages.older + ages.older_bundles + standing_of(waiter)->leased;
    turn->spare = excess(capacity, staying + waiter->need);
    list_append(&line->waiters, &turn->link);
}

/* ---- The side of those behind it ---- */

static bool concerns(const struct claim *waiter, const struct claim *claim)
{
    return claim->need > 0 && (!waiter->turn.for_quota || waiter->spec.tenant == claim->spec.tenant);
}

bool turns_have_tried(const struct claim *claim, const struct line *line)
{
    /* One part of a wake has not tried the room of the other parts. */
    for_each_waiter(waiter, line)
        if (concerns(waiter, claim) && waiter->spec.min_size <= claim->need && !waiter->spec.is_part)
            return true;
    return false;
}

/*
 * Until the waiter is due, it waits for whoever has held memory since it came. From then on it waits for those who hold
 * younger memory, unless that is only spare room of this turn: or each newcomer could get in by asking for a little
 * first. The threads of a pool would always hold some between them, so each that can wait answers for its own leases.
 *
 * A job of `gpupoolctl run` has one age for all its memory, that of its first byte. It is let go on at any age, since
 * it grows in many small steps, and the waiter would gain nothing by stopping it halfway.
 */
static bool is_in_the_way(const struct turn *turn, const struct claim *claim, const struct session *asker)
{
    const struct device *device = claim->spec.device;
    const struct budget *budget = claim->spec.budget;
    uint32_t thread = claim->is_patient ? claim->spec.thread : 0;

    if (!turn->is_due)
        return asker->devices[device->index].last_held > turn->since || holds_on(asker, device);
    if (budget_held(budget) > 0)
        return budget->lent_at <= turn->began || !budget->took_spare_room;
    map_for_each(struct hold, hold, &asker->holds, link) {
        const struct node *node = hold->node;

        if (node && node->device == device && node->lent_at > turn->since &&
            (node->lent_at <= turn->began || !node->took_spare_room) &&
            (thread == 0 || !hold->type->is_lease || node->lent_to == thread))
            return true;
    }
    return false;
}

static uint64_t thread_bit(const struct claim *claim)
{
    return UINT64_C(1) << claim->spec.thread % 64;
}

/* Whether the claim may take room that the waiter needs. */
static bool may_pass(const struct claim *waiter, struct claim *claim, uint64_t now)
{
    const struct turn *turn = &waiter->turn;
    const struct session *asker = asker_of(claim);
    bool can_wait = claim->is_patient && (claim->deadline == 0 || now < claim->deadline);

    /* A refusal can end a program, and the waiter would gain nothing by it yet. */
    if (!can_wait && !turn->is_due)
        return true;
    /*
     * A waiter that no eviction can help yet loses nothing to a wake, as it can have that bundle evicted later. Any
     * other is waiting for a wake only if that is nested in another, whatever else the server holds.
     */
    if (claim->spec.is_wake)
        return claim_lacks_prospect(waiter, now) || claim->spec.is_nested;
    if (!asker)
        return false;
    if (is_in_the_way(turn, claim, asker))
        return true;
    /*
     * The waiter needs a running program's memory after all if the holders in its way do not end. So that waits only a
     * moment. Each thread may do so once in a turn, or programs that never let go of everything could go ahead for
     * good.
     */
    bool was_running = standing_of(claim)->process_holds && (!turn->is_due || asker->started < turn->began);
    bool has_passed = asker->last_passed >= turn->began && (asker->passed_threads & thread_bit(claim));
    return was_running && !has_passed && (!can_wait || now >= claim->arrived + MOMENT_NS);
}

const struct claim *turns_admit(struct claim *claim, struct line *line)
{
    uint64_t least = claim->need, allowance = UINT64_MAX;
    bool is_spare = false, passes = false;

    for_each_waiter(waiter, line) {
        const struct turn *turn = &waiter->turn;

        if (!turn->is_on || !concerns(waiter, claim))
            continue;
        if (turn->spare < least && !may_pass(waiter, claim, line->now))
            return waiter;
        allowance = min_u64(allowance, max_u64(turn->spare, least));
        passes |= turn->spare < least;
        is_spare |= turn->is_due && !(asker_of(claim) && is_in_the_way(turn, claim, asker_of(claim)));
    }
    claim->allowance = allowance;
    claim->takes_spare_room = is_spare && !passes;
    return NULL;
}

void turns_note_taken(struct claim *claim, struct line *line, uint64_t bytes)
{
    uint64_t earliest = NEVER; /* of the turns that it has gone ahead in */

    for_each_waiter(waiter, line) {
        struct turn *turn = &waiter->turn;

        if (!concerns(waiter, claim))
            continue;
        if (turn->is_on && turn->spare < bytes)
            earliest = min_u64(earliest, turn->began);
        turn->spare = excess(turn->spare, bytes);
    }
    struct session *asker = earliest != NEVER ? asker_of(claim) : NULL;
    if (asker) {
        asker->passed_threads = (asker->last_passed >= earliest ? asker->passed_threads : 0) | thread_bit(claim);
        asker->last_passed = line->now;
    }
}
