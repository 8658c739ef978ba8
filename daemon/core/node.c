#include "daemon/core/node.h"

#include <assert.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/core/claim.h"
#include "daemon/core/ledger.h"
#include "daemon/core/recovery.h"
#include "daemon/core/upkeep.h"

struct node *node_new(const struct node_spec *spec)
{
    struct node *node = malloc(sizeof(*node));

    if (!node)
        return NULL;
    *node = (struct node){
        .link.key = spec->id,
        .device = spec->device,
        .tenant = spec->tenant,
        .kind = spec->kind,
        .use = spec->use,
        .size = spec->size,
        .backing = {.view.size = spec->size, .handle.fd = -1},
        .references = 1,
    };
    list_init(&node->attachments);
    list_init(&node->idle_link);
    return node;
}

static void count_as(struct node *node, enum node_use use)
{
    node->device->bytes[node->use] -= node->size;
    node->device->bytes[use] += node->size;
    node->use = use;
}

static void charge_tenant(struct node *node)
{
    node->tenant->bytes[node->device->index] += node->size;
    if (node->backing.handle.fd >= 0)
        charge_force(&node->descriptor, node->tenant, RESOURCE_DESCRIPTORS, 1);
}

void node_publish(struct node *node)
{
    struct device *device = node->device;

    map_insert(&device->core->nodes, &node->link, node_id(node));
    device->bytes[node->use] += node->size;
    device->reserved += node->size;
    device->peak_reserved = max_u64(device->peak_reserved, device->reserved);
    device->n_nodes++;
    charge_tenant(node);
    upkeep_schedule(device);
}

struct node *node_adopt(const struct node_spec *spec)
{
    struct core *core = spec->device->core;
    struct node *node = map_get(&core->nodes, spec->id, struct node, link);

    if (node) {
        bool same = node->references > 0 && node->device == spec->device && node->tenant == spec->tenant &&
                    node->kind == spec->kind && node->use == spec->use && node->size == spec->size;
        return same ? node_ref(node) : NULL;
    }
    if (core_id_is_to_come(core, spec->id) || !(node = node_new(spec)))
        return NULL;
    node->backing.handle.fd = spec->kind == NODE_IPC ? -1 : ledger_take_fd(core->ledger, spec->id);
    node->backing.filled = node->size;
    node->stored = node->backing.handle.fd >= 0;
    node->absent = !node->stored;
    node->tainted = true;
    node_publish(node);
    return node;
}

int node_store(struct node *node, struct error *err)
{
    if (node->stored || node->backing.handle.fd < 0)
        return 0;
    int rc = ledger_store_fd(node->device->core->ledger, node_id(node), node->backing.handle.fd, err);
    node->stored = rc == 0;
    return rc;
}

static void forget(struct node *node)
{
    struct device *device = node->device;

    device->bytes[node->use] -= node->size;
    device->reserved -= node->size;
    device->n_nodes--;
    device->bytes_given_back += node->size;
    device->nodes_given_back++;
    free(node);
    claims_advance(device);
}

bool node_destroy_slice(struct node *node, bool unused)
{
    if (node->kind == NODE_HOST)
        return backend_of(NODE_HOST)->destroy(&node->backing, unused);
    driver_destroy(node->device->driver, &node->backing, &node->in_driver);
    return true;
}

static bool destroy_slice(struct task *task)
{
    struct node *node = container_of(task, struct node, task);

    return node_destroy_slice(node, !node->tainted);
}

static void on_destroyed(struct task *task)
{
    struct node *node = container_of(task, struct node, task);
    struct device *device = node->device;

    recovery_notice_loss(device);
    device->driver_frees++;
    device->frees_finished++;
    forget(node);
    upkeep_note_use(device);
}

static void leave_free_list(struct node *node)
{
    node->device->n_idle -= node->use == NODE_IDLE;
    list_remove(&node->idle_link);
}

void node_retire(struct node *node)
{
    struct device *device = node->device;

    assert(node->references == 0);
    leave_free_list(node);
    map_remove(&device->core->nodes, &node->link);

    /* Clients outlive a daemon that stops, and freeing an IPC node under them is undefined, where exiting is not. */
    if (node->absent || device->core->stopping) {
        if (node->backing.handle.fd >= 0)
            close(node->backing.handle.fd);
        forget(node);
        upkeep_schedule(device);
        return;
    }
    count_as(node, NODE_FREEING);
    device->frees_started++;
    node->task = (struct task){.step = destroy_slice, .done = on_destroyed, .background = true};
    worker_submit(device->reaper, &node->task);
}

uint64_t nodes_retire_idle(struct device *device, uint64_t bytes)
{
    uint64_t retired = 0;

    list_for_each_safe(struct node, node, &device->idle, idle_link) {
        if (retired >= bytes)
            break;
        retired += node->size;
        node_retire(node);
    }
    return retired;
}

uint64_t nodes_give_up_lost(struct device *device)
{
    uint64_t bytes = 0;

    map_for_each(struct node, node, &device->core->nodes, link) {
        if (node->device != device || node->absent || !node_is_lost(node))
            continue;
        node->absent = node->tainted = true;
        if (node->use == NODE_IDLE)
            node_retire(node);
        else
            bytes += node->size;
    }
    return bytes;
}

void node_revive(struct node *node)
{
    leave_free_list(node);
    count_as(node, NODE_LEASED);
    node->references = 1;
    node->replaced = false;
    charge_tenant(node);
}

struct node *node_ref(struct node *node)
{
    assert(node->references > 0);
    node->references++;
    return node;
}

void node_unref(struct node *node)
{
    if (!node || --node->references > 0)
        return;
    struct device *device = node->device;

    node->tenant->bytes[device->index] -= node->size;
    charge_refund(&node->descriptor);
    if (node->stored)
        ledger_drop_fd(device->core->ledger, node_id(node));
    claims_advance(device);

    /* Only a lease is known to be unmapped everywhere once it has been handed back. */
    node->tainted |= node->use != NODE_LEASED;
    /* The cap may have been lowered, or a job's reservation may have taken this node's room back. */
    bool is_over_cap = device->reserved + device->growing - device->bytes[NODE_FREEING] > device->limit;
    if (node->tainted || device->core->stopping || is_over_cap) {
        node_retire(node);
        return;
    }
    count_as(node, NODE_IDLE);
    node->recycled = true;
    node->idle_since = now_ns();
    list_append(&device->idle, &node->idle_link);
    device->n_idle++;
    upkeep_schedule(device);
}
