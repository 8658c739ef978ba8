#include "daemon/core/probe.h"

#include <stdlib.h>

#include "common/backend/host.h"
#include "daemon/core/recovery.h"
#include "daemon/core/upkeep.h"

struct prober {
    struct device *device;
    struct list waiting, served; /* for the next measurement, and for the one under way */
    bool measuring;
    struct task task;
    uint64_t free_bytes;
    int rc;
    struct error err;
};

static bool measure(struct task *task)
{
    struct prober *prober = container_of(task, struct prober, task);
    struct driver *driver = prober->device->driver;

    prober->rc = driver ? driver_free_memory(driver, &prober->free_bytes, &prober->err)
                        : host_memory_available(&prober->free_bytes, &prober->err);
    return true;
}

static void start_measuring(struct prober *prober)
{
    if (prober->measuring || list_is_empty(&prober->waiting))
        return;
    while (!list_is_empty(&prober->waiting))
        list_append(&prober->served, list_shift(&prober->waiting));
    prober->measuring = true;
    upkeep_note_use(prober->device);
    worker_submit(prober->device->worker, &prober->task);
}

static void answer(struct task *task)
{
    struct prober *prober = container_of(task, struct prober, task);

    recovery_notice_loss(prober->device);
    while (!list_is_empty(&prober->served)) {
        struct probe *probe = list_pop(&prober->served, struct probe, link);
        probe->done(probe, prober->free_bytes, prober->rc == 0 ? NULL : &prober->err);
    }
    prober->measuring = false;
    start_measuring(prober);
}

void probe_start(struct probe *probe, struct device *device)
{
    list_append(&device->prober->waiting, &probe->link);
    start_measuring(device->prober);
}

int prober_new(struct device *device, struct error *err)
{
    struct prober *prober = device->prober = calloc(1, sizeof(*prober));

    if (!prober)
        return error_no_heap(err);
    prober->device = device;
    prober->task = (struct task){.step = measure, .done = answer};
    list_init(&prober->waiting);
    list_init(&prober->served);
    return 0;
}

void prober_free(struct prober *prober)
{
    free(prober);
}
