#include "client/lib/pool/policy.h"

#include "client/lib/pool/heap.h"

/* What a lease adds ahead of need is at most this part of the whole, and the count of leases grows with its logarithm.
 */
enum {
    GROWTH_DIVISOR = 32
};

uint64_t policy_lease_size(uint64_t size, uint64_t kept_bytes, uint64_t traded_bytes)
{
    uint64_t each = heap_rounded(size);
    /* Most of what is traded in comes back as one lease. Otherwise two phases of a loop trade back and forth for good.
     */
    uint64_t wanted = max_u64((kept_bytes + traded_bytes) / GROWTH_DIVISOR, traded_bytes / 4 * 3);

    /* Sizes come in runs, so a whole number of this one leaves the shortest tail. */
    return round_up(max_u64(wanted / each, 1) * each, SMALLEST_LEASE);
}

bool policy_should_trade(uint64_t leased_bytes, uint64_t empty_bytes)
{
    return empty_bytes >= max_u64(8 * MIB, leased_bytes / 64);
}

bool policy_should_wait(uint64_t unfenced_bytes)
{
    return unfenced_bytes >= 32 * MIB;
}
