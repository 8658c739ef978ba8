#include "daemon/core/tenant.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/core/device.h"
#include "daemon/core/files.h"

struct tenant *tenant_find(const struct core *core, tenant_id id)
{
    return map_get(&core->tenants, id, struct tenant, link);
}

int tenant_get(struct core *core, tenant_id id, struct tenant **out, struct error *err)
{
    struct tenant *tenant = tenant_find(core, id);

    if (!tenant) {
        tenant = calloc(1, sizeof(*tenant) + MAX_DEVICES * sizeof(tenant->bytes[0]));
        if (!tenant)
            return error_no_heap(err);
        tenant->core = core;
        tenant->id = id;
        map_insert(&core->tenants, &tenant->link, id);
    }
    *out = tenant;
    return 0;
}

bool tenant_has_left(const struct tenant *tenant)
{
    return tenant_is_named(tenant) && !config_find_tenant(tenant->core->config, tenant->id);
}

bool tenant_is_active(const struct tenant *tenant)
{
    uint64_t any = 0;

    for (size_t i = 0; i < RESOURCE_COUNT; i++)
        any |= tenant->used[i];
    for (size_t i = 0; i < tenant->core->n_devices; i++)
        any |= tenant->bytes[i];
    return any != 0;
}

static struct text name_or_number(const struct core *core, tenant_id id, const char *before_name,
                                  const char *before_uid)
{
    const struct tenant *tenant = tenant_find(core, id);
    struct text text;

    if (tenant && tenant_is_named(tenant))
        snprintf(text.chars, sizeof(text.chars), "%s%s", before_name, tenant->name);
    else
        snprintf(text.chars, sizeof(text.chars), "%s%u", before_uid, id);
    return text;
}

struct text tenant_text(const struct core *core, tenant_id id)
{
    return name_or_number(core, id, "tenant ", "uid ");
}

struct text tenant_text_if(const struct core *core, tenant_id id, bool may_name)
{
    const struct tenant *tenant = tenant_find(core, id);

    return !may_name && tenant && tenant_is_named(tenant) ? (struct text){"another tenant"} : tenant_text(core, id);
}

struct text tenant_word(const struct core *core, tenant_id id)
{
    return name_or_number(core, id, "", "");
}

uint64_t tenant_quota(const struct tenant *tenant, const struct device *device)
{
    struct config_device name = device_config_name(device);

    return tenant_has_left(tenant) ? 0 : config_user_bytes(tenant->core->config, tenant->id, &name);
}

uint64_t tenant_ceiling(const struct tenant *tenant, const struct device *device)
{
    return min_u64(min_u64(device->limit, tenant_quota(tenant, device)), INT64_MAX / 4);
}

uint64_t tenant_room(const struct tenant *tenant, const struct device *device)
{
    return excess(tenant_quota(tenant, device), tenant->bytes[device->index]);
}

uint64_t tenant_trust(const struct tenant *tenant, const struct device *device)
{
    uint64_t room = excess(max_u64(device->size, device->limit), device_bytes_in_use(device));

    return min_u64(tenant_room(tenant, device), device->size == 0 ? UNLIMITED : room);
}

int tenant_check_quota(const struct tenant *tenant, enum resource resource, uint64_t amount, struct error *err)
{
    struct config_quota quota = config_user_quota(tenant->core->config, tenant->id);
    const struct {
        uint64_t limit;
        const char *name, *remedy;
    } resources[RESOURCE_COUNT] = {
        [RESOURCE_SESSIONS] = {quota.sessions, "sessions", "disconnect a context"},
        [RESOURCE_DESCRIPTORS] = {quota.descriptors, "descriptors", "free memory, disconnect a context"},
        [RESOURCE_OBJECTS] = {quota.objects, "objects", "give up tickets, bundles or channels"},
    };

    if (amount > excess(resources[resource].limit, tenant->used[resource]))
        return error_set(err, GPUPOOL_E_QUOTA,
                         "%s uses %" PRIu64 " of its quota of %" PRIu64 " %s and needs %" PRIu64
                         " more; %s, or raise the quota in the daemon's config",
                         tenant_text(tenant->core, tenant->id).chars, tenant->used[resource], resources[resource].limit,
                         resources[resource].name, amount, resources[resource].remedy);
    return 0;
}

int charge_take(struct charge *charge, struct tenant *tenant, enum resource resource, uint64_t amount,
                struct error *err)
{
    int rc = tenant_check_quota(tenant, resource, amount, err);

    if (rc == 0 && resource == RESOURCE_DESCRIPTORS)
        rc = files_check_next(FILES_FOR_PROGRAMS, err);
    if (rc == 0)
        charge_force(charge, tenant, resource, amount);
    return rc;
}

void charge_force(struct charge *charge, struct tenant *tenant, enum resource resource, uint64_t amount)
{
    *charge = (struct charge){.tenant = tenant, .resource = resource, .amount = amount};
    tenant->used[resource] += amount;
}

void charge_refund(struct charge *charge)
{
    if (charge->tenant)
        charge->tenant->used[charge->resource] -= charge->amount;
    *charge = (struct charge){0};
}
