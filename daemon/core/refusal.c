#include "daemon/core/refusal.h"

#include "daemon/core/budget.h"

/* A job knows what it holds itself, so it is told of the others. */
static uint64_t bytes_of_tenant(const struct refusal *refusal, const struct tenant *tenant)
{
    return tenant->bytes[refusal->device->index] - (tenant == refusal->tenant ? budget_held(refusal->budget) : 0);
}

static const struct tenant *largest_tenant(const struct refusal *refusal)
{
    const struct tenant *largest = NULL;

    map_for_each(struct tenant, tenant, &refusal->device->core->tenants, link)
        if (bytes_of_tenant(refusal, tenant) > (largest ? bytes_of_tenant(refusal, largest) : 0))
            largest = tenant;
    return largest;
}

static void name_largest_holder(const struct refusal *refusal, const struct tenant *tenant, struct error *err)
{
    const char *besides = budget_held(refusal->budget) > 0 ? " besides this job" : "";
    struct session_name largest;
    uint64_t most = 0;

    if (!tenant)
        return;
    map_for_each(struct session, session, &tenant->core->sessions, link) {
        const struct budget *budget = budget_find(session, refusal->device);

        if (session->tenant != tenant || !refusal_may_name(refusal, tenant->id) ||
            (budget && budget == refusal->budget))
            continue;
        uint64_t bytes = max_u64(session_usage(session, refusal->device).bytes, budget_held(budget));
        if (bytes > most) {
            most = bytes;
            largest = budget ? job_name(budget->job) : session_name(session);
        }
    }
    if (most > 0)
        error_append(err, "; %s holds the most%s, %s", largest.chars, besides, size_text(most).chars);
    else if (bytes_of_tenant(refusal, tenant) > 0)
        error_append(err, "; %s holds the most%s, %s", refusal_tenant(refusal, tenant->id).chars, besides,
                     size_text(bytes_of_tenant(refusal, tenant)).chars);
}

static void name_silent(const struct refusal *refusal, struct error *err)
{
    unsigned named = 0;

    map_for_each(struct session, session, &refusal->device->core->sessions, link) {
        if (!session->silent || !session_has_mapped(session, refusal->device) || named++ >= 3)
            continue;
        error_append(err, "; %s did not answer a recall",
                     session_name_if(session, refusal_may_name(refusal, session->tenant->id)).chars);
    }
}

static void explain_bundles(const struct refusal *refusal, struct error *err)
{
    const struct core_hooks *hooks = &refusal->device->core->hooks;

    if (hooks->explain_bundles)
        hooks->explain_bundles(hooks->arg, refusal, err);
}

static void name_holders(const struct refusal *refusal, struct error *err)
{
    const struct device *device = refusal->device;

    name_largest_holder(refusal, largest_tenant(refusal), err);
    if (device->bytes[NODE_JOB] > 0)
        error_append(err, "; jobs take %s (see `gpupoolctl clients`)", size_text(device->bytes[NODE_JOB]).chars);
    if (device->bytes[NODE_BUNDLE] > 0)
        error_append(err, "; bundles take %s (see `gpupoolctl ls`)", size_text(device->bytes[NODE_BUNDLE]).chars);
    explain_bundles(refusal, err);
    if (device->ticket_bytes > 0)
        error_append(err, "; held tickets keep %s (see `gpupoolctl clients`)", size_text(device->ticket_bytes).chars);
    name_silent(refusal, err);
}

static void begin(const struct refusal *refusal, struct error *err)
{
    error_format(err, "cannot get %s on %s: ", size_text(refusal->size).chars, refusal->device->name);
}

static void describe_quota(const struct refusal *refusal, struct error *err)
{
    const struct tenant *tenant = refusal->tenant;
    const struct device *device = refusal->device;

    error_append(err, "%s uses %s of its quota of %s", refusal_tenant(refusal, tenant->id).chars,
                 size_text(tenant->bytes[device->index]).chars, size_text(tenant_quota(tenant, device)).chars);
    if (tenant_has_left(tenant))
        error_append(err, ", as it is no longer in the daemon's config");
    name_largest_holder(refusal, tenant, err);
    explain_bundles(refusal, err);
}

static void describe_cap(const struct refusal *refusal, struct error *err)
{
    error_append(err, "%s of its cap of %s is in use", size_text(device_bytes_in_use(refusal->device)).chars,
                 size_text(refusal->device->limit).chars);
    name_holders(refusal, err);
}

static void describe_outsiders(const struct refusal *refusal, struct error *err)
{
    error_append(err, "the pool uses %s of its cap of %s, and other programs %sthe rest",
                 size_text(device_bytes_in_use(refusal->device)).chars, size_text(refusal->device->limit).chars,
                 refusal->budget ? "and CUDA contexts " : "");
    name_holders(refusal, err);
}

static int refuse_for_limit(const struct refusal *refusal, struct error *err)
{
    const struct budget *budget = refusal->budget;
    const struct session *largest = NULL;
    uint64_t most = 0;

    list_for_each(struct session, session, &budget->job->sessions, job_link) {
        uint64_t bytes = session_usage(session, refusal->device).bytes;

        largest = bytes > most ? session : largest;
        most = max_u64(most, bytes);
    }
    begin(refusal, err);
    error_append(err, "%s uses %s of its limit of %s", job_name(budget->job).chars, size_text(budget_use(budget)).chars,
                 size_text(budget_limit(budget)).chars);
    if (largest)
        error_append(err, "; its process %s holds the most, %s", session_name(largest).chars, size_text(most).chars);
    error_append(err, "; raise --max-size, or use `gpupoolctl limit` while it runs");
    return error_with_status(err, GPUPOOL_E_QUOTA);
}

int refuse_for_quota(const struct refusal *refusal, struct error *err)
{
    begin(refusal, err);
    describe_quota(refusal, err);
    bool could_fit = refusal->size <= tenant_quota(refusal->tenant, refusal->device);
    error_append(err, "; %s, or raise the quota in the daemon's config", could_fit ? "free some" : "ask for less");
    return error_with_status(err, GPUPOOL_E_QUOTA);
}

int refuse_for_cap(const struct refusal *refusal, struct error *err)
{
    const struct device *device = refusal->device;

    begin(refusal, err);
    describe_cap(refusal, err);
    error_append(err, "; free some%s", device->limit < device->size ? ", or raise the daemon's max_size" : "");
    return error_with_status(err, GPUPOOL_E_NO_MEMORY);
}

int refuse_for_ceiling(const struct refusal *refusal, struct error *err)
{
    const struct budget *budget = refusal->budget;
    const struct device *device = refusal->device;
    uint64_t taken = budget ? budget->taken : 0;

    if (budget && refusal->size > device->limit && refusal->size <= budget_limit(budget)) {
        begin(refusal, err);
        error_append(err, "it can never fit, as the pool's cap there is %s", size_text(device->limit).chars);
        return error_with_status(err, GPUPOOL_E_NO_MEMORY);
    }
    if (budget && refusal->size > excess(budget_limit(budget), taken))
        return refuse_for_limit(refusal, err);
    if (refusal->size <= excess(device->limit, taken) && tenant_quota(refusal->tenant, device) < device->limit)
        return refuse_for_quota(refusal, err);
    return refuse_for_cap(refusal, err);
}

int refuse_for_turn(const struct refusal *refusal, const struct refusal *waiter, uint64_t asker, struct error *err)
{
    const struct session *session = session_find(refusal->device->core, asker);

    begin(refusal, err);
    error_append(err, "the room is kept for an earlier request for %s, by ", size_text(waiter->size).chars);
    if (session && refusal_may_name(refusal, session->tenant->id))
        error_append(err, "%s", session->job ? job_name(session->job).chars : session_name(session).chars);
    else
        error_append(err, "%s", refusal_tenant(refusal, waiter->tenant->id).chars);
    error_append(err, "; to wait in line behind it, set or raise %s",
                 refusal->is_wake  ? "the timeout"
                 : refusal->budget ? "--wait"
                                   : "alloc_timeout_ms");
    return error_with_status(err, GPUPOOL_E_NO_MEMORY);
}

int refuse_for_driver(const struct refusal *refusal, const struct error *cause, struct error *err)
{
    begin(refusal, err);
    error_append(err, "%s", cause->text);
    if (cause->status == GPUPOOL_E_NO_MEMORY) {
        error_append(err, "; ");
        describe_outsiders(refusal, err);
    }
    return error_with_status(err, cause->status);
}

void explain_wait(const struct refusal *refusal, enum obstacle obstacle, size_t n_ahead, struct error *out)
{
    *out = (struct error){0};
    if (obstacle == OBSTACLE_QUOTA)
        describe_quota(refusal, out);
    else if (obstacle == OBSTACLE_DRIVER)
        describe_outsiders(refusal, out);
    else
        describe_cap(refusal, out);
    if (n_ahead > 0)
        error_append(out, "; %zu earlier request%s in line", n_ahead, n_ahead == 1 ? " is" : "s are");
}
