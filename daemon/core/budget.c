#include "daemon/core/budget.h"

#include <assert.h>
#include <stdlib.h>

#include "daemon/core/account.h"
#include "daemon/core/claim.h"

/* A charge that has not been needed for this long goes back, even if nobody is short of memory. */
#define REVIEW_INTERVAL_NS NS_PER_S

#define for_each_account(name, budget) list_for_each(struct account, name, &(budget)->accounts, link)
#define for_each_budget(name, device) list_for_each(struct budget, name, &(device)->budgets, device_link)

struct budget *budget_find(const struct session *session, const struct device *device)
{
    if (session->job)
        list_for_each(struct budget, budget, &session->job->budgets, job_link)
            if (budget->device == device)
                return budget;
    return NULL;
}

static void on_review(evutil_socket_t fd, short what, void *arg)
{
    struct budget *budget = arg;

    (void)fd, (void)what;
    budget_update_peak(budget);
    for_each_account(account, budget) {
        account_settle(account, account->recent_peak);
        account->recent_peak = 0;
    }
    budget_update(budget);
}

int budget_get(const struct session *session, struct device *device, struct budget **out, struct error *err)
{
    *out = budget_find(session, device);
    if (*out || !session->job || !device->gpu)
        return 0;

    struct budget *budget = calloc(1, sizeof(*budget));
    if (!budget || !(budget->review = evtimer_new(device->core->loop, on_review, budget))) {
        free(budget);
        return error_no_heap(err);
    }
    budget->job = session->job;
    budget->device = device;
    list_init(&budget->accounts);
    list_append(&session->job->budgets, &budget->job_link);
    list_append(&device->budgets, &budget->device_link);
    *out = budget;
    return 0;
}

void budget_free(struct budget *budget)
{
    assert(list_is_empty(&budget->accounts) && budget->charged == 0 && budget->leased == 0);
    budget_reserve(budget, 0);
    list_remove(&budget->job_link);
    list_remove(&budget->device_link);
    timer_free(budget->review);
    free(budget);
}

/* ---- Figures ---- */

uint64_t budget_limit(const struct budget *budget)
{
    struct size_spec max_size = budget->job->terms.max_size;

    /* A restored GPU has no size until the driver answers, and nothing is granted on it until then. */
    return max_size.is_share && budget->device->size == 0 ? UNLIMITED : size_spec_bytes(max_size, budget->device->size);
}

uint64_t budget_ceiling(const struct budget *budget)
{
    const struct device *device = budget->device;

    if (device->size == 0)
        return budget_limit(budget);
    uint64_t by_rules = min_u64(tenant_ceiling(budget->job->tenant, device), device->size);
    return min_u64(budget_limit(budget), max_u64(by_rules, budget->reserved));
}

uint64_t budget_use(const struct budget *budget)
{
    uint64_t use = budget->leased;

    for_each_account(account, budget)
        use += account_use(account);
    return use;
}

uint64_t budget_count_processes(const struct budget *budget)
{
    uint64_t count = 0;

    for_each_account(account, budget)
        count += account->is_for_process;
    return count;
}

uint64_t budget_room(const struct budget *budget)
{
    return budget ? excess(budget_ceiling(budget), budget->taken) : UNLIMITED;
}

uint64_t budget_credit(const struct budget *budget)
{
    return budget ? excess(budget->reserved, budget->taken) : 0;
}

uint64_t budget_held(const struct budget *budget)
{
    return budget ? budget->leased + budget->beyond_nodes : 0;
}

uint64_t budgets_leave(const struct device *device, const struct tenant *tenant)
{
    uint64_t in_use = device_bytes_in_use(device), by_tenant = tenant->bytes[device->index];

    for_each_budget(budget, device) {
        uint64_t spare = excess(budget_held(budget), max_u64(budget->reserved, budget_use(budget)));

        in_use -= spare;
        by_tenant -= budget->job->tenant == tenant ? spare : 0;
    }
    return min_u64(excess(device->limit, in_use), excess(tenant_quota(tenant, device), by_tenant));
}

uint64_t budget_available(const struct budget *budget)
{
    uint64_t use = budget_use(budget), room = budgets_leave(budget->device, budget->job->tenant);

    return min_u64(excess(budget_limit(budget), use), excess(budget->reserved, use) + room);
}

uint64_t budget_trust(const struct budget *budget)
{
    const struct device *device = budget->device;

    /* Until a restored GPU has a size, there may be no bound at all on what a page can say. */
    return budget_credit(budget) + (device->size > 0 ? tenant_trust(budget->job->tenant, device) : 0);
}

uint64_t budgets_promised(const struct device *device, const struct budget *except)
{
    uint64_t bytes = 0;

    for_each_budget(budget, device)
        if (budget != except && budget->reserved > 0)
            bytes += excess(budget->reserved, budget_use(budget));
    return bytes;
}

uint64_t budgets_unused(const struct device *device)
{
    uint64_t bytes = 0;

    for_each_budget(budget, device)
        bytes += excess(budget_held(budget), budget_use(budget));
    return bytes;
}

/* ---- Changes ---- */

static void tell_accounts(const struct budget *budget)
{
    const struct device *device = budget->device;
    uint64_t limit = budget_ceiling(budget), n_processes = budget_count_processes(budget);
    uint64_t outside =
        min_u64(tenant_room(budget->job->tenant, device), excess(device->limit, device_bytes_in_use(device)));
    uint64_t room = min_u64(budget_room(budget), budget_credit(budget) + outside);

    for_each_account(account, budget) {
        /* After a limit has been lowered, a charge may be more than the process is to use again. */
        uint64_t by_others = budget->taken - account->charged;

        if (account->page)
            account_allow(account, min_u64(account->charged, excess(limit, by_others)), room / max_u64(n_processes, 1),
                          limit);
    }
    if (n_processes > 0 && !evtimer_pending(budget->review, NULL))
        timer_set(budget->review, now_ns() + REVIEW_INTERVAL_NS);
}

void budget_update(struct budget *budget)
{
    struct device *device = budget->device;
    uint64_t before = budget->beyond_nodes;
    uint64_t after = max_u64(budget->charged, excess(budget->reserved, budget->leased));

    budget->beyond_nodes = after;
    device->bytes[NODE_JOB] += after - before;
    device->reserved += after - before;
    device->peak_reserved = max_u64(device->peak_reserved, device->reserved);
    budget->job->tenant->bytes[device->index] += after - before;
    if (after < before || budget->charged + budget->leased < budget->taken)
        claims_advance(device);
    budget->taken = budget->charged + budget->leased;
    tell_accounts(budget);
}

void budget_reserve(struct budget *budget, uint64_t bytes)
{
    budget->reserved = min_u64(bytes, budget_limit(budget));
    budget_update(budget);
    /* A claim that waits may be beyond a new limit. */
    claims_advance(budget->device);
    for_each_account(account, budget)
        account->changed(account);
}

void budget_add_node(struct budget *budget, struct node *node)
{
    if (!budget || node->budget)
        return;
    budget_update_peak(budget);
    node->budget = budget;
    budget->leased += node->size;
    budget_update(budget);
}

void budget_drop_node(struct node *node)
{
    struct budget *budget = node ? node->budget : NULL;

    if (!budget)
        return;
    /* A node whose growth has failed or was cancelled was never of use. */
    if (node->is_leased)
        budget_update_peak(budget);
    node->budget = NULL;
    budget->leased -= node->size;
    /* The reservation needs this memory back, and an idle node would be lent to anyone. */
    node->tainted |= budget_credit(budget) > 0;
    budget_update(budget);
}

/*
 * Each process has a peak of its own, and nobody knows whether they came at the same time. So one at a time is added to
 * what the others use now. That is exact for one process, and for several it is right to within their unused charges.
 */
void budget_update_peak(struct budget *budget)
{
    uint64_t use = budget->leased, most_above = 0;

    for_each_account(account, budget) {
        uint64_t own = account_use(account);

        use += own;
        most_above = max_u64(most_above, excess(account_take_peak(account), own));
    }
    if (use + most_above <= budget->peak)
        return;
    budget->peak = use + most_above;
    for_each_account(account, budget)
        if (!account->is_ending)
            account->changed(account);
}

void budget_settle(struct budget *budget)
{
    budget_update_peak(budget);
    for_each_account(account, budget)
        account_settle(account, 0);
    budget_update(budget);
}

void budgets_settle(struct device *device)
{
    for_each_budget(budget, device)
        budget_settle(budget);
}
