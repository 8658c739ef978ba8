#include "daemon/core/claim_driver.h"

/* The driver does not say what a CUDA context takes. It grows with the GPU, from 100 MiB to over 500 MiB. */
#define LARGEST_CONTEXT GIB
enum {
    CONTEXTS_PER_GPU = 32
};

/* What the nodes and the jobs' allocations take of the driver's memory. */
static uint64_t bytes_in_driver(const struct device *device)
{
    return device->reserved - budgets_unused(device);
}

/* The driver has refused the claim, so there is less room than that, whatever it says is free. */
static void limit_capacity(struct claim *claim, uint64_t measured)
{
    claim->capacity = min_u64(measured, claim->spec.device->reserved + claim->spec.min_size - 1);
}

static void on_probed(struct probe *probe, uint64_t free_bytes, const struct error *err)
{
    struct claim *claim = container_of(probe, struct claim, probe);
    uint64_t measured = bytes_in_driver(claim->spec.device) + (err ? 0 : free_bytes);

    claims_advance(claim->spec.device);
    if (claim->check != CHECKING) {
        limit_capacity(claim, measured);
        return;
    }
    /* A fault in the daemon's own driver process says nothing of the room, and must not stop a job. */
    claim->measured = err && err->status != GPUPOOL_E_NO_MEMORY ? INT64_MAX : measured;
    claim->check = CHECKED;
}

static void probe(struct claim *claim)
{
    claim->probe.done = on_probed;
    if (list_is_empty(&claim->probe.link))
        probe_start(&claim->probe, claim->spec.device);
}

void claim_measure_capacity(struct claim *claim)
{
    if (claim->capacity == UINT64_MAX)
        claim->capacity = claim->spec.device->reserved;
    probe(claim);
}

bool claim_measure_shortage(struct claim *claim, uint64_t *out)
{
    if (!claim->efforts.probed)
        claim_measure_capacity(claim);
    claim->efforts.probed = true;
    *out = max_u64(1, excess(device_bytes_in_use(claim->spec.device) + claim->need, claim->capacity));
    return list_is_empty(&claim->probe.link);
}

/* One that is in use counts too: its job can free it unseen, and a charge outlasts the moment of its grant. */
static bool has_other_reservations(const struct claim_spec *spec)
{
    list_for_each(struct budget, budget, &spec->device->budgets, device_link)
        if (budget != spec->budget && budget->reserved > 0)
            return true;
    return false;
}

static bool needs_check(const struct claim *claim)
{
    const struct claim_spec *spec = &claim->spec;

    if (!device_is_available(spec->device))
        return false;
    return spec->driver_refused || (spec->pledge && spec->pledge->reserves) ||
           (claim->need > 0 && has_other_reservations(spec));
}

/* Claims that were granted since the measurement have taken from what it found. */
static uint64_t room_as_measured(const struct claim *claim, uint64_t credit)
{
    const struct device *device = claim->spec.device;

    if (claim->need == 0)
        return excess(claim->measured, bytes_in_driver(device) + device->growing);
    return excess(claim->measured + credit, device->reserved + device->growing);
}

bool claim_check_driver(struct claim *claim, uint64_t credit, uint64_t *room)
{
    struct device *device = claim->spec.device;

    *room = UINT64_MAX;
    if (claim->check == UNCHECKED && needs_check(claim)) {
        claim->check = CHECKING;
        probe(claim);
    }
    if (claim->check != CHECKED)
        return claim->check == UNCHECKED;

    claim->check = UNCHECKED;
    *room = room_as_measured(claim, credit);
    if (*room < claim->spec.min_size) {
        budgets_settle(device);
        *room = room_as_measured(claim, credit);
    }
    if (*room < claim->spec.min_size) {
        error_set(&claim->err, GPUPOOL_E_NO_MEMORY, "the driver has %s free%s", size_text(*room).chars,
                  budgets_promised(device, claim->spec.budget) > 0 ? " that no job has reserved" : "");
        if (claim->waiting) {
            limit_capacity(claim, claim->measured);
            claim->efforts.probed = true;
        }
    }
    return true;
}

bool claim_is_in_its_own_way(const struct claim *claim)
{
    const struct budget *budget = claim->spec.budget;

    if (!budget)
        return false;
    uint64_t size = claim->spec.device->size, use = budget_use(budget), n_processes = budget_count_processes(budget);
    /* A job that has not started has no context, and may wait for as long as its user likes. */
    if (use == 0 && n_processes == 0)
        return false;
    uint64_t n_contexts = n_processes + 1; /* and the daemon's */
    return use + claim->spec.min_size + n_contexts * min_u64(LARGEST_CONTEXT, size / CONTEXTS_PER_GPU) > size;
}
