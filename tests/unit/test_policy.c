#include "client/lib/heap/heap.h"
#include "client/lib/pool/policy.h"
#include "tests/support/harness.h"

/* The steps are uneven, so that most sizes are no multiple of a node's. */
static uint64_t next_size(uint64_t size)
{
    return size + size / 7 + 1;
}

static uint64_t fresh_lease(uint64_t size, uint64_t leased)
{
    return policy_lease_size(&(struct shortage){.size = size, .leased_bytes = leased}, &(struct trade){0});
}

/* The lease for which `count` empty ones of `traded` bytes are given, in a pool that has `others` bytes besides. */
static uint64_t replacement(uint64_t size, uint64_t others, unsigned count, uint64_t traded)
{
    struct shortage shortage = {size, others + count * traded, count * traded};
    struct trade trade = {0};

    for (unsigned i = 0; i < count; i++)
        trade_add(&trade, &shortage, traded);
    return policy_lease_size(&shortage, &trade);
}

static bool may_trade(uint64_t leased, uint64_t empty)
{
    return policy_may_trade(&(struct shortage){MIB, leased, empty});
}

static void assert_heap_accepts(uint64_t lease, uint64_t size)
{
    assert_int_equal(lease % HEAP_SMALL_SPAN, 0);
    assert_in_range(lease, size, heap_largest_span(size));
}

TEST(a_lease_holds_the_request_and_may_be_kept_by_it)
{
    for (uint64_t leased = 0; leased < 1024 * GIB; leased = 3 * leased + HEAP_SMALL_SPAN) {
        for (uint64_t size = 1; size < 1024 * GIB; size = next_size(size)) {
            assert_heap_accepts(fresh_lease(size, leased), size);
            for (uint64_t traded = HEAP_SMALL_SPAN; traded < 1024 * GIB; traded *= 3)
                assert_heap_accepts(replacement(size, leased, 10, traded), size);
        }
    }
}

TEST(the_largest_request_does_not_overflow)
{
    assert_int_equal(fresh_lease(HEAP_MAX_SIZE, HEAP_MAX_SIZE), HEAP_MAX_SIZE);
    assert_int_equal(replacement(HEAP_MAX_SIZE, 0, 2, HEAP_MAX_SIZE / 2), HEAP_MAX_SIZE);
}

TEST(the_first_lease_is_the_smallest_that_holds_the_request)
{
    for (uint64_t size = 1; size < 1024 * GIB; size = next_size(size))
        assert_int_equal(fresh_lease(size, 0), round_up(size, HEAP_SMALL_SPAN));
}

TEST(a_fresh_lease_takes_little_room_ahead_of_need)
{
    for (uint64_t leased = 0; leased < 1024 * GIB; leased = 3 * leased + HEAP_SMALL_SPAN) {
        uint64_t ahead = max_u64(leased / 128, min_u64(leased / 8, 64 * MIB));

        for (uint64_t size = 1; size < 1024 * GIB; size = next_size(size))
            assert_in_range(fresh_lease(size, leased), size, round_up(max_u64(size, ahead), HEAP_SMALL_SPAN));
    }
}

TEST(a_survivor_keeps_at_most_eight_times_its_size_of_a_fresh_lease)
{
    for (uint64_t leased = 0; leased < 1024 * GIB; leased = 3 * leased + HEAP_SMALL_SPAN)
        for (uint64_t size = 1; size < 1024 * GIB; size = next_size(size))
            assert_in_range(fresh_lease(size, leased), size, round_up(8 * heap_rounded(size), HEAP_SMALL_SPAN));
}

TEST(a_run_of_one_size_wastes_little_and_shares_leases)
{
    const uint64_t count = 2000;

    for (uint64_t size = MIB; size < GIB; size = next_size(size)) {
        uint64_t leased = 0, room = 0, n_leases = 0;

        for (; room < count; n_leases++) {
            uint64_t lease = fresh_lease(size, leased);

            leased += lease;
            room += lease / heap_rounded(size);
        }
        assert_in_range(leased, count * size, count * size * 11 / 10);
        assert_in_range(n_leases, 1, count / 2);
    }
}

TEST(a_lease_is_stretched_to_leave_no_tail)
{
    assert_int_equal(fresh_lease(3 * MIB, 256 * MIB), 6 * MIB);
    assert_int_equal(fresh_lease(5 * MIB / 2, 256 * MIB), 10 * MIB);
}

TEST(a_few_empty_leases_are_not_worth_a_trade)
{
    assert_false(may_trade(6 * MIB, 6 * MIB));
    assert_true(may_trade(8 * MIB, 8 * MIB));
    assert_false(may_trade(64 * GIB, GIB - HEAP_SMALL_SPAN));
    assert_true(may_trade(64 * GIB, GIB));
}

TEST(a_lease_that_is_too_small_is_traded_at_once)
{
    assert_true(policy_should_trade(&(struct shortage){64 * MIB + 1, GIB, GIB}, 64 * MIB, 0));
}

TEST(a_lease_that_is_too_large_stays_until_the_pool_has_grown_by_its_size)
{
    const struct shortage shortage = {KIB, GIB, GIB};

    assert_false(policy_should_trade(&shortage, 256 * MIB, 0));
    assert_false(policy_should_trade(&shortage, 256 * MIB, 254 * MIB));
    assert_true(policy_should_trade(&shortage, 256 * MIB, 256 * MIB));
}

TEST(trading_leases_that_are_too_large_does_not_enlarge_the_new_one)
{
    for (uint64_t size = 1; size < 16 * MIB; size = next_size(size))
        assert_int_equal(replacement(size, 0, 1, GIB), fresh_lease(size, GIB));
}

TEST(leases_that_are_too_small_merge_into_at_most_an_eighth_of_the_pool)
{
    assert_int_equal(replacement(100 * MIB, 4 * GIB, 4, 80 * MIB), 300 * MIB);
    assert_int_equal(replacement(100 * MIB, 4 * GIB, 3, 80 * MIB), 200 * MIB);
    assert_int_equal(replacement(100 * MIB, GIB, 4, 80 * MIB), 100 * MIB);
}

/* Otherwise a program that alternates between the two sizes would trade in each phase. */
TEST(a_merged_lease_can_serve_the_size_that_the_traded_ones_were_made_for)
{
    for (uint64_t small = 2 * MIB; small <= 64 * MIB; small += 2 * MIB) {
        uint64_t traded = fresh_lease(small, GIB);

        for (uint64_t large = traded + 1; large < heap_largest_span(small); large = next_size(large))
            assert_heap_accepts(replacement(large, 0, (unsigned)(GIB / traded), traded), small);
    }
}

TEST(a_small_buffer_that_outgrows_its_lease_gets_room_to_grow)
{
    for (uint64_t outgrown = 8 * MIB; outgrown < 28 * MIB; outgrown += 2 * MIB)
        assert_in_range(replacement(outgrown + MIB, GIB, 1, outgrown), 2 * (outgrown + MIB), 56 * MIB);
}

TEST(but_not_in_a_pool_that_holds_little_else)
{
    for (uint64_t outgrown = 8 * MIB; outgrown < 28 * MIB; outgrown += 2 * MIB)
        assert_int_equal(replacement(outgrown + MIB, outgrown, 1, outgrown), outgrown + 2 * MIB);
}

TEST(a_large_buffer_that_grows_slowly_gets_a_tail_that_no_survivor_can_use)
{
    for (uint64_t outgrown = 128 * MIB; outgrown < 1024 * GIB; outgrown *= 2) {
        uint64_t size = outgrown + MIB, lease = replacement(size, outgrown, 1, outgrown);

        assert_true(lease > round_up(size, HEAP_SMALL_SPAN));
        assert_true(heap_largest_span(lease - size) < lease);
    }
}

TEST(a_large_request_that_is_unlike_the_traded_leases_gets_no_headroom)
{
    for (uint64_t size = 128 * MIB; size < 1024 * GIB; size *= 2)
        assert_int_equal(replacement(size, 0, 1, size / 2), size);
}
