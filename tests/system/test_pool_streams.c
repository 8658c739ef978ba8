/* Stream order. */
#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

/* Frees the memory behind a fill that cannot run until the gate is opened. */
static struct device_gate *free_while_busy(gpupool *pool, void *memory, size_t size, gpupool_stream stream)
{
    struct device_gate *gate = device_gate_close(test_device, stream);

    device_fill_async(test_device, memory, 0xdd, size, stream);
    assert_ok(gpupool_free_async(pool, memory, stream));
    return gate;
}

TEST_ON(ON_GPU, the_same_stream_reuses_a_range_at_once)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    gpupool_stream pairs[][2] = {{NULL, NULL}, {stream, stream}};

    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
        char *memory = alloc_on(pool, NODE, pairs[i][0]);
        struct device_gate *gate = free_while_busy(pool, memory, NODE, pairs[i][1]);

        assert_ptr_equal(alloc_on(pool, NODE, pairs[i][1]), memory);
        device_gate_open(gate);
    }
    assert_int_equal(stats_of(daemon).driver_allocations, ARRAY_SIZE(pairs));
}

static void reuse_only_after_the_work(gpupool_stream allocating, gpupool_stream freeing, gpupool_stream next)
{
    gpupool *pool = test_connect(NULL);
    char *memory = alloc_on(pool, NODE, allocating);
    struct device_gate *gate = free_while_busy(pool, memory, NODE, freeing);

    char *early = alloc_on(pool, NODE, next);
    assert_false(overlap(early, NODE, memory, NODE));
    device_gate_open(gate);
    device_sync(test_device);
    /* The default stream's fence is recorded only now, and the first look may be too soon for it. */
    WAIT_UNTIL(alloc_on(pool, NODE, next) == memory);
    gpupool_disconnect(pool);
}

TEST_ON(ON_FAKE, another_stream_reuses_a_range_only_after_the_work)
{
    daemon_start(NULL);
    gpupool_stream streams[] = {NULL, stream_new(), stream_new()};

    for (size_t allocating = 0; allocating < 3; allocating++)
        for (size_t freeing = 0; freeing < 3; freeing++)
            for (size_t next = 0; next < 3; next++)
                if (next != freeing)
                    reuse_only_after_the_work(streams[allocating], streams[freeing], streams[next]);
}

TEST_ON(ON_FAKE, a_new_stream_is_not_taken_for_a_destroyed_one)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    char *memory = alloc_on(pool, NODE, stream);
    struct device_gate *gate = free_while_busy(pool, memory, NODE, stream);

    device_stream_destroy(test_device, stream);
    assert_false(overlap(alloc_on(pool, NODE, stream_new()), NODE, memory, NODE));
    device_gate_open(gate);
}

TEST_ON(ON_GPU, at_the_cap_another_stream_waits_for_the_work)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream first = stream_new(), second = stream_new();

    alloc_on(pool, MIB, first);
    char *memory = alloc_on(pool, MIB, first);
    device_fill_async(test_device, memory, 1, MIB, first);
    assert_ok(gpupool_free_async(pool, memory, first));
    assert_ptr_equal(alloc_on(pool, MIB, second), memory);
    assert_filled(memory, 1, MIB);
}

/* Each stream checks its bytes by copying them out, in its own order, just before it frees them. */
TEST_ON(ON_GPU, random_work_on_four_streams_never_mixes)
{
    enum {
        STEPS = 600,
        SLOTS = 16,
        PROOF = 8
    };
    struct {
        char *memory;
        size_t size;
        gpupool_stream stream;
        unsigned char value;
    } slots[SLOTS] = {0}, *slot;
    unsigned char expected[STEPS] = {0};
    unsigned short seed[3] = {1};

    daemon_start(&(struct daemon_options){.max_size = "16M", .idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream streams[] = {NULL, stream_new(), stream_new(), stream_new()};
    char *proofs = test_alloc(pool, (size_t)STEPS * PROOF, 0);

    for (size_t step = 0; step < STEPS; step++) {
        slot = &slots[nrand48(seed) % SLOTS];
        if (slot->memory) {
            device_copy_async(test_device, proofs + step * PROOF, slot->memory + slot->size - PROOF, PROOF,
                              slot->stream);
            expected[step] = slot->value;
            assert_ok(gpupool_free_async(pool, slot->memory, slot->stream));
        }
        slot->size = (size_t)1024 << nrand48(seed) % 10;
        slot->stream = streams[nrand48(seed) % 4];
        slot->value = (unsigned char)(1 + step % 255);
        slot->memory = alloc_on(pool, slot->size, slot->stream);
        device_fill_async(test_device, slot->memory, slot->value, slot->size, slot->stream);
        if (nrand48(seed) % 8 == 0)
            device_stream_sync(test_device, streams[nrand48(seed) % 4]);
    }
    device_sync(test_device);
    for (size_t step = 0; step < STEPS; step++)
        assert_filled(proofs + step * PROOF, expected[step], PROOF);
}

TEST_ON(ON_FAKE, a_pair_on_another_stream_costs_one_event_and_no_wait)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();

    device_make_current(test_device);
    for (int i = 0; i < 200; i++)
        assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    uint64_t calls = fake_calls(getpid(), NULL), records = fake_calls(getpid(), "cuEventRecord");
    assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    assert_int_equal(fake_calls(getpid(), "cuEventRecord") - records, 1);
    /* The others ask for the context, the stream's id and whether it is being captured. */
    assert_int_equal(fake_calls(getpid(), NULL) - calls, 8);
}

TEST_ON(ON_FAKE, frees_ahead_of_the_gpu_keep_a_bounded_number_of_events)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new(), other = stream_new();
    struct device_gate *gate = device_gate_close(test_device, stream);

    for (int i = 0; i < 5000; i++)
        assert_ok(gpupool_free_async(pool, alloc_on(pool, 1000, stream), stream));
    device_gate_open(gate);
    for (int i = 0; i < 5000; i++)
        assert_ok(gpupool_free_async(pool, alloc_on(pool, 256, NULL), other));
    assert_in_range(fake_calls(getpid(), "cuEventCreate") - fake_calls(getpid(), "cuEventDestroy"), 1, 200);
}

TEST_ON(ON_GPU, an_interrupt_ends_a_wait_for_the_work_before_a_free)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    struct device_gate *gate = free_while_busy(pool, alloc_on(pool, NODE, stream), NODE, stream);
    void *memory;

    gpupool_interrupt(pool);
    assert_status(gpupool_alloc(pool, test_device, NODE, &memory), GPUPOOL_E_INTERRUPTED);
    gpupool_interrupt(pool);
    assert_status(gpupool_trim(pool), GPUPOOL_E_INTERRUPTED);
    device_gate_open(gate);
    alloc_on(pool, NODE, NULL);
}
