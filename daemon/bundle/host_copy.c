#include "daemon/bundle/host_copy.h"

#include <stdlib.h>

#include "daemon/bundle/residence.h"
#include "daemon/core/recovery.h"

struct pinning {
    unsigned references;
    struct node *node;
    struct device *gpu;
    struct task task;
};

struct pinning *pinning_get(struct bundle *bundle)
{
    if (bundle->settings.spillable && !bundle->pinning && (bundle->pinning = malloc(sizeof(*bundle->pinning))))
        *bundle->pinning =
            (struct pinning){.references = 1, .node = node_ref(bundle->node), .gpu = bundle->settings.device};
    if (bundle->pinning)
        bundle->pinning->references++;
    return bundle->pinning;
}

static bool unpin_step(struct task *task)
{
    struct pinning *pinning = container_of(task, struct pinning, task);

    return driver_unpin_step(pinning->gpu->driver, node_id(pinning->node));
}

static void on_unpinned(struct task *task)
{
    struct pinning *pinning = container_of(task, struct pinning, task);
    struct device *host = pinning->node->device;

    recovery_notice_loss(pinning->gpu);
    host->spilling -= pinning->node->size;
    node_unref(pinning->node);
    claims_advance(host);
    free(pinning);
}

void pinning_unref(struct pinning *pinning)
{
    if (!pinning || --pinning->references > 0)
        return;
    if (pinning->gpu->core->stopping) {
        node_unref(pinning->node);
        free(pinning);
        return;
    }
    pinning->node->device->spilling += pinning->node->size;
    pinning->task = (struct task){.step = unpin_step, .done = on_unpinned, .lengthy = true};
    worker_submit(pinning->gpu->worker, &pinning->task);
}

void host_copy_set(struct bundle *bundle, struct node *node)
{
    struct device *host = bundle_registry(bundle)->core->devices[0];

    host->host_copy_bytes -= bundle->host_copy ? bundle->host_copy->size : 0;
    host->host_copy_bytes += node ? node->size : 0;
    bundle->host_copy = node;
}

void host_copy_drop(struct bundle *bundle)
{
    struct node *copy = bundle->host_copy;

    if (!copy)
        return;
    host_copy_set(bundle, NULL);
    bundle_resave(bundle);
    pinning_unref(bundle->pinning);
    bundle->pinning = NULL;
    node_unref(copy);
}

/* Dropping a copy that a reader has mapped would free nothing. */
static bool may_drop(const struct bundle *bundle, const struct demand *demand)
{
    const struct node *copy = bundle->host_copy;

    return copy && copy->references == 1U + (bundle->pinning != NULL) && !bundle->victim.demand &&
           (!demand->tenant || bundle->tenant == demand->tenant);
}

void host_copies_make_room(struct registry *registry, struct demand *demand)
{
    for (uint64_t missing = demand->bytes, now = now_ns(); missing > 0;) {
        struct bundle *oldest = NULL;
        uint64_t droppable = 0, oldest_use = NEVER;

        map_for_each(struct bundle, bundle, &registry->bundles, link) {
            if (!may_drop(bundle, demand))
                continue;
            uint64_t last_used = bundle_use(bundle, now).last_used;

            droppable += bundle->host_copy->size;
            oldest = last_used < oldest_use ? bundle : oldest;
            oldest_use = min_u64(oldest_use, last_used);
        }
        if (!oldest || (droppable < missing && !demand->takes_less))
            return;
        missing = excess(missing, oldest->host_copy->size);
        host_copy_drop(oldest);
    }
}
