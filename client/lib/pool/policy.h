/* How large a lease to ask for, and which empty ones to trade in for it. See docs/contributing/library.md. */
#pragma once

#include "common/base.h"

/* An allocation that fits nowhere, and what the allocator has at that moment. */
struct shortage {
    uint64_t size;
    uint64_t leased_bytes; /* including those that are then traded in */
    uint64_t empty_bytes;  /* of the leases that could be traded in */
};

/* The leases that go back in exchange for the new one. It starts as zero. */
struct trade {
    uint64_t bytes;
    uint64_t largest_outgrown; /* the largest of them that is too small for the allocation, or 0 */
};

/* Whether the empty leases are worth looking at: trading costs driver calls, and may have to wait for the GPU. */
bool policy_may_trade(const struct shortage *shortage);

/* For one empty lease. `passed_over` is how much the pool has grown while it lay empty. */
bool policy_should_trade(const struct shortage *shortage, uint64_t lease_size, uint64_t passed_over);

void trade_add(struct trade *trade, const struct shortage *shortage, uint64_t lease_size);

/* A fitted lease is no larger than this for an allocation, and serves none that is smaller than that. */
uint64_t policy_largest_fitted(uint64_t size);
uint64_t policy_smallest_in_fitted(uint64_t lease_size);

/* The result is a multiple of 2 MiB in which the heap may put the allocation. */
uint64_t policy_lease_size(const struct shortage *shortage, const struct trade *trade);
