#include "daemon/bundle/victims.h"

#include <stdlib.h>

#include "daemon/bundle/eviction.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/residence.h"
#include "daemon/bundle/wake.h"

/* A bundle that could not be spilled is passed over for this long, or a claim would ask for it again without end. */
#define SPILL_RETRY_NS NS_PER_S

/* How often a demand looks whether a bundle has fallen asleep, which its readers tell nobody. */
#define LOOK_NS (5 * NS_PER_MS)

/*
 * A busy server sleeps for a moment between requests, and evicting it there would spend all the time on copies. So a
 * demand that can wait lets a bundle lie unused for a small share of the time that it takes to load.
 */
#define LONGEST_LINGER_NS (50 * NS_PER_MS)
enum {
    LINGERS_PER_LOAD = 16
};

/* A holder that has been silent for this long is taken to be stopped, and not merely slow. */
#define STOPPED_AFTER_NS (10 * NS_PER_S)

/* In the order in which they are taken. A demand keeps to the victims that it has, where others are no easier. */
enum rank {
    ASLEEP_VICTIM,
    ASLEEP,
    BUSY_VICTIM,
    BUSY,
    NESTING, /* it stays awake until a wake that is stalled has ended */
    NOT_YET, /* it is busy, and either it or the demand has not had its time; or it is in a switch */
    STOPPED, /* it is never taken, and only tells why the others are too few */
};

struct candidate {
    struct bundle *bundle;
    enum rank rank;
    uint64_t since; /* orders those of one rank */
    bool is_firm;
};

static bool is_on(const struct bundle *bundle, const struct device *device)
{
    return bundle->version != 0 && bundle->node->device == device && !bundle->node->absent && !bundle->lost;
}

static bool has_failed_lately(const struct bundle *bundle, uint64_t now)
{
    return bundle->spill_failed != 0 && !bundle->host_copy && now - bundle->spill_failed < SPILL_RETRY_NS;
}

static bool is_eligible(const struct bundle *bundle, const struct demand *demand, uint64_t now)
{
    const struct node *target = move_target(bundle);

    return (target ? target->device == demand->device : is_on(bundle, demand->device)) && bundle->settings.spillable &&
           (!demand->tenant || bundle->tenant == demand->tenant) && !has_failed_lately(bundle, now) &&
           !wakes_keep(bundle, demand->arrived, now);
}

/* A bundle that went ahead of the demand gets no time of its own, or a series of such could starve the demand. */
static bool may_be_firm(const struct bundle *bundle, const struct demand *demand, uint64_t now)
{
    uint64_t time = demand->device->core->config->switch_after_ms * NS_PER_MS;

    return demand->can_wait && now - demand->arrived >= time &&
           (now - bundle->resident_since >= time || bundle->wanted_since > demand->arrived);
}

static bool consider(struct bundle *bundle, struct demand *demand, uint64_t now, struct candidate *out)
{
    if (!is_eligible(bundle, demand, now))
        return false;
    /* Where models take turns some are always on their way, and a demand without a prospect lets their wakes by. */
    if (move_target(bundle) || (bundle->victim.demand && bundle->victim.demand != demand)) {
        *out = (struct candidate){.bundle = bundle, .rank = NOT_YET, .since = now};
        return demand->can_wait;
    }

    struct use use = bundle_use(bundle, now);
    bool is_victim = bundle->victim.demand != NULL, is_firm = may_be_firm(bundle, demand, now);
    bool lingers = demand->can_wait && use.activity == ACTIVITY_ASLEEP && !is_victim &&
                   now - use.last_used < min_u64(bundle->load_ns / LINGERS_PER_LOAD, LONGEST_LINGER_NS);
    bool was_kept = use.activity == ACTIVITY_ASLEEP && bundle->kept_at >= demand->tried_since && !is_victim;
    bool is_busy = use.activity == ACTIVITY_BUSY || lingers || was_kept;
    /* The nested wake may need the room of the demand's other victims, which would all wait for this one. */
    enum nesting nesting = is_busy ? wakes_nesting(bundle, now) : NESTING_NONE;

    use_log_silence(use);
    *out = (struct candidate){.bundle = bundle, .is_firm = is_firm};
    out->since = is_busy ? bundle->resident_since : use.last_used;
    demand->is_lingering |= lingers;
    if (use.activity == ACTIVITY_SILENT) {
        out->rank = STOPPED;
        return demand->can_wait && now - use.whose->unheard_since > STOPPED_AFTER_NS;
    }
    if (nesting != NESTING_NONE)
        out->rank = is_firm && nesting == NESTING_STALLED ? NESTING : NOT_YET;
    else if (is_busy)
        out->rank = !is_firm ? NOT_YET : is_victim ? BUSY_VICTIM : BUSY;
    else
        out->rank = is_victim ? ASLEEP_VICTIM : ASLEEP;
    return use.activity < ACTIVITY_OPEN && (!is_busy || demand->can_wait);
}

static int compare(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;

    return a->rank != b->rank ? (int)a->rank - (int)b->rank : (a->since > b->since) - (a->since < b->since);
}

/* Keeps the first that make enough, less those that the others make needless. Returns how many, or 0 if too few. */
static size_t pick(struct candidate *candidates, size_t n, const struct demand *demand)
{
    uint64_t bytes = 0;
    size_t n_picked = 0;

    qsort(candidates, n, sizeof(*candidates), compare);
    while (n_picked < n && bytes < demand->bytes)
        bytes += bundle_gpu_node(candidates[n_picked++].bundle)->size;
    if (bytes < demand->bytes)
        return demand->takes_less ? n_picked : 0;
    for (size_t i = n_picked; i-- > 0;) {
        uint64_t size = bundle_gpu_node(candidates[i].bundle)->size;

        if (bytes - size < demand->bytes)
            continue;
        bytes -= size;
        memmove(&candidates[i], &candidates[i + 1], (--n_picked - i) * sizeof(*candidates));
    }
    return n_picked;
}

static bool is_among(const struct bundle *bundle, const struct candidate *candidates, size_t n)
{
    for (size_t i = 0; i < n; i++)
        if (candidates[i].bundle == bundle)
            return true;
    return false;
}

/* Returns false if one of them has turned out to be no candidate after all. */
static bool choose(struct registry *registry, struct demand *demand, struct candidate *candidates)
{
    uint64_t now = now_ns();
    size_t n = 0;
    struct error ignored;

    demand->is_lingering = false;
    if (candidates && device_is_available(demand->device))
        map_for_each(struct bundle, bundle, &registry->bundles, link)
            n += consider(bundle, demand, now, &candidates[n]);
    n = n > 0 ? pick(candidates, n, demand) : 0;
    demand->needs_stopped = n > 0 && candidates[n - 1].rank == STOPPED;
    n = demand->needs_stopped ? 0 : n;
    demand->stuck_since = n > 0 ? 0 : demand->stuck_since != 0 ? demand->stuck_since : now;
    if (n > 0 && candidates[n - 1].rank >= BUSY_VICTIM && !evtimer_pending(demand->device->advance, NULL))
        timer_set(demand->device->advance, now + LOOK_NS);
    if (n > 0 && candidates[n - 1].rank == NOT_YET)
        n = 0;

    list_for_each_safe(struct bundle, bundle, &registry->victims, victim.link)
        if (bundle->victim.demand == demand && !is_among(bundle, candidates, n))
            eviction_end(bundle);
    for (size_t i = 0; i < n; i++)
        if (eviction_begin(candidates[i].bundle, demand, candidates[i].is_firm, &ignored) != 0)
            return false;
    return true;
}

void victims_choose(struct registry *registry, struct demand *demand)
{
    struct candidate *candidates = calloc(registry->bundles.count + 1, sizeof(*candidates));

    while (!choose(registry, demand, candidates))
        continue;
    free(candidates);
    evictions_count(registry, demand);
}

/* ---- Saying who is in the way ---- */

static void explain(const struct bundle *bundle, struct use use, const struct refusal *refusal, struct error *err)
{
    static const char *const before[] = {[ACTIVITY_ASLEEP] = "is in use by",
                                         [ACTIVITY_BUSY] = "is awake in",
                                         [ACTIVITY_OPEN] = "is open in",
                                         [ACTIVITY_SILENT] = "is mapped by"};
    bool may_name = refusal_may_name(refusal, bundle->title->owner);

    if (may_name)
        error_append(err, "; bundle '%s' ", bundle->title->name);
    else
        error_append(err, "; a bundle of %s ", refusal_tenant(refusal, bundle->title->owner).chars);
    if (!bundle->settings.spillable) {
        error_append(err, "is not spillable");
    } else if (use.activity <= ACTIVITY_ASLEEP && bundle->spill_failure && !bundle->host_copy) {
        error_append(err, "could not be copied to the host%s%s", may_name ? ": " : "",
                     may_name ? bundle->spill_failure : "");
    } else if (!use.whose) {
        error_append(err, "has held tickets");
    } else {
        const struct session *user = use.whose->hold.session;

        error_append(err, "%s %s", before[use.activity],
                     session_name_if(user, refusal_may_name(refusal, user->peer.tenant)).chars);
        if (use.activity == ACTIVITY_SILENT)
            error_append(err, ", which does not answer (is it stopped?)");
        else if (use.activity == ACTIVITY_OPEN)
            error_append(err, ", which has not put it to sleep");
    }
}

static bool is_in_the_way(const struct bundle *bundle, struct use use, uint64_t now)
{
    if (!bundle->settings.spillable)
        return use.activity == ACTIVITY_ASLEEP || use.activity == ACTIVITY_BUSY;
    return use.activity > ACTIVITY_ASLEEP || (bundle->spill_failure && !bundle->host_copy) ||
           (use.activity == ACTIVITY_ASLEEP && now - bundle->kept_at < NS_PER_S);
}

/* The hardest come first, since only a few are named. */
void victims_explain(struct registry *registry, const struct refusal *refusal, struct error *err)
{
    enum {
        MOST_NAMED = 3
    };
    uint64_t now = now_ns();
    unsigned n_named = 0;

    for (int activity = ACTIVITY_SILENT; refusal->device->gpu && activity >= ACTIVITY_UNUSED; activity--) {
        map_for_each(struct bundle, bundle, &registry->bundles, link) {
            if (!is_on(bundle, refusal->device))
                continue;
            struct use use = bundle_use(bundle, now);

            if ((int)use.activity == activity && is_in_the_way(bundle, use, now) && n_named++ < MOST_NAMED)
                explain(bundle, use, refusal, err);
        }
    }
}
