#include "client/lib/pool/policy.h"

uint64_t policy_lease_size(uint64_t size, uint64_t kept_bytes, uint64_t traded_bytes)
{
    return round_up(max_u64(max_u64(size, traded_bytes), kept_bytes / 64), SMALLEST_LEASE);
}

bool policy_should_trade(uint64_t leased_bytes, uint64_t empty_bytes)
{
    return empty_bytes >= max_u64(16 * MIB, leased_bytes / 64);
}

bool policy_should_wait(uint64_t unfenced_bytes)
{
    return unfenced_bytes >= 32 * MIB;
}
