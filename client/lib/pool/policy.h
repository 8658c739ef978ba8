/* How large a lease to ask for, and when to trade empty leases in for it. docs/pool.md gives the reasons. */
#pragma once

#include "common/base.h"

#define SMALLEST_LEASE (2 * MIB)

/* For an allocation of `size` that fits nowhere, when the context has leased this much on the device. */
uint64_t policy_lease_size(uint64_t size, uint64_t leased_bytes);

/* The same, when empty leases of `traded_bytes` in all, which count as leased, are traded in for it. */
uint64_t policy_merged_size(uint64_t size, uint64_t leased_bytes, uint64_t traded_bytes);

/* Whether empty leases that are all too small are worth the wait and the driver calls of handing them back. */
bool policy_should_trade(uint64_t leased_bytes, uint64_t empty_bytes);

/* Whether enough has been freed on every stream to wait for the GPU, where the alternative is to grow. */
bool policy_should_wait(uint64_t unfenced_bytes);
