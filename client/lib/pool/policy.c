#include "client/lib/pool/policy.h"

#include "client/lib/heap/heap.h"

enum {
    GROWTH_DIVISOR = 64, /* a lease adds about this part of the whole, so their count grows with its logarithm */
    STRETCH_DIVISOR = 8, /* or up to this part, and MAX_STRETCH, if that leaves a shorter tail */
    MERGE_DIVISOR = 8,   /* one allocation keeps a whole lease, so traded ones merge into no more than this part */
    MAX_COUNT = 8,       /* of the allocations that a lease is made for, so that a few survivors keep little */
    PASSED_OVER_DIVISOR = 8,
};

#define MAX_STRETCH (64 * MIB)

static uint64_t lease_for(uint64_t count, uint64_t each)
{
    return round_up(count * each, HEAP_SMALL_SPAN);
}

/* Sizes come in runs, so a lease is made for a whole number of this one: the number that is likely to waste least. */
static uint64_t fresh_size(uint64_t each, uint64_t leased_bytes)
{
    uint64_t usual = min_u64(max_u64(leased_bytes / GROWTH_DIVISOR / each, 1), MAX_COUNT);
    uint64_t stretch = min_u64(max_u64(leased_bytes / STRETCH_DIVISOR, HEAP_SMALL_SPAN), MAX_STRETCH);
    uint64_t best = lease_for(usual, each);
    double least = 1;

    for (uint64_t count = (usual + 1) / 2; count <= min_u64(max_u64(usual, stretch / each), MAX_COUNT); count++) {
        uint64_t lease = lease_for(count, each);
        /* Every lease of the run has the tail. Only its last has room ahead of need, half unused on average. */
        double waste = (double)(lease % each) / (double)lease +
                       (double)(excess(count, usual) * each) / (double)(2 * (leased_bytes + lease));

        if (waste <= least) {
            least = waste;
            best = lease;
        }
    }
    return best;
}

/* A lease that takes the place of several can serve their sizes too. Otherwise two phases may trade for ever. */
uint64_t policy_lease_size(const struct shortage *shortage, uint64_t traded_bytes)
{
    uint64_t each = heap_rounded(shortage->size);
    uint64_t room = min_u64(traded_bytes, shortage->leased_bytes / MERGE_DIVISOR);

    if (each < HEAP_SMALL)
        return HEAP_SMALL_SPAN;
    return max_u64(fresh_size(each, shortage->leased_bytes), lease_for(min_u64(room / each, MAX_COUNT), each));
}

bool policy_may_trade(const struct shortage *shortage)
{
    return shortage->empty_bytes >= max_u64(8 * MIB, shortage->leased_bytes / 64);
}

bool policy_should_trade(const struct shortage *shortage, uint64_t lease_size, uint64_t passed_over)
{
    return lease_size < shortage->size || passed_over >= lease_size / PASSED_OVER_DIVISOR;
}
