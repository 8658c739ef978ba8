/* What a few live allocations can keep from other programs. `gpupool-bench survivors` has longer patterns. */
#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

TEST(a_survivor_keeps_at_most_32_times_its_size_or_2_mib)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    for (size_t size = 256; size <= 4 * MIB; size *= 4) {
        /* A large empty lease is at hand, and the daemon has idle nodes of every size so far. */
        assert_ok(gpupool_free(pool, alloc_on(pool, 160 * MIB, NULL)));
        void *survivor = alloc_on(pool, size, NULL);

        assert_ok(gpupool_trim(pool));
        assert_in_range(stats_of(daemon).leased_bytes, size, size < MIB ? NODE : 32 * size);
        assert_ok(gpupool_free(pool, survivor));
    }
}

TEST(a_small_allocation_takes_no_larger_idle_node)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    assert_ok(gpupool_free(pool, alloc_on(pool, 2 * NODE, NULL)));
    assert_ok(gpupool_trim(pool));
    alloc_on(pool, 1, NULL);
    assert_int_equal(stats_of(daemon).leased_bytes, NODE);
}

TEST(at_the_cap_a_large_empty_lease_makes_way_for_a_small_one)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "64M"});
    gpupool *pool = test_connect(NULL);

    assert_ok(gpupool_free(pool, alloc_on(pool, 64 * MIB, NULL)));
    alloc_on(pool, 1, NULL);
    assert_int_equal(stats_of(daemon).leased_bytes, NODE);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_gpu_with_large_nodes_serves_small_allocations)
{
    fake_set(FAKECUDA_GRANULARITY, 8 * MIB);
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    for (size_t size = 1; size < 64 * MIB; size *= 7)
        assert_filled(test_alloc(pool, size, 1), 1, size);
}

TEST(beside_a_growing_buffer_a_trimmed_pool_holds_at_most_half_more_than_its_peak)
{
    struct daemon *daemon = daemon_start(NULL);

    for (size_t kept = 64 * KIB; kept <= 4 * MIB; kept *= 4) {
        gpupool *pool;
        void *buffer = NULL;

        assert_ok(gpupool_connect(NULL, &pool));
        for (size_t step = 1; step <= 24; step++) {
            void *larger = alloc_on(pool, step * MIB, NULL);

            assert_ok(gpupool_free(pool, buffer));
            buffer = larger;
            alloc_on(pool, kept, NULL);
            if (step % 4 != 0)
                continue;
            uint64_t peak = max_u64((2 * step - 1) * MIB + (step - 1) * kept, step * (MIB + kept));
            assert_ok(gpupool_trim(pool));
            assert_in_range(stats_of(daemon).leased_bytes, step * MIB, peak + peak / 2);
        }
        gpupool_disconnect(pool);
        daemon_release(daemon);
    }
}

TEST_ON(ON_GPU, a_buffer_that_grows_on_a_named_stream_leaves_no_trail_of_leases)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    void *buffer = NULL;

    for (size_t size = MIB; size <= 80 * MIB; size += MIB) {
        void *larger = alloc_on(pool, size, stream);

        assert_ok(gpupool_free_async(pool, buffer, stream));
        buffer = larger;
        device_stream_sync(test_device, stream);
    }
    assert_in_range(stats_of(daemon).peak_reserved_bytes, 159 * MIB,
                    159 * MIB + (test_variant == ON_IPC ? 256 + 80 : 80) * MIB);
}

TEST_ON(ON_GPU, streams_that_come_and_go_share_their_room)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    alloc_on(pool, 256 * MIB, NULL);
    for (int i = 0; i < 500; i++) {
        gpupool_stream stream = stream_new();
        void *temporary = alloc_on(pool, 64 * KIB, stream);

        alloc_on(pool, KIB, stream);
        device_fill_async(test_device, temporary, 1, 64 * KIB, stream);
        assert_ok(gpupool_free_async(pool, temporary, stream));
        device_stream_sync(test_device, stream);
        device_stream_destroy(test_device, stream);
    }
    assert_int_equal(stats_of(daemon).peak_reserved_bytes, 256 * MIB + NODE);
}
