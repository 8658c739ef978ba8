#include "daemon/core/growth.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "daemon/core/budget.h"
#include "daemon/core/claim.h"
#include "daemon/core/files.h"
#include "daemon/core/recovery.h"
#include "daemon/core/upkeep.h"

struct growth {
    struct node *node;
    growth_done *done;
    void *arg;
    atomic_bool cancelled;

    struct task task;
    bool created, undoing;
    struct error err;
};

static int grow_on_host(struct growth *growth)
{
    const struct backend *backend = backend_of(NODE_HOST);
    int rc = growth->created ? 0 : backend->create(&growth->node->backing, &growth->err);

    return rc != 0 ? rc : backend->fill(&growth->node->backing, &growth->err);
}

static bool grow_slice(struct task *task)
{
    struct growth *growth = container_of(task, struct growth, task);
    struct node *node = growth->node;

    growth->undoing |= atomic_load(&growth->cancelled);
    if (growth->undoing)
        return !growth->created || node_destroy_slice(node, true);

    int rc = node->kind == NODE_HOST
                 ? grow_on_host(growth)
                 : driver_grow(node->device->driver, node->kind, &node->backing, &node->in_driver, &growth->err);
    growth->created = true;
    if (rc == 0)
        rc = files_check(node->backing.handle.fd, FILES_FOR_PROGRAMS, &growth->err);
    growth->undoing = rc != 0;
    return rc == 0 && node->backing.filled == node->size;
}

static void on_grown(struct task *task)
{
    struct growth *growth = container_of(task, struct growth, task);
    struct node *node = growth->node;
    struct device *device = node->device;

    recovery_notice_loss(device);
    if (!growth->undoing && node_is_lost(node)) {
        driver_losses(device->driver, &growth->err);
        growth->undoing = true;
    }
    device->growing -= node->size;
    node->tenant->bytes[device->index] -= node->size;
    if (growth->undoing) {
        budget_drop_node(node);
        free(node);
        node = NULL;
    } else {
        node->link.key = core_new_id(device->core);
        node_publish(node);
        device->driver_allocations++;
    }
    upkeep_note_use(device);
    claims_advance(device);

    if (atomic_load(&growth->cancelled))
        node_unref(node);
    else
        growth->done(growth->arg, node, &growth->err);
    free(growth);
}

struct growth *growth_start(const struct node_spec *spec, struct budget *budget, bool sealable, growth_done *done,
                            void *arg)
{
    struct growth *growth = calloc(1, sizeof(*growth));

    if (!growth || !(growth->node = node_new(spec))) {
        free(growth);
        return NULL;
    }
    growth->node->backing.sealable = sealable;
    growth->done = done;
    growth->arg = arg;
    growth->task = (struct task){.step = grow_slice, .done = on_grown};

    spec->device->growing += spec->size;
    spec->tenant->bytes[spec->device->index] += spec->size;
    budget_add_node(budget, growth->node);
    upkeep_note_use(spec->device);
    worker_submit(spec->device->worker, &growth->task);
    return growth;
}

void growth_cancel(struct growth *growth)
{
    if (!growth)
        return;
    budget_drop_node(growth->node);
    atomic_store(&growth->cancelled, true);
}
