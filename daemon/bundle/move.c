#include "daemon/bundle/move.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "daemon/bundle/holder.h"
#include "daemon/core/recovery.h"
#include "daemon/log.h"

struct move {
    struct bundle *bundle; /* NULL once cancelled */
    bool spill;
    struct device *gpu;
    struct claim *claim;
    uint64_t room_deadline; /* of the claim; 0 if it does not wait */
    struct node *from, *to;

    struct task task;
    atomic_bool cancelled;
    struct driver_copy copy; /* the worker's, from the submit to done() */
};

static void move_free(struct move *move)
{
    if (move->spill)
        move->gpu->spilling -= move->from->size;
    node_unref(move->from);
    node_unref(move->to);
    /* After a load too: it may have waiters no longer, and so be the next to be spilled. */
    claims_advance(move->gpu);
    free(move);
}

void move_note_failed_spill(struct bundle *bundle, uint64_t now, const struct error *err)
{
    bundle->spill_failed = now;
    log_warning("bundle '%s' of uid %u stays on %s: %s", bundle->title->name, bundle->title->owner,
                bundle->settings.device->name, err->text);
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

            explain(bundle, move->spill, failure, &err);
            waiters_fail_move(bundle->title, move->to ? NEVER : move->room_deadline, &err);
            if (move->spill)
                move_note_failed_spill(bundle, now_ns(), failure);
        }
        title_advance(bundle->title);
        bundle_settle(bundle);
    }
    move_free(move);
}

/* The old node leaves the ledger only with the move's reference, when the record no longer names it. */
static int swap_nodes(struct move *move, struct error *err)
{
    struct bundle *bundle = move->bundle;
    int rc = node_store(move->to, err);
    if (rc != 0)
        return rc;

    bundle->node = move->to;
    if (!move->spill)
        bundle->last_used = now_ns();
    rc = bundle_registry(bundle)->hooks.save_bundle(bundle, err);
    if (rc != 0) {
        bundle->node = move->from;
        return rc;
    }
    node_ref(move->to);
    node_unref(move->from);
    log_info("%s bundle '%s' of uid %u (%s) %s %s", move->spill ? "spilled" : "loaded", bundle->title->name,
             bundle->title->owner, size_text(bundle->size).chars, move->spill ? "from" : "onto", move->gpu->name);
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
    bool failed = move->bundle && (move->copy.status != 0 || swap_nodes(move, err) != 0);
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

    const struct node *on_gpu = move->spill ? move->from : move->to;
    const struct node *on_host = move->spill ? move->to : move->from;
    move->copy = (struct driver_copy){
        .to_host = move->spill,
        .kind = on_gpu->kind,
        .backing = &on_gpu->backing,
        .node = on_gpu->in_driver,
        .host_fd = on_host->backing.handle.fd,
        .size = move->bundle->size,
    };
    move->task = (struct task){.step = move_step, .done = move_done, .lengthy = true};
    worker_submit(move->gpu->worker, &move->task);
}

static int move_start(struct bundle *bundle, struct claim_spec spec, uint64_t room_deadline, struct error *err)
{
    if (device_check(bundle->settings.device, err) != 0)
        return explain(bundle, spec.kind == NODE_HOST, err, err);

    struct move *move = calloc(1, sizeof(*move));
    if (!move)
        return error_no_heap(err);
    move->bundle = bundle;
    move->spill = spec.kind == NODE_HOST;
    move->gpu = bundle->settings.device;
    move->room_deadline = room_deadline;

    spec.timeout_ms =
        room_deadline == NEVER ? -1 : (int64_t)(round_up(excess(room_deadline, now_ns()), NS_PER_MS) / NS_PER_MS);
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
    if (move->spill)
        move->gpu->spilling += move->from->size;
    bundle->move = move;
    bundle_settle(bundle);
    return 0;
}

int move_spill(struct bundle *bundle, struct error *err)
{
    struct device *host = bundle_registry(bundle)->core->devices[0];

    return move_start(bundle, (struct claim_spec){.device = host, .kind = NODE_HOST, .sealable = true}, 0, err);
}

int move_load(struct bundle *bundle, const struct session *asker, uint64_t room_deadline, struct error *err)
{
    struct claim_spec spec = {
        .device = bundle->settings.device,
        .kind = bundle->settings.kind,
        .asker = asker,
        .after_frees = true,
    };
    return move_start(bundle, spec, room_deadline, err);
}

bool move_may_wait_beyond(const struct bundle *bundle, uint64_t room_deadline)
{
    return bundle->move && bundle->move->claim && bundle->move->room_deadline > room_deadline;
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
