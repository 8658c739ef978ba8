/*
 * The invariants of one device's claims, nodes and charges. They hold between any two callbacks of the event loop.
 *
 * That the cap and the quotas are kept is not among them: a new config may lower either below what is in use. A test
 * checks it by comparing the counters before and after a step.
 */
#include "daemon/core/claim_step.h"

#define REQUIRE(condition)                                                                                             \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            error_format(why, "%s: %s", __func__, #condition);                                                         \
            return false;                                                                                              \
        }                                                                                                              \
    } while (0)

static bool node_is_valid(const struct node *node, struct error *why)
{
    bool is_idle = node->use == NODE_IDLE;

    REQUIRE(node->use != NODE_FREEING);
    REQUIRE(node->size > 0 && node->size % node->device->granularity == 0);
    REQUIRE(is_idle == (node->references == 0));
    REQUIRE(is_idle == !list_is_empty(&node->idle_link));
    REQUIRE(!is_idle || !node->tainted);
    REQUIRE(node->descriptor.tenant == (!is_idle && node->backing.handle.fd >= 0 ? node->tenant : NULL));
    return true;
}

static bool budget_is_valid(const struct budget *budget, struct error *why)
{
    uint64_t charged = 0, leased = 0;

    list_for_each(struct account, account, &budget->accounts, link)
        charged += account->charged;
    map_for_each(struct node, node, &budget->device->core->nodes, link)
        leased += node->budget == budget ? node->size : 0;
    list_for_each(struct claim, claim, &budget->device->claims, link)
        leased += claim->growth && claim->spec.budget == budget ? claim->growth_size : 0;
    REQUIRE(budget->charged == charged && budget->leased == leased && budget->taken == charged + leased);
    REQUIRE(budget_held(budget) == max_u64(budget->reserved, charged + leased));
    REQUIRE(budget->reserved <= budget_limit(budget));
    return true;
}

/* A node that is being freed has left core->nodes, so only the counters know of it. */
static bool counters_match_nodes(const struct device *device, struct error *why)
{
    uint64_t bytes[NODE_USE_COUNT] = {[NODE_FREEING] = device->bytes[NODE_FREEING]};
    uint64_t n_nodes = 0, n_idle = 0, reserved = 0;

    map_for_each(struct node, node, &device->core->nodes, link) {
        if (node->device != device)
            continue;
        if (!node_is_valid(node, why))
            return false;
        bytes[node->use] += node->size;
        n_idle += node->use == NODE_IDLE;
        n_nodes++;
    }
    list_for_each(struct budget, budget, &device->budgets, device_link) {
        if (!budget_is_valid(budget, why))
            return false;
        bytes[NODE_JOB] += budget->beyond_nodes;
    }
    for (int use = 0; use < NODE_USE_COUNT; use++) {
        REQUIRE(device->bytes[use] == bytes[use]);
        reserved += bytes[use];
    }
    REQUIRE(device->reserved == reserved && reserved <= device->peak_reserved);
    REQUIRE(device->n_idle == n_idle);
    REQUIRE(device->frees_finished <= device->frees_started);

    uint64_t n_freeing = device->frees_started - device->frees_finished;
    REQUIRE(device->n_nodes == n_nodes + n_freeing);
    REQUIRE(n_freeing > 0 ? bytes[NODE_FREEING] >= n_freeing * device->granularity : bytes[NODE_FREEING] == 0);
    return true;
}

static bool idle_list_is_valid(const struct device *device, struct error *why)
{
    uint64_t count = 0, previous = 0;

    list_for_each(struct node, node, &device->idle, idle_link) {
        REQUIRE(node->device == device && node->use == NODE_IDLE);
        REQUIRE(map_find(&device->core->nodes, node_id(node)) == &node->link);
        REQUIRE(node->idle_since >= previous);
        previous = node->idle_since;
        count++;
    }
    REQUIRE(count == device->n_idle);
    return true;
}

/* What a user must be charged for on one device. */
struct debt {
    uint64_t in_use, growing, descriptors;
};

static struct debt debt_of(const struct tenant *tenant, const struct device *device)
{
    struct debt debt = {0};

    map_for_each(struct node, node, &device->core->nodes, link) {
        if (node->device == device && node->tenant == tenant && node->references > 0) {
            debt.in_use += node->size;
            debt.descriptors += node->descriptor.amount;
        }
    }
    list_for_each(struct budget, budget, &device->budgets, device_link)
        debt.in_use += budget->job->tenant == tenant ? budget->beyond_nodes : 0;
    list_for_each(struct claim, claim, &device->claims, link) {
        if (claim->spec.tenant == tenant) {
            debt.growing += claim->growth ? claim->growth_size : 0;
            debt.descriptors++;
        }
    }
    return debt;
}

/*
 * A cancelled claim's growth stays charged until the worker has undone it, and descriptors also pay for sessions and
 * other devices. So each user's charges have a lower bound, and the users' growing bytes together are known exactly.
 */
static bool charges_are_valid(const struct device *device, struct error *why)
{
    uint64_t growing = 0;

    map_for_each(struct tenant, tenant, &device->core->tenants, link) {
        struct debt debt = debt_of(tenant, device);

        REQUIRE(tenant->bytes[device->index] >= debt.in_use + debt.growing);
        REQUIRE(tenant->used[RESOURCE_DESCRIPTORS] >= debt.descriptors);
        growing += tenant->bytes[device->index] - debt.in_use;
    }
    REQUIRE(device->growing == growing);
    return true;
}

static bool node_suits(const struct node *node, const struct claim_spec *spec)
{
    return node->tenant == spec->tenant && node->kind == spec->kind && node->size >= spec->min_size;
}

static bool state_is_valid(const struct claim *claim, const struct device *device, struct error *why)
{
    const struct claim_spec *spec = &claim->spec;

    REQUIRE(spec->device == device);
    REQUIRE(spec->min_size > 0 && spec->min_size <= spec->size);
    REQUIRE(spec->pledge || (spec->min_size % device->granularity == 0 && spec->size % device->granularity == 0));
    REQUIRE(spec->max_size == 0 || spec->max_size >= spec->min_size);
    REQUIRE(claim->descriptor.tenant == spec->tenant && claim->descriptor.amount == 1);
    REQUIRE(claim->frees_awaited <= device->frees_started);
    REQUIRE(!claim->waiting || claim->deadline != 0);
    REQUIRE(!claim->growth || (!claim->recall && !claim->ended));
    REQUIRE(!claim->growth || (claim->growth_size >= spec->min_size && claim->growth_size <= spec->size));
    REQUIRE(claim->granted ? claim->ended : !claim->ended || claim->err.status != GPUPOOL_OK);
    REQUIRE(!claim->node || (node_suits(claim->node, spec) && claim->node->references > 0));
    return true;
}

static bool has_idle_node_for(const struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;
    uint64_t max_size = spec->max_size > 0 ? spec->max_size : 2 * spec->size;

    max_size = min_u64(max_size, min_u64(claim->allowance, tenant_room(spec->tenant, spec->device)));
    max_size = min_u64(max_size, claim->need == 0 ? budget_credit(spec->budget) : budget_room(spec->budget));
    list_for_each(struct node, node, &spec->device->idle, idle_link)
        if (spec->use == NODE_LEASED && node_suits(node, spec) && node->size <= max_size)
            return true;
    return false;
}

/* `promised` is the most that the claims ahead of it may need. */
static bool could_grow(const struct claim *claim, uint64_t promised)
{
    const struct claim_spec *spec = &claim->spec;
    const struct device *device = spec->device;

    return !claim->recall && claim->check != CHECKING && claim->efforts.driver_refusals == 0 &&
           device->frees_finished >= claim->frees_awaited && tenant_room(spec->tenant, device) >= claim->need &&
           device->reserved + device->growing + promised + claim->need <= device->limit;
}

/* With no pass due, each claim must have a reason to be in line, and something must be under way that ends in a pass.
 */
static bool nothing_is_stuck(const struct device *device, struct error *why)
{
    bool device_is_busy = device->spilling > 0 || device->frees_finished < device->frees_started;
    bool has_waiter_ahead = false;
    uint64_t promised = 0;

    list_for_each(struct claim, claim, &device->claims, link) {
        REQUIRE(!claim->ended);
        REQUIRE(!claim->waiting || evtimer_pending(device->retry, NULL));
        /* Its job has grown since the last pass, or it is waiting to hear whether the job can shrink. */
        bool is_beyond_limit = claim->recall && budget_room(claim->spec.budget) < claim->spec.min_size;
        REQUIRE(claim->allowance > 0 || is_beyond_limit || (claim->waiting && has_waiter_ahead));
        has_waiter_ahead |= claim->waiting;
        if (claim->growth || claim->allowance == 0)
            continue;
        REQUIRE(claim->recall || !list_is_empty(&claim->probe.link) || claim->waiting || device_is_busy ||
                promised > 0);
        REQUIRE(!has_idle_node_for(claim));
        REQUIRE(!could_grow(claim, promised));
        promised += claim->need;
    }
    return true;
}

bool claims_are_valid(const struct device *device, struct error *why)
{
    if (!counters_match_nodes(device, why) || !idle_list_is_valid(device, why) || !charges_are_valid(device, why))
        return false;
    list_for_each(struct claim, claim, &device->claims, link)
        if (!state_is_valid(claim, device, why))
            return false;
    /* A pass that is due will serve or remove whatever it can. */
    return evtimer_pending(device->advance, NULL) || nothing_is_stuck(device, why);
}
