#include "client/lib/session/device.h"

#include <stdio.h>
#include <stdlib.h>

#include "client/lib/session/connection.h"
#include "common/text.h"

/* What the daemon's latest welcome says of a device. */
static int find_offer(gpupool *pool, const struct uuid *uuid, gpupool_device_info *out, struct error *err)
{
    int rc = GPUPOOL_E_NO_DEVICE;

    pthread_mutex_lock(&pool->connection->lock);
    const Wire__Welcome *welcome = pool->connection->welcome->welcome;
    for (size_t i = 0; i < welcome->n_devices && rc != 0; i++) {
        const Wire__Device *offered = welcome->devices[i];
        struct uuid its;
        if (!uuid_from_wire(offered->uuid, &its) || !uuid_equal(&its, uuid))
            continue;
        *out = (gpupool_device_info){.size = offered->size, .limit = offered->limit};
        memcpy(out->uuid, uuid->bytes, sizeof(uuid->bytes));
        snprintf(out->name, sizeof(out->name), "%s", offered->model);
        rc = 0;
    }
    if (rc != 0)
        error_set(err, GPUPOOL_E_NO_DEVICE, "the daemon does not serve %s: %s", uuid_text(uuid).chars,
                  *welcome->no_gpu_reason ? welcome->no_gpu_reason
                                          : "its config leaves that GPU out, or it cannot see it");
    pthread_mutex_unlock(&pool->connection->lock);
    return rc;
}

/* Asked first, so that the driver is not loaded in vain, and the daemon's reason is the one that the user sees. */
static int check_daemon_has_gpus(gpupool *pool, struct error *err)
{
    int rc = 0;

    pthread_mutex_lock(&pool->connection->lock);
    const Wire__Welcome *welcome = pool->connection->welcome->welcome;
    if (welcome->n_devices < 2)
        rc = error_set(err, GPUPOOL_E_NO_DEVICE, "the daemon serves no GPU, only GPUPOOL_HOST: %s",
                       welcome->no_gpu_reason);
    pthread_mutex_unlock(&pool->connection->lock);
    return rc;
}

static bool is_allowed(const gpupool *pool, int ordinal)
{
    for (size_t i = 0; i < pool->options.n_devices; i++)
        if (pool->options.devices[i] == ordinal)
            return true;
    return ordinal == GPUPOOL_HOST || pool->options.n_devices == 0;
}

/* Enters `fresh`, if given, unless the device is known by now. */
static struct device *find_known(gpupool *pool, int ordinal, struct device *fresh)
{
    struct device *found = NULL;

    pthread_mutex_lock(&pool->lock);
    list_for_each(struct device, device, &pool->devices, link)
        if (device->ordinal == ordinal)
            found = device;
    if (!found && fresh)
        list_append(&pool->devices, &fresh->link);
    pthread_mutex_unlock(&pool->lock);
    if (!found)
        return fresh;
    free(fresh);
    return found;
}

static int find_gpu(gpupool *pool, int ordinal, struct gpu **out, struct error *err)
{
    if (ordinal < 0)
        return error_set(err, GPUPOOL_E_NO_DEVICE, "there is no device %d: give a CUDA ordinal, or GPUPOOL_HOST (%d)",
                         ordinal, GPUPOOL_HOST);
    if (!is_allowed(pool, ordinal))
        return error_set(err, GPUPOOL_E_NO_DEVICE, "GPU %d is not among the `devices` in this context's options",
                         ordinal);
    int rc = check_daemon_has_gpus(pool, err);
    return rc != 0 ? rc : gpu_by_ordinal(ordinal, out, err);
}

int device_by_ordinal(gpupool *pool, int ordinal, struct device **out, struct error *err)
{
    struct device *device = find_known(pool, ordinal, NULL);

    if (!device) {
        struct gpu *gpu = NULL;
        gpupool_device_info offer;

        int rc = ordinal == GPUPOOL_HOST ? 0 : find_gpu(pool, ordinal, &gpu, err);
        struct uuid uuid = gpu ? gpu->uuid : (struct uuid){0};
        if (rc == 0)
            rc = find_offer(pool, &uuid, &offer, err);
        if (rc != 0)
            return rc;
        device = malloc(sizeof(*device));
        if (!device)
            return error_no_heap(err);
        *device = (struct device){.ordinal = ordinal, .uuid = uuid, .gpu = gpu, .size = offer.size};
        device = find_known(pool, ordinal, device);
    }
    *out = device;
    return 0;
}

int device_by_wire(gpupool *pool, ProtobufCBinaryData uuid, struct device **out, struct error *err)
{
    struct uuid wanted;
    struct gpu *gpu;
    int count;

    if (!uuid_from_wire(uuid, &wanted))
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon named a device by %zu bytes, which is no UUID", uuid.len);
    if (uuid_is_host(&wanted))
        return device_by_ordinal(pool, GPUPOOL_HOST, out, err);

    int rc = gpu_count(&count, err);
    if (rc != 0)
        return error_append(err, "; so this process cannot use memory on %s", uuid_text(&wanted).chars);
    for (int ordinal = 0; ordinal < count; ordinal++)
        if (gpu_by_ordinal(ordinal, &gpu, err) == 0 && uuid_equal(&gpu->uuid, &wanted))
            return device_by_ordinal(pool, ordinal, out, err);
    return error_set(err, GPUPOOL_E_NO_DEVICE,
                     "the memory is on %s, which this process cannot see; check CUDA_VISIBLE_DEVICES",
                     uuid_text(&wanted).chars);
}

void device_count_deferred(gpupool *pool, struct device *device, int64_t bytes)
{
    device->deferred_bytes += bytes;
    session_ask_for(pool, &pool->wants_report);
}

struct device *device_after(gpupool *pool, const struct device *device)
{
    pthread_mutex_lock(&pool->lock);
    struct list *next = device ? device->link.next : pool->devices.next;
    pthread_mutex_unlock(&pool->lock);
    return next == &pool->devices ? NULL : container_of(next, struct device, link);
}

void devices_free(gpupool *pool)
{
    while (!list_is_empty(&pool->devices))
        free(list_pop(&pool->devices, struct device, link));
}

gpupool_status gpupool_devices(gpupool *pool, gpupool_device_info *out, size_t capacity, size_t *count)
{
    struct error ignored;
    size_t found = 0;
    int gpus = 0;

    int rc = context_check(pool, thread_error());
    if (rc != 0)
        return rc;
    if (!count || (!out && capacity > 0))
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_devices() was given a NULL pointer");
    if (check_daemon_has_gpus(pool, &ignored) == 0)
        gpu_count(&gpus, &ignored);

    for (int ordinal = GPUPOOL_HOST; ordinal < gpus; ordinal++) {
        struct device *device;
        gpupool_device_info offer;
        rc = device_by_ordinal(pool, ordinal, &device, thread_error());
        if (rc == 0)
            rc = find_offer(pool, &device->uuid, &offer, thread_error());
        if (rc == GPUPOOL_E_NO_DEVICE)
            continue;
        if (rc != 0)
            return rc;
        offer.device = ordinal;
        if (found < capacity)
            out[found] = offer;
        found++;
    }
    *count = found;
    return GPUPOOL_OK;
}
