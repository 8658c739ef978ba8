#include "daemon/core/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/backend/host.h"
#include "common/units.h"
#include "daemon/core/budget.h"
#include "daemon/core/claim.h"
#include "daemon/core/probe.h"
#include "daemon/core/recovery.h"
#include "daemon/core/upkeep.h"
#include "daemon/log.h"

/* By the start of its UUID, which is a name that the config and gpupoolctl accept too. */
static void name_after_uuid(struct device *device)
{
    snprintf(device->name, sizeof(device->name), "%.12s", uuid_text(&device->uuid).chars);
}

static int init_gpu(struct device *device, struct error *err)
{
    snprintf(device->unavailable, sizeof(device->unavailable), "the driver is still starting");
    device->gpu = calloc(1, sizeof(*device->gpu));
    int rc =
        device->gpu ? driver_new(&device->uuid, device->core->silence_fd, &device->driver, err) : error_no_heap(err);
    return rc != 0 ? rc : recovery_new(device, err);
}

int device_new(struct core *core, const struct uuid *uuid, struct device **out, struct error *err)
{
    if (core->n_devices == MAX_DEVICES)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "the daemon knows %d devices already, which is its limit",
                         MAX_DEVICES);

    struct device *device = calloc(1, sizeof(*device));
    bool gpu = !uuid_is_host(uuid);
    if (!device)
        return error_no_heap(err);
    *device = (struct device){
        .core = core,
        .index = (unsigned)core->n_devices,
        .uuid = *uuid,
        .size = gpu ? 0 : host_memory_size(),
        .granularity = HOST_GRANULARITY,
    };
    name_after_uuid(device);
    list_init(&device->idle);
    list_init(&device->claims);
    list_init(&device->budgets);

    int rc = worker_new(core->loop, device->name, &device->worker, err);
    if (gpu)
        device->reaper = device->worker;
    else if (rc == 0)
        rc = worker_new(core->loop, "host-frees", &device->reaper, err);
    if (rc == 0 && gpu)
        rc = init_gpu(device, err);
    if (rc == 0)
        rc = claims_init(device, err);
    if (rc == 0)
        rc = prober_new(device, err);
    if (rc == 0)
        rc = upkeep_new(device, err);
    if (rc != 0) {
        device_free(device);
        return rc;
    }
    device_configure(device);
    *out = core->devices[core->n_devices++] = device;
    return 0;
}

void device_free(struct device *device)
{
    nodes_retire_idle(device, UINT64_MAX);
    upkeep_free(device->upkeep);
    prober_free(device->prober);
    timer_free(device->advance);
    timer_free(device->retry);
    if (device->reaper != device->worker)
        worker_free(device->reaper);
    worker_free(device->worker);
    recovery_free(device->recovery);
    driver_free(device->driver);
    free(device->gpu);
    free(device);
}

void device_announce(struct device *device)
{
    const struct core_hooks *hooks = &device->core->hooks;

    if (hooks->device_changed)
        hooks->device_changed(hooks->arg, device);
}

void device_set_available(struct device *device, const struct gpu_facts *facts)
{
    *device->gpu = *facts;
    *device->unavailable = '\0';
    device->available_since = now_ns();
    device->size = facts->size;
    device->granularity = facts->granularity;
    device_configure(device);
    budgets_settle(device);
    log_info("serving %s (%s, %s), up to %s of %s", device->name, facts->model, uuid_text(&device->uuid).chars,
             size_text(device->limit).chars, size_text(device->size).chars);
    device_announce(device);
}

void device_set_unavailable(struct device *device, const char *reason)
{
    if (strcmp(device->unavailable, reason) == 0)
        return;
    snprintf(device->unavailable, sizeof(device->unavailable), "%s", reason);
    device->has_context = false;
    log_warning("%s is unavailable, and what is on it is kept: %s", device->name, reason);
    device_announce(device);
}

void device_rename(struct device *device, const char *name)
{
    if (name)
        snprintf(device->name, sizeof(device->name), "%s", name);
    else
        name_after_uuid(device);
    device_configure(device);
}

int device_check(const struct device *device, struct error *err)
{
    if (device_is_available(device))
        return 0;
    return error_set(err, GPUPOOL_E_NO_DEVICE, "the daemon's %s is unavailable: %s", device->name, device->unavailable);
}

struct config_device device_config_name(const struct device *device)
{
    return (struct config_device){.name = device->name, .uuid = device->uuid, .size = device->size};
}

void device_configure(struct device *device)
{
    struct config_device name = device_config_name(device);

    device->limit = config_max_size(device->core->config, &name);
    device->keep_free = config_keep_free(device->core->config, &name);
    nodes_retire_idle(device, excess(device->reserved - device->bytes[NODE_FREEING], device->limit));
    upkeep_schedule(device);
    claims_advance(device);
}

int device_find(struct core *core, const struct uuid *uuid, struct device **out, struct error *err)
{
    for (size_t i = 0; i < core->n_devices; i++) {
        if (uuid_equal(&core->devices[i]->uuid, uuid)) {
            *out = core->devices[i];
            return 0;
        }
    }
    error_format(err, "the daemon does not serve %s; it serves host", uuid_text(uuid).chars);
    for (size_t i = 1; i < core->n_devices; i++)
        if (device_is_available(core->devices[i]))
            error_append(err, ", %s", uuid_text(&core->devices[i]->uuid).chars);
    if (*core->no_gpu_reason)
        error_append(err, " alone, as %s", core->no_gpu_reason);
    return error_with_status(err, GPUPOOL_E_NO_DEVICE);
}

int device_choose_kind(const struct device *device, gpupool_sharing asked, enum node_kind *out, struct error *err)
{
    gpupool_sharing forced = device->core->config->sharing;

    if (!device->gpu) {
        *out = NODE_HOST;
        return 0;
    }
    if (!device_is_available(device))
        return device_check(device, err);
    if (asked > GPUPOOL_SHARING_VMM)
        return error_set(err, GPUPOOL_E_INVALID, "this daemon knows no kind of sharing with the number %u", asked);
    if (forced != GPUPOOL_SHARING_AUTO && asked != GPUPOOL_SHARING_AUTO && asked != forced)
        return error_set(err, GPUPOOL_E_INVALID,
                         "this client needs sharing = %s, but the daemon's config has sharing = %s; set one of them "
                         "to auto",
                         sharing_name(asked), sharing_name(forced));

    gpupool_sharing chosen = forced != GPUPOOL_SHARING_AUTO ? forced : asked;
    if (chosen == GPUPOOL_SHARING_VMM && !device->gpu->has_vmm)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "%s cannot share memory by VMM descriptor; set sharing = ipc",
                         device->name);
    bool vmm = chosen == GPUPOOL_SHARING_VMM || (chosen == GPUPOOL_SHARING_AUTO && device->gpu->has_vmm);
    *out = vmm ? NODE_VMM : NODE_IPC;
    return 0;
}
