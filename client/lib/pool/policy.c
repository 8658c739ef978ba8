#include "client/lib/pool/policy.h"

#include "client/lib/pool/heap.h"

enum {
    GROWTH_DIVISOR = 64, /* a lease adds about this part of the whole, so their count grows with its logarithm */
    STRETCH_DIVISOR = 8, /* or up to this part, and MAX_STRETCH, if that leaves a shorter tail */
    MERGE_DIVISOR = 8,   /* one allocation keeps a whole lease, so traded ones merge into no more than this part */
};

#define MAX_STRETCH (64 * MIB)

static uint64_t lease_for(uint64_t count, uint64_t each)
{
    return round_up(count * each, SMALLEST_LEASE);
}

/* Sizes come in runs, so a lease is made for a whole number of this one: the number that is likely to waste least. */
uint64_t policy_lease_size(uint64_t size, uint64_t leased_bytes)
{
    uint64_t each = heap_rounded(size);
    uint64_t usual = max_u64(leased_bytes / GROWTH_DIVISOR / each, 1);
    uint64_t stretch = min_u64(max_u64(leased_bytes / STRETCH_DIVISOR, SMALLEST_LEASE), MAX_STRETCH);
    uint64_t best = lease_for(usual, each);
    double least = 1;

    for (uint64_t count = (usual + 1) / 2; count <= max_u64(usual, stretch / each); count += max_u64(MIB / each, 1)) {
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
uint64_t policy_merged_size(uint64_t size, uint64_t leased_bytes, uint64_t traded_bytes)
{
    uint64_t each = heap_rounded(size);
    uint64_t room = min_u64(traded_bytes, leased_bytes / MERGE_DIVISOR);

    return max_u64(policy_lease_size(size, leased_bytes), lease_for(room / each, each));
}

bool policy_should_trade(uint64_t leased_bytes, uint64_t empty_bytes)
{
    return empty_bytes >= max_u64(8 * MIB, leased_bytes / 64);
}

bool policy_should_wait(uint64_t unfenced_bytes)
{
    return unfenced_bytes >= 32 * MIB;
}
