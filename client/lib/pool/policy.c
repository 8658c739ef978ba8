#include "client/lib/pool/policy.h"

#include "client/lib/heap/heap.h"

enum {
    GROWTH_DIVISOR = 128, /* a lease adds about this part of the whole, which bounds the room taken ahead of need */
    STRETCH_DIVISOR = 8,  /* or up to this part, and MAX_STRETCH, if that leaves a shorter tail */
    MAX_COUNT = 8,        /* of the allocations that a lease is made for, so that a few survivors keep little */

    TRADE_DIVISOR = 64, /* empty leases that are less than this part of the whole, or than MIN_TRADE, are left alone */
    MERGE_DIVISOR = 8,  /* one allocation keeps a whole lease, so traded ones merge into no more than this part */
    MERGE_FACTOR = HEAP_MAX_RATIO / MAX_COUNT, /* what a lease was made for may also lie in one this much larger */

    FIT_DIVISOR = 8, /* a fitted lease may leave this part unused, so that sizes which vary a little can share it */

    HEADROOM_DIVISOR = 4, /* with more than this part of the whole, a small program would hold 1.5 times its peak */
    MAX_HEADROOM_COUNT = 16,
    SLOW_GROWTH_DIVISOR = 16, /* a request within this part of a traded lease's size is taken for a growing buffer */
};

#define MAX_STRETCH (64 * MIB)
#define MIN_TRADE (8 * MIB)
#define MAX_HEADROOM (56 * MIB)

bool policy_may_trade(const struct shortage *shortage)
{
    return shortage->empty_bytes >= max_u64(MIN_TRADE, shortage->leased_bytes / TRADE_DIVISOR);
}

/*
 * An empty lease is either too small for the allocation, or too large for the heap to put it there. A large one is
 * likely to be needed again in the program's next step, so it goes only once keeping it has cost its own size.
 */
bool policy_should_trade(const struct shortage *shortage, uint64_t lease_size, uint64_t passed_over)
{
    return lease_size < shortage->size || passed_over >= lease_size;
}

void trade_add(struct trade *trade, const struct shortage *shortage, uint64_t lease_size)
{
    trade->bytes += lease_size;
    if (lease_size < shortage->size)
        trade->largest_outgrown = max_u64(trade->largest_outgrown, lease_size);
}

uint64_t policy_largest_fitted(uint64_t size)
{
    return round_up(size + size / FIT_DIVISOR, HEAP_SMALL_SPAN);
}

uint64_t policy_smallest_in_fitted(uint64_t lease_size)
{
    return lease_size - lease_size / FIT_DIVISOR;
}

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

/* It takes over the room of the traded leases, and can still serve their sizes. Else two phases may trade for ever. */
static uint64_t merged_size(uint64_t each, uint64_t leased_bytes, const struct trade *trade)
{
    uint64_t room = min_u64(trade->bytes, leased_bytes / MERGE_DIVISOR);

    return lease_for(min_u64(room, MERGE_FACTOR * trade->largest_outgrown) / each, each);
}

/* A buffer that keeps growing would otherwise need a new lease at each step. */
static uint64_t size_with_headroom(uint64_t each, uint64_t leased_bytes, const struct trade *trade)
{
    uint64_t room = min_u64(MAX_HEADROOM, leased_bytes / HEADROOM_DIVISOR);
    uint64_t several = lease_for(min_u64(room / each, MAX_HEADROOM_COUNT), each);
    bool grows_slowly = trade->largest_outgrown >= each - each / SLOW_GROWTH_DIVISOR;
    /* A large buffer gets a tail that is too short for the heap to put anything there. */
    uint64_t with_tail = (each + each / HEAP_MAX_RATIO) / HEAP_SMALL_SPAN * HEAP_SMALL_SPAN;

    return max_u64(several, grows_slowly ? with_tail : 0);
}

uint64_t policy_lease_size(const struct shortage *shortage, const struct trade *trade)
{
    uint64_t each = heap_rounded(shortage->size);

    if (each < HEAP_SMALL)
        return HEAP_SMALL_SPAN;
    uint64_t fresh = fresh_size(each, shortage->leased_bytes);
    if (trade->largest_outgrown == 0)
        return fresh;
    return max_u64(fresh, max_u64(merged_size(each, shortage->leased_bytes, trade),
                                  size_with_headroom(each, shortage->leased_bytes, trade)));
}
