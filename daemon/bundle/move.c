#include "daemon/bundle/move.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "daemon/bundle/eviction.h"
#include "daemon/bundle/host_copy.h"
#include "daemon/bundle/wake.h"
#include "daemon/core/recovery.h"
#include "daemon/log.h"

struct move {
    struct bundle *bundle; /* NULL once cancelled */
    bool spill;
    struct device *gpu;
    struct claim *claim;
    uint64_t arrived, room_deadline; /* of the claim */
    struct node *from, *to;
    struct pinning *pinning;
    uint64_t copy_began;

    struct task task;
    atomic_bool cancelled;
    struct driver_copy copy; /* the worker's, from the submit to done() */
};

static void move_free(struct move *move)
{
    pinning_unref(move->pinning);
    node_unref(move->from);
    node_unref(move->to);
    /* After a load too: it may have waiters no longer, and so be the next to be evicted. */
    claims_advance(move->gpu);
    free(move);
}

static void tell_askers(struct bundle *bundle)
{
    title_advance(bundle->title);
    wakes_advance(bundle);
}

static int explain(const struct bundle *bundle, bool spill, const struct error *cause, struct error *err)
{
    struct error copy = *cause;

    return error_set(err, copy.status, "cannot %s bundle '%s': %s", spill ? "spill" : "load", bundle->title->name,
                     copy.text);
}

/* `failure` is NULL if it went well. */
static void move_end(struct move *move, const struct error *failure)
{
    struct bundle *bundle = move->bundle;

    if (bundle) {
        bundle->move = NULL;
        if (failure) {
            struct error err;
            uint64_t tried_until = move->to || move->spill ? NEVER : move->room_deadline;

            explain(bundle, move->spill, failure, &err);
            waiters_fail_move(bundle, tried_until, &err);
            if (move->spill)
                eviction_note_failure(bundle, failure);
            else
                wakes_fail_load(bundle, tried_until, !move->to && is_lack_of_room(&err), &err);
        }
        tell_askers(bundle);
        evictions_review_soon(bundle_registry(bundle));
        bundle_settle(bundle);
    }
    move_free(move);
}

static void count_copy(const struct move *move)
{
    struct bundle *bundle = move->bundle;
    uint64_t now = now_ns(), took = now - move->copy_began;

    bundle->switch_ns += took;
    move->gpu->switch_ns += took;
    if (move->spill) {
        free(bundle->spill_failure);
        bundle->spill_failure = NULL;
        return;
    }
    bundle->switches++;
    move->gpu->switches++;
    bundle->load_ns = took;
    bundle->last_used = bundle->resident_since = now;
    bundle->wanted_since = move->arrived;
}

/* A node that the bundle does not keep leaves the ledger with the move's reference, when no record names it. */
static int give_node(struct move *move, struct error *err)
{
    struct bundle *bundle = move->bundle;
    bool keeps_both = move->spill || bundle->settings.spillable;
    int rc = node_store(move->to, err);
    if (rc != 0)
        return rc;

    bundle->node = move->spill ? move->from : move->to;
    host_copy_set(bundle, move->spill ? move->to : keeps_both ? move->from : NULL);
    rc = bundle_registry(bundle)->hooks.save_bundle(bundle, err);
    if (rc != 0) {
        bundle->node = move->from;
        host_copy_set(bundle, NULL);
        return rc;
    }
    node_ref(move->to);
    if (!keeps_both)
        node_unref(move->from);
    /* Models that take turns would fill the log. */
    if (move->spill || bundle->switches == 0)
        log_info("%s bundle '%s' of %s (%s) %s %s", move->spill ? "spilled" : "loaded", bundle->title->name,
                 title_owner(bundle->title).chars, size_text(bundle->size).chars, move->spill ? "from" : "onto",
                 move->gpu->name);
    count_copy(move);
    return 0;
}

static bool move_step(struct task *task)
{
    struct move *move = container_of(task, struct move, task);

    return driver_copy_step(move->gpu->driver, &move->copy, atomic_load(&move->cancelled));
}

static void move_done(struct task *task)
{
    struct move *move = container_of(task, struct move, task);
    struct error *err = &move->copy.err;
    struct device *gpu = move->gpu;

    /* If the driver has failed since the last slice, the host's copy is the one to keep. */
    if (!move->spill)
        recovery_notice_loss(gpu);
    if (move->copy.status == 0 && move->to->absent) {
        driver_losses(gpu->driver, err);
        move->copy.status = (int)err->status;
    }
    bool failed = move->bundle && (move->copy.status != 0 || give_node(move, err) != 0);
    move_end(move, failed ? err : NULL);
    recovery_notice_loss(gpu);
}

static void on_claimed(void *arg, struct node *node, const struct error *err)
{
    struct move *move = arg;

    move->claim = NULL;
    if (!node) {
        move_end(move, err);
        return;
    }
    move->to = node;
    move->pinning = move->spill ? NULL : pinning_get(move->bundle);
    move->copy_began = now_ns();

    const struct node *on_gpu = move->spill ? move->from : move->to;
    const struct node *on_host = move->spill ? move->to : move->from;
    move->copy = (struct driver_copy){
        .to_host = move->spill,
        .kind = on_gpu->kind,
        .backing = &on_gpu->backing,
        .node = on_gpu->in_driver,
        .host_fd = on_host->backing.handle.fd,
        .size = move->bundle->size,
        .pin_as = move->pinning ? node_id(on_host) : 0,
    };
    move->task = (struct task){.step = move_step, .done = move_done, .lengthy = true};
    worker_submit(move->gpu->worker, &move->task);
    tell_askers(move->bundle);
}

static int move_start(struct bundle *bundle, struct claim_spec spec, struct error *err)
{
    if (device_check(bundle->settings.device, err) != 0)
        return explain(bundle, spec.kind == NODE_HOST, err, err);

    struct move *move = calloc(1, sizeof(*move));
    if (!move)
        return error_no_heap(err);
    move->bundle = bundle;
    move->spill = spec.kind == NODE_HOST;
    move->gpu = bundle->settings.device;
    move->arrived = spec.arrived;

    spec.tenant = bundle->tenant;
    spec.use = NODE_BUNDLE;
    spec.min_size = max_u64(bundle->size, 1);
    spec.done = on_claimed;
    spec.arg = move;
    if (claim_start(&spec, &move->claim, err) != 0) {
        int rc = explain(bundle, move->spill, err, err);
        free(move);
        return rc;
    }
    move->from = node_ref(bundle->node);
    bundle->move = move;
    bundle_settle(bundle);
    return 0;
}

int move_spill(struct bundle *bundle, struct error *err)
{
    struct device *host = bundle_registry(bundle)->core->devices[0];

    return move_start(bundle, (struct claim_spec){.device = host, .kind = NODE_HOST, .sealable = true}, err);
}

int move_load(struct bundle *bundle, const struct load *load, struct error *err)
{
    int64_t left_ms = timeout_until(load->deadline);
    struct claim_spec spec = {
        .device = bundle->settings.device,
        .kind = bundle->settings.kind,
        .asker = load->asker,
        .arrived = load->arrived,
        .timeout_ms = left_ms,
        .waited_ms = excess(excess(load->deadline, load->arrived) / NS_PER_MS, (uint64_t)left_ms),
        .after_frees = true,
        .following = load->following,
        .following_of_tenant = load->following_of_tenant,
        .is_wake = load->is_wake && bundle->settings.spillable,
        .is_nested = load->is_nested,
        .is_part = load->is_part,
    };

    if (bundle->move && bundle->move->claim)
        claim_join(bundle->move->claim, &spec);
    int rc = bundle->move ? 0 : move_start(bundle, spec, err);
    if (rc == 0) {
        bundle->move->arrived = min_u64(bundle->move->arrived, load->arrived);
        bundle->move->room_deadline = max_u64(bundle->move->room_deadline, load->deadline);
    }
    return rc;
}

bool move_refuse_to_wait(const struct bundle *bundle, const struct peer *asker, struct error *err)
{
    if (!bundle->move->claim || !claim_explain_wait(bundle->move->claim, asker, err))
        return false;
    bundle->settings.device->refusals++;
    explain(bundle, false, err, err);
    return true;
}

bool move_is_stalled(const struct bundle *bundle, uint64_t now)
{
    return bundle->move && bundle->move->claim && claim_is_stalled(bundle->move->claim, now);
}

struct node *move_target(const struct bundle *bundle)
{
    return bundle->move && !bundle->move->spill ? bundle->move->to : NULL;
}

void move_cancel(struct bundle *bundle)
{
    struct move *move = bundle->move;

    if (!move)
        return;
    bundle->move = NULL;
    move->bundle = NULL;
    if (move->claim) {
        claim_cancel(move->claim);
        move_free(move);
    } else {
        atomic_store(&move->cancelled, true);
    }
}
