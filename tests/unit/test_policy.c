#include "client/lib/heap/heap.h"
#include "client/lib/pool/policy.h"
#include "tests/support/harness.h"

TEST(a_lease_holds_the_request_and_may_be_kept_by_it)
{
    for (uint64_t leased = 0; leased < 1024 * GIB; leased = 3 * leased + HEAP_SMALL_SPAN) {
        for (uint64_t size = 1; size < 1024 * GIB; size += size / 3 + 1) {
            uint64_t lease = policy_lease_size(&(struct shortage){size, leased, leased}, leased);

            assert_int_equal(lease % HEAP_SMALL_SPAN, 0);
            assert_in_range(lease, size, heap_largest_span(size));
        }
    }
}
