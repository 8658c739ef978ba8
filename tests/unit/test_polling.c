/* How long waits poll, on a made-up clock. */
#include "client/lib/channel/polling.h"
#include "tests/support/harness.h"

#define US UINT64_C(1000)

struct waiter {
    struct polling polling;
    bool shares_a_core; /* the peer runs only while it sleeps */
    uint64_t now, polled, sleeps;
};

static struct waiter waiter_new(int spin_us)
{
    return (struct waiter){.polling = polling_new(spin_us), .now = NS_PER_S};
}

/* One wait, in the steps of party_wait(), for a peer that needs `gap` to have news. */
static void wait_once(struct waiter *waiter, uint64_t gap)
{
    struct polling *polling = &waiter->polling;

    polling_begin(polling, waiter->now);
    uint64_t allowed = excess(polling->until, waiter->now);
    bool paid = !waiter->shares_a_core && gap <= allowed;
    uint64_t polled = paid ? gap : allowed;

    if (allowed > 0)
        polling_note_poll(polling, waiter->now + polled, paid);
    waiter->polled += polled;
    waiter->sleeps += !paid;
    waiter->now += gap + (waiter->shares_a_core ? polled : 0);
    if (allowed == 0 && polling->adaptive)
        polling_note_gap(polling, waiter->now);
}

/* Counts only these waits. */
static void wait_often(struct waiter *waiter, unsigned waits, uint64_t gap)
{
    waiter->polled = waiter->sleeps = 0;
    while (waits-- > 0)
        wait_once(waiter, gap);
}

static const uint64_t short_gaps[] = {1 * US, 19 * US, 21 * US, 100 * US, 250 * US, 500 * US};
static const uint64_t long_gaps[] = {1100 * US, 33 * NS_PER_MS, 60 * NS_PER_S};

TEST(a_slow_stream_soon_stops_polling_however_busy_it_was)
{
    for (size_t i = 0; i < ARRAY_SIZE(long_gaps); i++) {
        for (unsigned busy_waits = 0; busy_waits <= 100; busy_waits += 100) {
            struct waiter waiter = waiter_new(0);

            wait_often(&waiter, busy_waits, 500 * US);
            wait_often(&waiter, 6, long_gaps[i]);
            assert_true(waiter.polled <= 5 * (busy_waits ? NS_PER_MS : 20 * US));
            wait_often(&waiter, 1000, long_gaps[i]);
            assert_int_equal(waiter.polled, 0);
        }
    }
}

TEST(short_gaps_are_soon_covered_whatever_came_before)
{
    const uint64_t earlier_gaps[] = {1 * US, 500 * US, NS_PER_S};

    for (size_t i = 0; i < ARRAY_SIZE(short_gaps); i++) {
        for (size_t earlier = 0; earlier <= ARRAY_SIZE(earlier_gaps); earlier++) {
            struct waiter waiter = waiter_new(0);

            if (earlier < ARRAY_SIZE(earlier_gaps))
                wait_often(&waiter, 1000, earlier_gaps[earlier]);
            wait_often(&waiter, 1000, short_gaps[i]);
            assert_in_range(waiter.sleeps, 0, 7);
        }
    }
}

TEST(uneven_short_gaps_are_covered_too)
{
    struct waiter waiter = waiter_new(0);
    unsigned seed = 15;

    for (int i = 0; i < 10000; i++)
        wait_once(&waiter, (1 + (unsigned)rand_r(&seed) % 500) * US);
    assert_in_range(waiter.sleeps, 0, 100);
}

TEST(a_pause_costs_a_busy_stream_one_sleep)
{
    struct waiter waiter = waiter_new(0);

    wait_often(&waiter, 100, 200 * US);
    wait_often(&waiter, 1, NS_PER_S);
    assert_true(waiter.polled <= NS_PER_MS);
    wait_often(&waiter, 100, 200 * US);
    assert_int_equal(waiter.sleeps, 0);
}

TEST(a_shared_core_wastes_little_and_polling_returns_with_a_core_of_its_own)
{
    for (size_t i = 0; i < ARRAY_SIZE(short_gaps); i++) {
        struct waiter waiter = waiter_new(0);

        waiter.shares_a_core = true;
        wait_often(&waiter, 1000, short_gaps[i]);
        wait_often(&waiter, 10000, short_gaps[i]);
        assert_true(waiter.polled / 10000 <= max_u64(short_gaps[i], 10 * US) / 100);
        waiter.shares_a_core = false;
        wait_often(&waiter, 1000, short_gaps[i]);
        assert_in_range(waiter.sleeps, 0, 256);
    }
}

TEST(an_explicit_time_is_kept_whatever_happens)
{
    struct waiter fixed = waiter_new(70), never = waiter_new(-1), longest = waiter_new(INT32_MAX);

    for (int round = 0; round < 2; round++) {
        wait_often(&fixed, 1000, NS_PER_S);
        assert_int_equal(fixed.polled, 70 * US * 1000);
        wait_often(&fixed, 1000, 60 * US);
        assert_int_equal(fixed.sleeps, 0);
    }
    wait_often(&never, 1000, 1 * US);
    assert_int_equal(never.polled, 0);
    wait_often(&longest, 1, 3600 * NS_PER_S);
    assert_int_equal(longest.polled, INT32_MAX * US);
}
