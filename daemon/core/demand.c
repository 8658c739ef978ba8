#include "daemon/core/demand.h"

#include "daemon/core/claim.h"

bool demand_press(struct demand *demand, const struct tenant *tenant, uint64_t bytes)
{
    struct device *device = demand->device;
    const struct core_hooks *hooks = &device->core->hooks;
    uint64_t frees_before = device->frees_started;

    demand->tenant = tenant;
    demand->bytes = bytes;
    if (demand->coming > 0 || device->spilling == 0)
        hooks->make_room(hooks->arg, demand);
    return device->spilling > 0 || device->frees_started > frees_before;
}

void demand_withdraw(struct demand *demand)
{
    demand->stuck_since = 0;
    demand->is_lingering = demand->needs_stopped = false;
    if (demand->n_victims == 0)
        return;
    const struct core_hooks *hooks = &demand->device->core->hooks;

    hooks->spare_victims(hooks->arg, demand);
}

void demand_expect(struct demand *demand, uint64_t bytes)
{
    if (bytes < demand->coming)
        claims_advance(demand->device);
    demand->device->spilling += bytes - demand->coming;
    demand->coming = bytes;
}
