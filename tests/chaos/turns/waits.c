#include "tests/chaos/turns/waits.h"

#include <inttypes.h>

enum {
    MAX_WAITS = 64,
    MAX_PASSED = 50,
};

struct wait {
    uint64_t bundle;
    uint32_t pid;
    uint64_t passed;
};

static struct look {
    uint64_t began; /* before the listing was asked for */
    gpupool_bundle_listing *listing;
    struct wait waits[MAX_WAITS];
    size_t n_waits;
} last;

struct waits waits;

void waits_forget(void)
{
    gpupool_bundle_listing_free(last.listing);
    last = (struct look){0};
}

static uint64_t switches_since_last(const gpupool_bundle_listing *listing)
{
    uint64_t switches = 0;

    for (size_t i = 0; last.listing && i < listing->count; i++)
        for (size_t k = 0; k < last.listing->count; k++)
            if (listing->bundles[i]->id == last.listing->bundles[k]->id)
                switches += excess(listing->bundles[i]->switches, last.listing->bundles[k]->switches);
    return switches;
}

/* A wake of two models steps aside while it cannot have both, so only its time is bounded. */
static bool waits_for_two(const gpupool_bundle_listing *listing, uint32_t pid)
{
    unsigned n = 0;

    for (size_t i = 0; i < listing->count; i++)
        for (size_t k = 0; k < listing->bundles[i]->n_holders; k++)
            n += listing->bundles[i]->holders[k].pid == pid && listing->bundles[i]->holders[k].waiting_ms > 0;
    return n > 1;
}

/* A wait that is older than the last look is the one that was seen then, and not a later one of the same holder. */
static void note_wait(struct look *look, const gpupool_bundle_info *bundle, const gpupool_bundle_holder *holder,
                      uint64_t switches)
{
    struct wait wait = {bundle->id, holder->pid};

    for (size_t i = 0; i < last.n_waits && holder->waiting_ms * NS_PER_MS > now_ns() - last.began; i++) {
        if (last.waits[i].bundle != wait.bundle || last.waits[i].pid != wait.pid)
            continue;
        wait.passed = last.waits[i].passed + switches;
        waits.seen++;
    }
    if (wait.passed > MAX_PASSED)
        die("STARVED: %s has waited for %s through %" PRIu64 " switches, and for %" PRIu64 " ms", holder->label,
            bundle->name, wait.passed, holder->waiting_ms);
    waits.most_passed = max_u64(waits.most_passed, wait.passed);
    assert_true(look->n_waits < MAX_WAITS);
    look->waits[look->n_waits++] = wait;
}

pid_t waits_watch(gpupool *pool)
{
    struct look look = {.began = now_ns()};
    pid_t silent = 0;

    assert_ok(gpupool_bundle_list(pool, NULL, &look.listing));
    uint64_t switches = switches_since_last(look.listing);
    for (size_t i = 0; i < look.listing->count; i++) {
        const gpupool_bundle_info *bundle = look.listing->bundles[i];
        for (size_t k = 0; k < bundle->n_holders; k++) {
            /* Once the bundle is loaded, a waiter on a slow machine may only be late to take it up. */
            if (bundle->state == GPUPOOL_BUNDLE_READY && bundle->holders[k].state == GPUPOOL_HOLDER_WAITING &&
                !waits_for_two(look.listing, bundle->holders[k].pid))
                note_wait(&look, bundle, &bundle->holders[k], switches);
            if (bundle->holders[k].state == GPUPOOL_HOLDER_SILENT)
                silent = (pid_t)bundle->holders[k].pid;
        }
    }
    waits_forget();
    if (!silent)
        last = look;
    else
        gpupool_bundle_listing_free(look.listing);
    return silent;
}
