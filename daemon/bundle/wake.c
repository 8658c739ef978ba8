#include "daemon/bundle/wake.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/bundle/eviction.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/residence.h"

/* See wakes_note_eviction(). */
#define STEP_ASIDE_NS (500 * NS_PER_MS)

/* One bundle of a wake. */
struct part {
    struct wake *wake;
    struct holder *reader; /* NULL once that has ended */
    bool is_wanted;        /* if not, the caller has it awake already */
    bool is_repeat;        /* an earlier part has the same bundle */
    uint64_t aside_until;  /* it is not to be loaded before then */
    struct list link;      /* in bundle->wakes */
};

struct wake {
    struct hold hold;
    struct registry *registry;
    struct device *device; /* of its first bundle, on which it is counted */
    struct charge charge;
    struct event *advance;
    int64_t timeout_ms;
    uint64_t arrived, deadline;
    bool is_granted;
    uint64_t next_ping;   /* 0 until its bundles are full; see await_client() */
    uint64_t request;     /* that waits for an answer, or 0 */
    struct error failure; /* if the status is not 0 */
    size_t n_wanted, n_parts;
    struct part parts[];
};

#define for_each_part(name, wake)                                                                                      \
    for (struct part *name = (wake)->parts; (name) < (wake)->parts + (wake)->n_parts; (name)++)
#define for_each_wanted(name, wake)                                                                                    \
    for (struct part *name = (wake)->parts; (name) < (wake)->parts + (wake)->n_wanted; (name)++)
#define for_each_part_of(name, bundle) list_for_each(struct part, name, &(bundle)->wakes, link)

static void advance_soon(struct wake *wake)
{
    if (!wake->registry->core->stopping)
        event_active(wake->advance, EV_TIMEOUT, 0);
}

void wakes_advance(struct bundle *bundle)
{
    for_each_part_of(part, bundle)
        advance_soon(part->wake);
}

static void leave(struct part *part)
{
    struct holder *reader = part->reader;

    if (!reader)
        return;
    part->reader = NULL;
    list_remove(&part->link);
    reader->n_granted -= part->is_wanted && part->wake->is_granted;
    reader_update_ask(reader);
    title_advance(reader->title);
    claims_advance(reader->bundle->settings.device);
    evictions_review_soon(part->wake->registry);
}

static void wake_end(struct hold *hold, enum hold_end how)
{
    struct wake *wake = container_of(hold, struct wake, hold);

    (void)how;
    for_each_part(part, wake)
        leave(part);
    wake->device->waiting_wakes--;
    timer_free(wake->advance);
    charge_refund(&wake->charge);
    free(wake);
}

static const struct hold_type wake_type = {.end = wake_end};

static void fail(struct wake *wake, const struct error *err)
{
    if (wake->failure.status == GPUPOOL_OK)
        wake->failure = *err;
    advance_soon(wake);
}

void wakes_forget(struct holder *reader)
{
    struct error err;

    error_set(&err, GPUPOOL_E_INVALID, "bundle '%s' was closed during its wake", reader->title->name);
    list_for_each_safe(struct part, part, &reader->bundle->wakes, link) {
        if (part->reader != reader)
            continue;
        if (part->is_wanted)
            fail(part->wake, &err);
        leave(part);
    }
}

bool wakes_want(const struct bundle *bundle)
{
    for_each_part_of(part, bundle)
        if (part->is_wanted && part->aside_until == 0)
            return true;
    return false;
}

/*
 * A stalled wake has lost a bundle to a younger demand. It stands ahead of that in line, and would take the room for
 * another of its bundles, and so on without end. So it steps aside for a moment.
 */
void wakes_note_eviction(struct bundle *bundle, uint64_t arrived)
{
    for_each_part_of(lost, bundle) {
        if (!lost->is_wanted || lost->wake->arrived >= arrived)
            continue;
        for_each_wanted(part, lost->wake) {
            if (!part->reader || part->reader->bundle->settings.device != bundle->settings.device)
                continue;
            part->aside_until = now_ns() + STEP_ASIDE_NS;
            title_advance(part->reader->title);
        }
    }
}

uint64_t wakes_oldest(const struct holder *reader)
{
    for_each_part_of(part, reader->bundle)
        if (part->reader == reader && part->is_wanted)
            return part->wake->arrived;
    return NEVER;
}

/* One that may never get all of its bundles must not keep the others, or load them only to lose them again. */
static bool is_stalled(struct wake *wake, uint64_t now)
{
    for_each_wanted(part, wake) {
        const struct bundle *bundle = part->reader ? part->reader->bundle : NULL;

        if (bundle && !bundle_gpu_node(bundle) &&
            (!device_is_available(bundle->settings.device) || move_is_stalled(bundle, now)))
            return true;
    }
    return false;
}

bool wakes_keep(const struct bundle *bundle, uint64_t arrived, uint64_t now)
{
    for_each_part_of(part, bundle) {
        struct wake *wake = part->wake;

        if (wake->arrived == arrived || (wake->arrived < arrived && !wake->is_granted && !is_stalled(wake, now)))
            return true;
    }
    return false;
}

enum nesting wakes_nesting(const struct bundle *bundle, uint64_t now)
{
    enum nesting nesting = NESTING_NONE;

    for_each_part_of(part, bundle) {
        if (part->is_wanted || part->wake->is_granted)
            continue;
        if (!is_stalled(part->wake, now))
            return NESTING_GOES_ON;
        nesting = NESTING_STALLED;
    }
    return nesting;
}

/* ---- Waiting ---- */

static int time_out(const struct wake *wake, struct error *err)
{
    if (wake->timeout_ms > 0 && !strstr(err->text, "(waited"))
        error_append(err, " (waited %" PRId64 " ms)", wake->timeout_ms);
    return error_with_status(err, GPUPOOL_E_TIMEOUT);
}

void wakes_fail_load(struct bundle *bundle, uint64_t room_deadline, bool found_no_room, const struct error *err)
{
    for_each_part_of(part, bundle) {
        struct error failure = *err;

        if (!part->is_wanted || part->wake->deadline > max_u64(room_deadline, now_ns()))
            continue;
        if (found_no_room)
            time_out(part->wake, &failure);
        fail(part->wake, &failure);
    }
}

/* Whoever evicts a bundle that the caller has awake is waiting for the caller, who so must not wait for them. */
static bool is_awaited(struct wake *wake)
{
    for_each_part(part, wake)
        if (!part->is_wanted && part->reader && part->reader->bundle->victim.firm_since != 0)
            return true;
    return false;
}

/*
 * A wake has one claim on a GPU at a time, which makes room for all that it lacks there, or for nothing. Returns false
 * if that is another bundle's.
 */
static bool may_claim(struct wake *wake, const struct bundle *bundle, struct load *load)
{
    bool is_claiming = false;

    for_each_wanted(part, wake) {
        const struct bundle *other = part->reader->bundle;

        if (part->is_repeat || other == bundle || other->settings.device != bundle->settings.device ||
            bundle_gpu_node(other))
            continue;
        is_claiming |= other->move != NULL;
        uint64_t size = other->move ? 0 : bundle_gpu_size(other);
        load->following += size;
        load->following_of_tenant += other->tenant == bundle->tenant ? size : 0;
    }
    return bundle->move || !is_claiming;
}

/* Sets *has_node, unless the wake has to go on waiting for this bundle. */
static int seek_node(struct part *part, uint64_t now, bool *has_node, struct error *err)
{
    struct wake *wake = part->wake;
    struct bundle *bundle = part->reader->bundle;
    const struct device *device = bundle->settings.device;
    bool is_late = now >= wake->deadline;

    *has_node = false;
    part->aside_until = now < part->aside_until && !is_late ? part->aside_until : 0;
    if (bundle->lost || bundle->node->absent)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "bundle '%s' did not survive the daemon's restart; close it and load it again",
                         bundle->title->name);
    if (bundle->victim.firm_since != 0 && !is_awaited(wake)) {
        error_format(err, "bundle '%s' is giving up its room on %s to a request that has waited longer",
                     bundle->title->name, device->name);
        return is_late ? time_out(wake, err) : 0;
    }
    *has_node = bundle_gpu_node(bundle) != NULL;
    if (*has_node)
        return 0;
    if (!device_is_available(device))
        return is_late ? device_check(device, err) : 0;

    struct load load = {.asker = wake->hold.session,
                        .arrived = wake->arrived,
                        .deadline = wake->deadline,
                        .is_wake = true,
                        .is_nested = wake->n_parts > wake->n_wanted,
                        .is_part = wake->n_wanted > 1};
    if (part->aside_until != 0 || !may_claim(wake, bundle, &load) || (!bundle->move && is_stalled(wake, now)))
        return 0;
    int rc = move_load(bundle, &load, err);
    return rc == 0 && is_late && move_refuse_to_wait(bundle, &load.asker->peer, err) ? time_out(wake, err) : rc;
}

static void grant(struct wake *wake)
{
    uint64_t ids[GPUPOOL_MAX_WAKE];

    wake->is_granted = true;
    for_each_wanted(part, wake) {
        part->aside_until = 0;
        ids[part - wake->parts] = node_id(bundle_gpu_node(part->reader->bundle));
        part->reader->n_granted++;
        reader_update_ask(part->reader);
    }
    wake->registry->hooks.show_nodes(wake->hold.session, wake->request, ids, wake->n_wanted);
    wake->request = 0;
    evictions_review_soon(wake->registry);
}

static int seek_nodes(struct wake *wake, uint64_t now, struct error *err)
{
    uint64_t next_look = now < wake->deadline ? wake->deadline : now + LATE_LOOK_NS;
    bool has_all = true, has_node;

    for_each_wanted(part, wake) {
        int rc = seek_node(part, now, &has_node, err);
        if (rc != 0)
            return rc;
        has_all &= has_node;
        next_look = part->aside_until != 0 ? min_u64(next_look, part->aside_until) : next_look;
    }
    if (has_all)
        grant(wake);
    timer_set(wake->advance, has_all ? NEVER : next_look);
    return 0;
}

static bool is_filled(struct wake *wake)
{
    for_each_wanted(part, wake)
        if (bundle_state(part->reader->bundle) != GPUPOOL_BUNDLE_LOADED)
            return false;
    return true;
}

/*
 * A client that was stopped while it waited would keep bundles that it has not even mapped. So its grant ends, and it
 * asks again when it continues. One that is only slow to map still answers.
 */
static void await_client(struct wake *wake, uint64_t now)
{
    bool is_due = wake->next_ping != 0 && now >= wake->next_ping;

    if (wake->next_ping == 0 || is_due)
        wake->next_ping = now + SILENT_AFTER_NS;
    for_each_wanted(part, wake) {
        struct holder *reader = part->reader;

        if (is_due && (!reader || (reader->hold.node != reader->bundle->node && !reader_ping(reader, now)))) {
            hold_end(&wake->hold, HOLD_RELEASED);
            return;
        }
    }
    timer_set(wake->advance, wake->next_ping);
}

static void advance(struct wake *wake)
{
    struct error *failure = &wake->failure, err;
    uint64_t now = now_ns();

    if (failure->status == GPUPOOL_OK && !wake->is_granted && seek_nodes(wake, now, &err) != 0)
        *failure = err;
    bool has_failed = failure->status != GPUPOOL_OK;
    if (!has_failed && !(wake->is_granted && is_filled(wake)))
        return;
    if (wake->request == 0) {
        await_client(wake, now);
        return;
    }
    if (!has_failed) {
        wake->device->wakes++;
        wake->device->wake_ns += now - wake->arrived;
    }
    wake->registry->hooks.answer(wake->hold.session, wake->request, has_failed ? failure : NULL);
    hold_end(&wake->hold, HOLD_RELEASED);
}

static void on_advance(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    advance(arg);
}

/* ---- Requests ---- */

static void add_part(struct wake *wake, struct holder *reader, bool is_wanted)
{
    struct part *part = &wake->parts[wake->n_parts++];
    struct list *wakes = &reader->bundle->wakes;
    bool is_repeat = !list_is_empty(wakes) && container_of(wakes->prev, struct part, link)->wake == wake;

    *part = (struct part){.wake = wake, .reader = reader, .is_wanted = is_wanted, .is_repeat = is_repeat};
    wake->n_wanted += is_wanted;
    list_append(wakes, &part->link);
}

/* Bundles that fit one at a time, but not together, would otherwise be waited for without end. */
static int check_fit(struct wake *wake, struct error *err)
{
    for_each_wanted(wanted, wake) {
        const struct bundle *bundle = wanted->reader->bundle;
        const struct device *device = bundle->settings.device;
        uint64_t on_device = 0, of_owner = 0;

        if (bundle_gpu_node(bundle) || !device_is_available(device))
            continue;
        for_each_part(part, wake) {
            const struct bundle *other = part->reader->bundle;
            uint64_t size = !part->is_repeat && other->settings.device == device ? bundle_gpu_size(other) : 0;

            on_device += size;
            of_owner += other->tenant == bundle->tenant ? size : 0;
        }
        bool fits_cap = on_device <= device->limit;
        if (on_device > bundle_gpu_size(bundle) && (!fits_cap || of_owner > tenant_quota(bundle->tenant, device)))
            return error_set(
                err, fits_cap ? GPUPOOL_E_QUOTA : GPUPOOL_E_NO_MEMORY,
                "cannot wake bundle '%s': with those that the caller wakes or has awake it needs %s on %s, "
                "where %s is %s",
                bundle->title->name, size_text(fits_cap ? of_owner : on_device).chars, device->name,
                fits_cap ? "its owner's quota" : "the pool's cap",
                size_text(fits_cap ? tenant_quota(bundle->tenant, device) : device->limit).chars);
    }
    return 0;
}

int wake_start(struct session *session, uint64_t id, const struct wake_spec *spec, struct error *err)
{
    struct wake *wake = calloc(1, sizeof(*wake) + spec->n_readers * sizeof(*wake->parts));
    if (!wake)
        return error_no_heap(err);

    struct registry *registry = wake->registry = spec->readers[0]->title->registry;
    wake->device = spec->readers[0]->bundle->settings.device;
    wake->device->waiting_wakes++;
    wake->request = id;
    wake->timeout_ms = spec->timeout_ms;
    /* A demand knows its own wake by this time, so no two are equal. */
    wake->arrived = registry->last_arrival = max_u64(now_ns(), registry->last_arrival + 1);
    wake->deadline = spec->timeout_ms == 0 ? 0 : deadline_after(spec->timeout_ms);
    hold_begin(&wake->hold, &wake_type, session, id);
    for (size_t i = 0; i < spec->n_readers; i++)
        add_part(wake, spec->readers[i], i < spec->n_wanted);
    wake->advance = evtimer_new(session->core->loop, on_advance, wake);

    int rc = wake->advance ? check_fit(wake, err) : error_no_heap(err);
    if (rc == 0)
        rc = charge_take(&wake->charge, session->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        advance(wake);
    else
        hold_end(&wake->hold, HOLD_RELEASED);
    return rc;
}

static int no_such_wake(struct error *err)
{
    return error_set(err, GPUPOOL_E_NOT_FOUND, "the daemon has given up the wake, or was restarted during it");
}

int wake_give_node(struct holder *reader, struct error *err)
{
    struct node *node = bundle_gpu_node(reader->bundle);

    if (reader->n_granted > 0 && node && !node->absent) {
        reader_set_node(reader, node);
        return 0;
    }
    for_each_part_of(part, reader->bundle) {
        if (part->reader == reader && part->wake->is_granted && part->wake->failure.status != GPUPOOL_OK) {
            *err = part->wake->failure;
            return (int)err->status;
        }
    }
    return no_such_wake(err);
}

int wake_await_filled(struct session *session, uint64_t id, uint64_t request, struct error *err)
{
    struct hold *hold = hold_find(session, id, &wake_type);
    struct wake *wake = hold ? container_of(hold, struct wake, hold) : NULL;

    if (!wake || !wake->is_granted || wake->request != 0)
        return no_such_wake(err);
    wake->request = request;
    advance(wake);
    return 0;
}
