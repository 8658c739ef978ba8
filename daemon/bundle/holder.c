#include "daemon/bundle/holder.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/bundle/draft.h"
#include "daemon/bundle/eviction.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/residence.h"
#include "daemon/bundle/wake.h"

/* What may become of an intent, besides 0 and the statuses. */
enum {
    KEEP_WAITING = -1, /* it can be neither granted nor refused yet */
    ANSWERED = -2,     /* and there is nothing left to hold */
};

struct waiting {
    struct intent intent;
    struct event *timer;
    uint64_t deadline; /* of its timeout */

    /* It may wait for a load or a spill, which its timeout does not cover. */
    uint64_t for_move;      /* the bundle's id, or 0 */
    uint64_t moving_since;  /* its first need of one; 0 before that */
    uint64_t room_deadline; /* 0 if it does not wait for room */
    struct error failure;   /* of that move, if the status is not 0 */
    struct demand demand;   /* of a spill */
};

static void stop_waiting(struct holder *holder)
{
    struct waiting *waiting = holder->waiting;

    if (!waiting)
        return;
    demand_withdraw(&waiting->demand);
    timer_free(waiting->timer);
    free(waiting);
    holder->waiting = NULL;
}

static void holder_end(struct hold *hold, enum hold_end how)
{
    struct holder *holder = container_of(hold, struct holder, hold);
    struct bundle *bundle = holder->bundle;

    reader_unwatch(holder);
    if (bundle)
        wakes_forget(holder);
    if (hold->node && how != HOLD_RELEASED)
        hold->node->tainted = true;
    node_unref(hold->node);
    list_remove(&holder->link);
    charge_refund(&holder->charge);
    stop_waiting(holder);
    if (!bundle)
        title_advance(holder->title);
    free(holder);
    if (!bundle)
        return;
    if (how == HOLD_SHUTDOWN)
        draft_cancel(bundle); /* there is nobody left to answer */
    else
        bundle_let_go(bundle);
}

const struct hold_type holder_type = {.end = holder_end};

static void attach(struct holder *holder, struct bundle *bundle, struct node *node)
{
    holder->bundle = bundle;
    holder->hold.node = node;
    list_remove(&holder->link);
    list_append(&bundle->holders, &holder->link);
    bundle_settle(bundle);
}

/* Without a node, it begins asleep. */
static int become_reader(struct holder *holder, struct bundle *bundle, struct node *node, struct error *err)
{
    const struct registry_hooks *hooks = &holder->title->registry->hooks;

    attach(holder, bundle, node ? node_ref(node) : NULL);
    if (node)
        eviction_call_off(bundle);
    else
        title_advance(bundle->title); /* perhaps nobody else wants it loaded */

    int rc = hooks->save_reader(holder, err);
    if (rc == 0)
        hooks->grant(holder, hold_id(&holder->hold), node != NULL, true);
    return rc;
}

static void inherit_settings(struct intent *intent, const struct bundle_settings *old)
{
    struct bundle_settings *settings = &intent->settings;

    if (!intent->given.group)
        settings->access.group = old->access.group;
    if (!intent->given.mode)
        settings->access.mode = old->access.mode;
    if (!intent->given.spillable)
        settings->spillable = old->spillable;
    if (!intent->given.ttl)
        settings->ttl_ms = old->ttl_ms;
}

static int become_author(struct holder *holder, struct error *err)
{
    const struct registry_hooks *hooks = &holder->title->registry->hooks;
    struct intent *intent = &holder->waiting->intent;
    struct bundle *draft;

    if (holder->title->current)
        inherit_settings(intent, &holder->title->current->settings);
    int rc = device_choose_kind(intent->settings.device, intent->sharing, &intent->settings.kind, err);
    if (rc == 0)
        rc = draft_new(holder->title, &intent->settings, &draft, err);
    if (rc != 0)
        return rc;
    attach(holder, draft, NULL);
    rc = hooks->save_bundle(draft, err);
    if (rc == 0)
        rc = hooks->save_reader(holder, err);
    if (rc == 0)
        hooks->grant(holder, hold_id(&holder->hold), false, false);
    return rc;
}

static int try_create(struct holder *holder, struct error *err)
{
    const struct title *title = holder->title;
    const struct bundle *draft = title_draft(title);

    if (holder->waiting->intent.settings.replace)
        return become_author(holder, err);
    if (title->current)
        return draft_name_taken(title, err);
    if (draft)
        return error_set(err, GPUPOOL_E_EXISTS, "%s is already creating bundle '%s'; wait for it, or ask to replace it",
                         session_name(draft_author(draft)->hold.session).chars, title->name);
    return become_author(holder, err);
}

static bool has_expired(const struct holder *holder)
{
    return now_ns() >= holder->waiting->deadline;
}

static bool may_sleep(const struct holder *holder, const struct bundle *bundle)
{
    return holder->waiting->intent.may_sleep && bundle->settings.spillable && bundle->settings.kind == NODE_VMM;
}

static int await_load(struct holder *holder, struct bundle *bundle, struct error *err)
{
    struct waiting *waiting = holder->waiting;
    int64_t timeout_ms = may_sleep(holder, bundle) ? 0 : waiting->intent.alloc_timeout_ms;

    if (waiting->moving_since == 0) {
        waiting->room_deadline = timeout_ms == 0 ? 0 : deadline_after(timeout_ms);
        waiting->moving_since = timeout_ms > 0 && waiting->room_deadline != NEVER
                                    ? waiting->room_deadline - (uint64_t)timeout_ms * NS_PER_MS
                                    : now_ns();
    }
    struct load load = {
        .asker = holder->hold.session, .arrived = waiting->moving_since, .deadline = waiting->room_deadline};
    int rc = move_load(bundle, &load, err);
    if (rc != 0)
        return rc;
    waiting->for_move = bundle_id(bundle);
    if (now_ns() < waiting->room_deadline || !move_refuse_to_wait(bundle, &load.asker->peer, err))
        return KEEP_WAITING;
    if (may_sleep(holder, bundle))
        return become_reader(holder, bundle, NULL, err);
    return timeout_ms == 0 ? (int)err->status : error_append(err, " (waited %" PRId64 " ms)", timeout_ms);
}

/* The answer is never "not found", on which the caller would load the bundle again. */
static int await_device(const struct holder *holder, const struct bundle *bundle, struct error *err)
{
    const struct device *device = bundle->settings.device;

    if (!has_expired(holder))
        return KEEP_WAITING;
    return error_set(err, GPUPOOL_E_NO_DEVICE, "bundle '%s' is kept, but its GPU, the daemon's %s, is unavailable: %s",
                     holder->title->name, device->name, device->unavailable);
}

static int try_read(struct holder *holder, struct bundle *bundle, struct error *err)
{
    const struct intent *intent = &holder->waiting->intent;

    if (intent->device && intent->device != bundle->settings.device)
        return error_set(err, intent->kind == INTENT_OPEN ? GPUPOOL_E_NO_DEVICE : GPUPOOL_E_EXISTS,
                         "bundle '%s' belongs on the daemon's %s, not on %s; use one name for each device",
                         holder->title->name, bundle->settings.device->name, intent->device->name);
    if (intent->catalog_only) {
        holder->title->registry->hooks.show(holder->hold.session, hold_id(&holder->hold), bundle);
        return ANSWERED;
    }
    bool on_host = intent->no_load && bundle_state(bundle) == GPUPOOL_BUNDLE_READY;
    if (!on_host && !device_is_available(bundle->settings.device))
        return await_device(holder, bundle, err);
    if (bundle_state(bundle) == GPUPOOL_BUNDLE_LOADED || intent->no_load)
        return become_reader(holder, bundle, bundle->node, err);
    return await_load(holder, bundle, err);
}

/* No fitting bundle has turned up in time. */
static int give_up(const struct holder *holder, bool may_create, struct error *err)
{
    const struct intent *intent = &holder->waiting->intent;
    const struct title *title = holder->title;

    if (may_create)
        return error_set(err, GPUPOOL_E_TIMEOUT, "after %" PRId64 " ms, %s is still loading bundle '%s'; wait longer",
                         intent->timeout_ms, session_name(draft_author(title_draft(title))->hold.session).chars,
                         title->name);
    if (title->current && bundle_id(title->current) == intent->other_than)
        error_format(err, "bundle '%s' has no newer version than %" PRIu64, title->name, title->current->version);
    else if (title->current)
        error_format(err, "bundle '%s' is stale: its source key is '%s', not '%s'; load it again", title->name,
                     title->current->settings.source_key, intent->source_key);
    else
        title_not_found(title, &holder->hold.session->peer, err);
    if (intent->timeout_ms == 0)
        return error_with_status(err, GPUPOOL_E_NOT_FOUND);
    error_with_status(err, GPUPOOL_E_TIMEOUT);
    return error_append(err, " (waited %" PRId64 " ms)", intent->timeout_ms);
}

static int try_open_exactly(struct holder *holder, struct error *err)
{
    struct title *title = holder->title;
    struct bundle *bundle = map_get(&title->registry->bundles, holder->waiting->intent.id, struct bundle, link);

    if (!bundle || bundle->title != title || (bundle != title->current && !bundle_is_whole(bundle)))
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "that version of bundle '%s' is gone: it was replaced or removed and nobody held it, or it "
                         "did not survive a restart of the daemon",
                         title->name);
    int rc = access_check(bundle->tenant->core, &bundle->settings.access, &holder->hold.session->peer, ACCESS_READ,
                          "open", "bundle", title->name, err);
    return rc != 0 ? rc : try_read(holder, bundle, err);
}

static int try_open(struct holder *holder, struct error *err)
{
    const struct intent *intent = &holder->waiting->intent;
    const struct peer *peer = &holder->hold.session->peer;
    struct title *title = holder->title;
    struct bundle *bundle = title->current;

    if (intent->id != 0)
        return try_open_exactly(holder, err);
    if (bundle) {
        int rc = access_check(bundle->tenant->core, &bundle->settings.access, peer, ACCESS_READ, "open", "bundle",
                              title->name, err);
        if (rc != 0)
            return rc;
        bool has_key = !intent->source_key[0] || strcmp(intent->source_key, bundle->settings.source_key) == 0;
        if (has_key && bundle_id(bundle) != intent->other_than)
            return try_read(holder, bundle, err);
    }

    bool may_create = intent->kind == INTENT_OPEN_OR_CREATE && peer->tenant == title->owner;
    if (may_create && !title_draft(title))
        return become_author(holder, err);
    return has_expired(holder) ? give_up(holder, may_create, err) : KEEP_WAITING;
}

static int refuse_open_spill(const struct bundle *bundle, const struct peer *asker, struct error *err)
{
    enum {
        MOST_NAMED = 4
    };
    uint64_t now = now_ns();
    /* If all are asleep now, one of them has woken meanwhile, or has work that goes on. */
    enum activity least = bundle_use(bundle, now).activity > ACTIVITY_ASLEEP ? ACTIVITY_BUSY : ACTIVITY_ASLEEP;
    size_t n = 0;

    error_format(err, "bundle '%s' cannot be spilled until it has been closed or put to sleep by", bundle->title->name);
    error_with_status(err, GPUPOOL_E_DENIED);
    list_for_each(struct holder, reader, &bundle->holders, link) {
        const struct session *session = reader->hold.session;

        if (reader_activity(reader, now) < least || n++ >= MOST_NAMED)
            continue;
        error_append(err, "%s %s", n > 1 ? "," : "",
                     session_name_if(session, asker->admin || asker->tenant == session->peer.tenant).chars);
        if (reader_activity(reader, now) == ACTIVITY_SILENT)
            error_append(err, " (which does not answer)");
    }
    if (n > MOST_NAMED)
        error_append(err, " and %zu more", n - MOST_NAMED);
    if (bundle->held.n_stays > 0)
        error_append(err, "%s whoever receives its held tickets (see `gpupoolctl clients`)", n > 0 ? " and" : "");
    return GPUPOOL_E_DENIED;
}

static int try_spill(struct holder *holder, struct error *err)
{
    const struct peer *peer = &holder->hold.session->peer;
    struct title *title = holder->title;
    struct bundle *bundle = title->current;

    if (!bundle)
        return title_not_found(title, peer, err);

    int rc = access_check(bundle->tenant->core, &bundle->settings.access, peer, ACCESS_WRITE, "spill", "bundle",
                          title->name, err);
    if (rc != 0)
        return rc;
    if (!bundle->settings.device->gpu)
        return error_set(err, GPUPOOL_E_INVALID, "bundle '%s' belongs on the host; only a GPU's bundle can be spilled",
                         title->name);
    if (bundle_state(bundle) == GPUPOOL_BUNDLE_READY)
        return 0;

    struct waiting *waiting = holder->waiting;
    if (waiting->moving_since == 0)
        waiting->moving_since = now_ns();
    enum activity activity = bundle_use(bundle, now_ns()).activity;
    if (activity > ACTIVITY_ASLEEP || (activity == ACTIVITY_ASLEEP && bundle->kept_at > waiting->moving_since))
        return refuse_open_spill(bundle, peer, err);
    waiting->for_move = bundle_id(bundle);
    if (bundle->victim.demand)
        return KEEP_WAITING;
    /* It may have begun on a version that has been replaced since. */
    demand_withdraw(&waiting->demand);
    waiting->demand = (struct demand){.device = bundle->settings.device, .arrived = waiting->moving_since};
    rc = eviction_begin(bundle, &waiting->demand, false, err);
    return rc != 0 ? rc : KEEP_WAITING;
}

static int take_failure(struct holder *holder, struct error *err)
{
    struct waiting *waiting = holder->waiting;
    struct bundle *bundle = map_get(&holder->title->registry->bundles, waiting->for_move, struct bundle, link);

    *err = waiting->failure;
    if (bundle && is_lack_of_room(err) && may_sleep(holder, bundle))
        return become_reader(holder, bundle, NULL, err);
    return (int)err->status;
}

static int try_intent(struct holder *holder, struct error *err)
{
    struct waiting *waiting = holder->waiting;

    if (waiting->failure.status != GPUPOOL_OK)
        return take_failure(holder, err);
    waiting->for_move = 0;
    if (waiting->intent.kind == INTENT_CREATE)
        return try_create(holder, err);
    return waiting->intent.kind == INTENT_SPILL ? try_spill(holder, err) : try_open(holder, err);
}

void waiter_advance(struct holder *waiter)
{
    struct error err;
    int rc = try_intent(waiter, &err);

    if (rc == KEEP_WAITING) {
        const struct waiting *waiting = waiter->waiting;
        uint64_t deadline = waiting->for_move != 0 ? waiting->room_deadline : waiting->deadline, now = now_ns();

        timer_set(waiting->timer, deadline > now ? deadline : now + LATE_LOOK_NS);
        return;
    }
    if (rc == 0 && waiter->bundle) {
        stop_waiting(waiter);
        return;
    }
    if (rc == 0)
        waiter->title->registry->hooks.answer(waiter->hold.session, hold_id(&waiter->hold), NULL);
    else if (rc != ANSWERED)
        waiter->title->registry->hooks.answer(waiter->hold.session, hold_id(&waiter->hold), &err);
    hold_end(&waiter->hold, HOLD_RELEASED);
}

void waiters_fail_move(struct bundle *bundle, uint64_t room_deadline, const struct error *err)
{
    uint64_t tried_until = max_u64(room_deadline, now_ns());

    list_for_each(struct holder, waiter, &bundle->title->waiters, link) {
        if (waiter->waiting->for_move == bundle_id(bundle) && waiter->waiting->room_deadline <= tried_until)
            waiter->waiting->failure = *err;
    }
}

bool waiters_want(const struct bundle *bundle)
{
    list_for_each(struct holder, waiter, &bundle->title->waiters, link)
        if (waiter->waiting->for_move == bundle_id(bundle))
            return true;
    return false;
}

static void on_timeout(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    title_advance(((struct holder *)arg)->title);
}

static struct holder *holder_new(struct title *title, struct session *session, uint64_t id)
{
    struct holder *holder = calloc(1, sizeof(*holder));

    if (holder) {
        holder->title = title;
        list_init(&holder->link);
        hold_begin(&holder->hold, &holder_type, session, id);
    }
    return holder;
}

static int start_waiting(struct holder *holder, const struct intent *intent, struct error *err)
{
    struct waiting *waiting = calloc(1, sizeof(*waiting));
    if (!waiting)
        return error_no_heap(err);
    holder->waiting = waiting;
    waiting->intent = *intent;
    waiting->deadline = deadline_after(intent->timeout_ms);
    waiting->timer = evtimer_new(holder->title->registry->core->loop, on_timeout, holder);
    if (!waiting->timer)
        return error_no_heap(err);
    list_append(&holder->title->waiters, &holder->link);
    return 0;
}

int waiter_start(struct title *title, struct session *session, uint64_t id, const struct intent *intent,
                 struct error *err)
{
    struct holder *holder = holder_new(title, session, id);
    if (!holder)
        return error_no_heap(err);

    /* A look at the catalog that does not wait ends with this call, and `gpupoolctl ls` needs it at a full quota too.
     */
    bool is_a_look = intent->catalog_only && intent->timeout_ms == 0;
    int rc = is_a_look ? 0 : charge_take(&holder->charge, session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        rc = start_waiting(holder, intent, err);
    if (rc == 0)
        waiter_advance(holder);
    else
        hold_end(&holder->hold, HOLD_RELEASED);
    return rc;
}

bool reader_restore(struct bundle *bundle, struct node *node, struct session *session, uint64_t id, ledger_slot slot)
{
    struct holder *holder = holder_new(bundle->title, session, id);

    if (!holder) {
        node_unref(node);
        return false;
    }
    holder->hold.slot = slot;
    charge_force(&holder->charge, session->tenant, RESOURCE_OBJECTS, 1);
    attach(holder, bundle, node);
    return true;
}
