/*
 * A process of a job takes memory in each way that is counted differently, and stops at the first call that fails. Once
 * the fault is over it must be able to take its whole limit, and no more: so nothing has been counted twice, or left
 * out.
 */
#include "tests/support/harness.h"

#define LIMIT (128 * MIB)

/* Every call here takes pointers and integers alone, so one type serves for all. */
#define CALL(name, a, b, c, d, e)                                                                                      \
    (((int (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t))device_driver_symbol(name))(                          \
         (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), (uint64_t)(d), (uint64_t)(e)) == 0)

/* The start of a CUmemAllocationProp, for pinned memory on GPU 0. */
static const struct {
    int type, handle_types, location_type, location;
    uint64_t rest[2];
} on_gpu = {.type = 1, .location_type = 1};

struct taken {
    uint64_t small, large, ordered, handle, range;
    bool is_mapped;
};

static bool take(struct taken *taken)
{
    size_t free_bytes, total;

    return CALL("cuMemAlloc_v2", &taken->small, KIB, 0, 0, 0) &&
           CALL("cuMemAlloc_v2", &taken->large, 40 * MIB, 0, 0, 0) &&
           CALL("cuMemGetInfo_v2", &free_bytes, &total, 0, 0, 0) &&
           CALL("cuMemAllocAsync", &taken->ordered, MIB, 0, 0, 0) &&
           CALL("cuMemCreate", &taken->handle, 40 * MIB, &on_gpu, 0, 0) &&
           (taken->is_mapped = CALL("cuMemMap", taken->range, 40 * MIB, 0, taken->handle, 0));
}

static void give_back(const struct taken *taken)
{
    assert_true(!taken->small || CALL("cuMemFree_v2", taken->small, 0, 0, 0, 0));
    assert_true(!taken->large || CALL("cuMemFree_v2", taken->large, 0, 0, 0, 0));
    assert_true(!taken->ordered || CALL("cuMemFreeAsync", taken->ordered, 0, 0, 0, 0));
    assert_true(!taken->handle || CALL("cuMemRelease", taken->handle, 0, 0, 0, 0));
    assert_true(!taken->is_mapped || CALL("cuMemUnmap", taken->range, 40 * MIB, 0, 0, 0));
    device_sync(0);
}

ROLE(job)
{
    struct taken taken = {0};
    uint64_t all = 0, more = 0;
    unsigned scenario;

    MUST(freopen(scratch_path("client.log").chars, "w", stderr));
    device_make_current(0);
    assert_true(CALL("cuMemAddressReserve", &taken.range, 40 * MIB, 0, 0, 0));
    child_signal(parent);
    RECEIVE(parent, scenario);
    bool succeeded = take(&taken);
    SEND(parent, succeeded);

    child_await(parent);
    assert_true(fake_bytes_in_use(0) <= LIMIT);
    give_back(&taken);
    WAIT_UNTIL(CALL("cuMemAlloc_v2", &all, LIMIT, 0, 0, 0));
    assert_false(CALL("cuMemAlloc_v2", &more, 1, 0, 0, 0));
}
