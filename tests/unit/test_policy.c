#include "client/lib/pool/policy.h"
#include "tests/support/harness.h"

TEST(a_lease_holds_the_request_and_little_more)
{
    for (uint64_t leased = 0; leased < 1024 * GIB; leased = 3 * leased + SMALLEST_LEASE) {
        for (uint64_t size = 1; size < 1024 * GIB; size += size / 3 + 1) {
            uint64_t lease = policy_lease_size(size, leased);

            assert_int_equal(lease % SMALLEST_LEASE, 0);
            assert_in_range(lease, size, max_u64(size, leased / 8) + 2 * SMALLEST_LEASE);
        }
    }
}

TEST(a_run_of_one_size_wastes_little_and_needs_few_leases)
{
    for (uint64_t size = 20 * KIB; size < 200 * MIB; size = round_up(size + size / 7, 256)) {
        uint64_t leased = 0, live = 0, leases = 0;

        for (; live < 16 * GIB; leases++) {
            uint64_t lease = policy_lease_size(size, leased);

            leased += lease;
            live += lease / size * size;
        }
        assert_in_range(leased, live, live + live / 25);
        assert_in_range(leases, 1, 600);
    }
}

TEST(a_lease_takes_the_place_of_those_traded_in_up_to_an_eighth_of_all)
{
    assert_int_equal(policy_merged_size(50 * MIB, 4 * GIB, 0), policy_lease_size(50 * MIB, 4 * GIB));
    assert_int_equal(policy_merged_size(50 * MIB, 4 * GIB, 320 * MIB), 300 * MIB);
    assert_int_equal(policy_merged_size(50 * MIB, 4 * GIB, 3 * GIB), 500 * MIB);
    assert_int_equal(policy_merged_size(GIB, 4 * GIB, 3 * GIB), GIB);
}
