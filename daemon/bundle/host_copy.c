#include "daemon/bundle/host_copy.h"

#include <stdlib.h>

#include "daemon/bundle/residence.h"
#include "daemon/core/recovery.h"

struct pin {
    unsigned references;
    struct node *node;
    struct device *gpu;
    struct task task;
};

struct pin *pin_get(struct bundle *bundle)
{
    if (bundle->settings.spillable && !bundle->pin && (bundle->pin = malloc(sizeof(*bundle->pin))))
        *bundle->pin = (struct pin){.references = 1, .node = node_ref(bundle->node), .gpu = bundle->settings.device};
    if (bundle->pin)
        bundle->pin->references++;
    return bundle->pin;
}

static bool unpin_step(struct task *task)
{
    struct pin *pin = container_of(task, struct pin, task);

    return driver_unpin_step(pin->gpu->driver, node_id(pin->node));
}

static void on_unpinned(struct task *task)
{
    struct pin *pin = container_of(task, struct pin, task);
    struct device *host = pin->node->device;

    recovery_notice_loss(pin->gpu);
    host->spilling -= pin->node->size;
    node_unref(pin->node);
    claims_advance(host);
    free(pin);
}

void pin_unref(struct pin *pin)
{
    if (!pin || --pin->references > 0)
        return;
    if (pin->gpu->core->stopping) {
        node_unref(pin->node);
        free(pin);
        return;
    }
    pin->node->device->spilling += pin->node->size;
    pin->task = (struct task){.step = unpin_step, .done = on_unpinned, .lengthy = true};
    worker_submit(pin->gpu->worker, &pin->task);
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
    pin_unref(bundle->pin);
    bundle->pin = NULL;
    node_unref(copy);
}

/* Dropping a copy that a reader has mapped would free nothing. */
static bool may_drop(const struct bundle *bundle, const struct demand *demand)
{
    const struct node *copy = bundle->host_copy;

    return copy && copy->references == 1U + (bundle->pin != NULL) && !bundle->victim.demand &&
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
