#include "daemon/bundle/eviction.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/bundle/host_copy.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/residence.h"
#include "daemon/bundle/wake.h"
#include "daemon/core/recall.h"
#include "daemon/log.h"

/* Readers write their pages without a word, so the daemon looks at this interval while it has a victim. */
#define REVIEW_NS (5 * NS_PER_MS)

/* A demand's first firm eviction lasts as long as the demand has waited, within these. Each next lasts twice as long.
 */
#define SHORTEST_FIRM_NS (2 * NS_PER_S)
#define LONGEST_FIRST_FIRM_NS (60 * NS_PER_S)

#define for_each_victim(name, registry) list_for_each_safe(struct bundle, name, &(registry)->victims, victim.link)

void evictions_review_soon(struct registry *registry)
{
    if (!list_is_empty(&registry->victims))
        event_active(registry->review, EV_TIMEOUT, 0);
}

static void update_asks(struct bundle *bundle)
{
    list_for_each(struct holder, reader, &bundle->holders, link)
        reader_update_ask(reader);
    wakes_advance(bundle);
}

void eviction_note_failure(struct bundle *bundle, const struct error *err)
{
    if (!bundle->spill_failure || strcmp(bundle->spill_failure, err->text) != 0)
        log_warning("bundle '%s' of %s stays on %s: %s", bundle->title->name, title_owner(bundle->title).chars,
                    bundle->settings.device->name, err->text);
    free(bundle->spill_failure);
    bundle->spill_failure = strdup(err->text);
    bundle->spill_failed = now_ns();
    eviction_call_off(bundle);
}

int eviction_begin(struct bundle *bundle, struct demand *demand, bool firm, struct error *err)
{
    struct victim *victim = &bundle->victim;
    uint64_t now = now_ns();

    int rc = bundle->host_copy || bundle->move ? 0 : move_spill(bundle, err);
    if (rc != 0) {
        eviction_note_failure(bundle, err);
        return rc;
    }
    if (victim->demand && firm == (victim->firm_since != 0))
        return 0;
    if (!victim->demand) {
        victim->demand = demand;
        demand->n_victims++;
        list_append(&bundle_registry(bundle)->victims, &victim->link);
    }
    victim->asked_at = now;
    victim->firm_since = firm ? now : 0;
    if (firm && demand->firm_ns == 0)
        demand->firm_ns = min_u64(max_u64(SHORTEST_FIRM_NS, now - demand->arrived), LONGEST_FIRST_FIRM_NS);
    update_asks(bundle);
    evictions_review_soon(bundle_registry(bundle));
    return 0;
}

/* A spillable bundle's copy goes on, as it saves the next eviction the time. */
void eviction_end(struct bundle *bundle)
{
    if (!bundle->victim.demand)
        return;
    bundle->victim.demand->n_victims--;
    list_remove(&bundle->victim.link);
    bundle->victim = (struct victim){0};
    if (!bundle->settings.spillable) {
        move_cancel(bundle);
        host_copy_drop(bundle);
    }
    update_asks(bundle);
    title_advance(bundle->title);
}

void evictions_end_all(struct registry *registry, struct demand *demand)
{
    for_each_victim(bundle, registry)
        if (bundle->victim.demand == demand)
            eviction_end(bundle);
    demand_expect(demand, 0);
    claims_advance(demand->device);
}

void eviction_call_off(struct bundle *bundle)
{
    if (bundle->victim.demand)
        evictions_end_all(bundle_registry(bundle), bundle->victim.demand);
}

/* Nobody can tell when the users of a firm eviction will have done, so its demand waits like any other. */
void evictions_count(struct registry *registry, struct demand *demand)
{
    uint64_t now = now_ns(), bytes = 0;
    bool is_soon = true;

    for_each_victim(bundle, registry) {
        if (bundle->victim.demand != demand)
            continue;
        bytes += bundle->node->size;
        is_soon &= bundle->victim.firm_since == 0 || bundle_use(bundle, now).activity == ACTIVITY_UNUSED;
    }
    demand_expect(demand, is_soon ? bytes : 0);
}

/* ---- Reviewing ---- */

/*
 * How long the work that sleeping readers have queued is waited for. Meanwhile no other demand is served or times out,
 * so one that can ask again soon looks for other victims.
 */
static uint64_t soft_deadline(const struct victim *victim)
{
    return victim->asked_at + (victim->demand->is_patient ? SILENT_AFTER_NS : RECALL_BUSY_WAIT_MS * NS_PER_MS);
}

/* Notes why not, for the next choice of victims. */
static bool may_go_on(struct bundle *bundle, uint64_t now)
{
    const struct victim *victim = &bundle->victim;
    struct demand *demand = victim->demand;
    struct use use = bundle_use(bundle, now);

    use_log_silence(use);
    if (use.activity >= ACTIVITY_OPEN || bundle->node->absent)
        return false;
    if (victim->firm_since == 0) {
        bool is_kept =
            use.activity == ACTIVITY_BUSY ||
            (use.activity == ACTIVITY_ASLEEP && (use.last_used > victim->asked_at || now > soft_deadline(victim)));

        if (is_kept)
            bundle->last_used = bundle->kept_at = now;
        return !is_kept;
    }
    if (use.activity == ACTIVITY_UNUSED || now < victim->firm_since + demand->firm_ns)
        return true;
    log_info("bundle '%s' of %s stays on %s for now: %s has not done with it", bundle->title->name,
             title_owner(bundle->title).chars, bundle->settings.device->name,
             session_name(use.whose->hold.session).chars);
    bundle->last_used = bundle->resident_since = bundle->kept_at = demand->gave_up_at = now;
    bundle->wanted_since = 0;
    demand->firm_ns *= 2;
    return false;
}

static bool is_ready(struct registry *registry, const struct demand *demand, uint64_t now)
{
    for_each_victim(bundle, registry)
        if (bundle->victim.demand == demand &&
            (!bundle->host_copy || bundle_use(bundle, now).activity != ACTIVITY_UNUSED))
            return false;
    return true;
}

/* The GPU's node leaves the ledger only when the record no longer names it. */
static int take_off_gpu(struct bundle *bundle, struct error *err)
{
    struct node *on_gpu = bundle->node, *copy = bundle->host_copy;

    bundle->node = copy;
    host_copy_set(bundle, NULL);
    int rc = bundle_registry(bundle)->hooks.save_bundle(bundle, err);
    if (rc != 0) {
        bundle->node = on_gpu;
        host_copy_set(bundle, copy);
        return rc;
    }
    on_gpu->device->evictions++;
    wakes_note_eviction(bundle, bundle->victim.demand->arrived);
    node_unref(on_gpu);
    return 0;
}

static void finish(struct registry *registry, struct demand *demand, uint64_t now)
{
    struct error err;

    demand->met_at = now;
    demand->most_held = excess(device_bytes_held(demand->device), demand->bytes);
    for_each_victim(bundle, registry) {
        if (bundle->victim.demand != demand || take_off_gpu(bundle, &err) == 0)
            continue;
        waiters_fail_move(bundle, NEVER, &err);
        eviction_note_failure(bundle, &err);
        return;
    }
    evictions_end_all(registry, demand);
}

/* Says whether it has ended any eviction, which may have changed the list anywhere. */
static bool review_once(struct registry *registry)
{
    uint64_t now = now_ns();

    for_each_victim(bundle, registry) {
        if (!may_go_on(bundle, now)) {
            eviction_call_off(bundle);
            return true;
        }
    }
    for_each_victim(bundle, registry) {
        if (is_ready(registry, bundle->victim.demand, now)) {
            finish(registry, bundle->victim.demand, now);
            return true;
        }
        evictions_count(registry, bundle->victim.demand);
    }
    return false;
}

static void on_review(evutil_socket_t fd, short what, void *arg)
{
    struct registry *registry = arg;

    (void)fd, (void)what;
    while (review_once(registry))
        continue;
    timer_set(registry->review, list_is_empty(&registry->victims) ? NEVER : now_ns() + REVIEW_NS);
}

int evictions_init(struct registry *registry, struct error *err)
{
    list_init(&registry->victims);
    registry->review = evtimer_new(registry->core->loop, on_review, registry);
    return registry->review ? 0 : error_no_heap(err);
}
