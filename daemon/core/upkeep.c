#include "daemon/core/upkeep.h"

#include <stdlib.h>

#include "daemon/core/demand.h"
#include "daemon/core/node.h"
#include "daemon/core/probe.h"
#include "daemon/core/recall.h"
#include "daemon/core/recovery.h"

/* The driver has no event for running low, so keep_free has to poll. */
#define WATCH_INTERVAL_NS (250 * NS_PER_MS)
/* Each failure may cost a new driver process, and a line in the log. */
#define WATCH_AFTER_FAILURE_NS (5 * NS_PER_S)

struct upkeep {
    struct device *device;
    struct event *timer;
    uint64_t armed_for; /* NEVER if not armed */

    uint64_t last_use;
    struct task release;
    bool releasing;

    struct probe probe;
    bool probing;
    bool recalled; /* since the device was last seen with enough free */
    uint64_t probe_due;
    struct demand demand;
};

static uint64_t idle_timeout_ns(const struct device *device)
{
    return device->core->config->idle_timeout_ms * NS_PER_MS;
}

static uint64_t node_expiry(const struct device *device)
{
    if (list_is_empty(&device->idle))
        return NEVER;
    return list_first(&device->idle, struct node, idle_link)->idle_since + idle_timeout_ns(device);
}

static uint64_t context_expiry(const struct device *device)
{
    if (!device->has_context || device->n_nodes > 0 || device->growing > 0 || device->upkeep->releasing)
        return NEVER;
    return device->upkeep->last_use + idle_timeout_ns(device);
}

static uint64_t next_probe(const struct device *device)
{
    if (device->keep_free == 0 || device->n_nodes == 0 || device->upkeep->probing || !device_is_available(device))
        return NEVER;
    return device->upkeep->probe_due;
}

/* A timer that is due too soon is left alone, so that lending and returning a node costs no timer operation. */
void upkeep_schedule(struct device *device)
{
    struct upkeep *upkeep = device->upkeep;
    uint64_t due = min_u64(node_expiry(device), min_u64(context_expiry(device), next_probe(device)));

    if (due < upkeep->armed_for) {
        upkeep->armed_for = due;
        timer_set(upkeep->timer, due);
    }
}

void upkeep_note_use(struct device *device)
{
    device->has_context = device->gpu && device_is_available(device);
    device->upkeep->last_use = now_ns();
    upkeep_schedule(device);
}

static bool release_context(struct task *task)
{
    driver_rest(container_of(task, struct upkeep, release)->device->driver);
    return true;
}

static void on_context_released(struct task *task)
{
    struct upkeep *upkeep = container_of(task, struct upkeep, release);

    recovery_notice_loss(upkeep->device);
    upkeep->releasing = false;
    upkeep_schedule(upkeep->device);
}

/* Each round goes one step further: idle nodes, then empty leases, then bundles. */
static void on_probed(struct probe *probe, uint64_t free_bytes, const struct error *err)
{
    struct upkeep *upkeep = container_of(probe, struct upkeep, probe);
    struct device *device = upkeep->device;
    struct core *core = device->core;
    uint64_t missing = err || core->stopping ? 0 : excess(device->keep_free, free_bytes + device->bytes[NODE_FREEING]);

    missing = excess(missing, nodes_retire_idle(device, missing));
    if (missing > 0)
        recall_start(&(struct recall_spec){.core = core, .device = device});
    upkeep->demand.arrived = upkeep->demand.tried_since = now_ns();
    if (missing > 0 && upkeep->recalled)
        demand_press(&upkeep->demand, NULL, missing);
    else
        demand_withdraw(&upkeep->demand);
    upkeep->recalled = missing > 0;
    upkeep->probing = false;
    upkeep->probe_due = now_ns() + (err ? WATCH_AFTER_FAILURE_NS : WATCH_INTERVAL_NS);
    upkeep_schedule(device);
}

static void on_timer(evutil_socket_t fd, short what, void *arg)
{
    struct upkeep *upkeep = arg;
    struct device *device = upkeep->device;
    uint64_t now = now_ns();

    (void)fd, (void)what;
    while (node_expiry(device) <= now)
        node_retire(list_first(&device->idle, struct node, idle_link));
    if (context_expiry(device) <= now) {
        device->has_context = false;
        upkeep->releasing = true;
        worker_submit(device->worker, &upkeep->release);
    }
    if (next_probe(device) <= now) {
        upkeep->probing = true;
        probe_start(&upkeep->probe, device);
    }
    upkeep->armed_for = NEVER;
    upkeep_schedule(device);
}

int upkeep_new(struct device *device, struct error *err)
{
    struct upkeep *upkeep = device->upkeep = calloc(1, sizeof(*upkeep));

    if (!upkeep)
        return error_no_heap(err);
    *upkeep = (struct upkeep){
        .device = device,
        .timer = evtimer_new(device->core->loop, on_timer, upkeep),
        .armed_for = NEVER,
        .release = {.step = release_context, .done = on_context_released},
        .probe.done = on_probed,
        .demand = {.device = device, .is_patient = true, .takes_less = true},
    };
    return upkeep->timer ? 0 : error_no_heap(err);
}

void upkeep_free(struct upkeep *upkeep)
{
    if (upkeep)
        timer_free(upkeep->timer);
    free(upkeep);
}
