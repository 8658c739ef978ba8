#include "daemon/core/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "common/backend/host.h"
#include "common/units.h"
#include "daemon/core/claim.h"
#include "daemon/core/probe.h"
#include "daemon/core/upkeep.h"

int device_new(struct core *core, struct gpu *gpu, struct device **out, struct error *err)
{
    struct device *device = calloc(1, sizeof(*device));

    if (!device)
        return error_no_heap(err);
    *device = (struct device){
        .core = core,
        .index = (unsigned)core->n_devices,
        .name = "host",
        .gpu = gpu,
        .size = gpu ? gpu->size : host_memory_size(),
        .granularity = gpu ? gpu->granularity : HOST_GRANULARITY,
    };
    if (gpu) {
        snprintf(device->name, sizeof(device->name), "cuda:%d", gpu->ordinal);
        device->uuid = gpu->uuid;
    }
    list_init(&device->idle);
    list_init(&device->claims);

    int rc = worker_new(core->loop, device->name, &device->worker, err);
    if (gpu)
        device->reaper = device->worker;
    else if (rc == 0)
        rc = worker_new(core->loop, "host-frees", &device->reaper, err);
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
    *out = device;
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
    free(device);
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
