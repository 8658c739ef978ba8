/* CUDA contexts other than the primary one of the memory's GPU: after a reset, from cuCtxCreate, and on a peer. */
#include <gpupool/binding.h>
#include <pthread.h>
#include <stdatomic.h>

#include "tests/support/bundles.h"
#include "tests/system/channel.h"
#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

/* ---- Resets ---- */

TEST_ON(ON_GPU, a_context_outlives_a_device_reset)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    gpupool_ticket ticket = share(pool, test_alloc(pool, 1000, 1));

    assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    device_reset(test_device);
    assert_ok(gpupool_trim(pool));
    assert_int_equal(stats_of(daemon).leased_bytes, 0);
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);

    assert_filled(test_alloc(pool, 1000, 2), 2, 1000);
    stream = stream_new();
    assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    device_reset(test_device);
}

/* The fake gives the addresses of the closed handles to the next that is opened. */
TEST_ON(ON_GPU, after_a_reset_the_pool_gives_no_stale_address)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_range range;

    for (int current = DEVICE_HOST; current <= test_device; current++) {
        char *old = alloc_on(pool, 1000, NULL);

        device_reset(test_device);
        device_make_current(current);
        char *others = test_alloc(test_connect(NULL), NODE, 1);
        assert_status(gpupool_find(pool, old, &range), GPUPOOL_E_NOT_FOUND);
        assert_filled(test_alloc(pool, MIB, 2), 2, MIB);
        assert_filled(others, 1, NODE);
    }
}

TEST_ON(ON_FAKE, after_a_reset_another_gpus_allocation_gets_a_ticket_of_its_own)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket before = share(pool, test_alloc(pool, 1000, 1));
    void *other;

    device_reset(test_device);
    assert_ok(gpupool_alloc(pool, test_device + 1, 1000, &other));
    gpupool_ticket after = share(pool, other);
    assert_memory_not_equal(&before, &after, sizeof(before));
}

ROLE(owner)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket = share(pool, test_alloc(pool, 1000, 3));

    SEND(parent, ticket);
    child_linger();
}

TEST_ON(ON_GPU, a_ticket_can_be_opened_again_after_a_reset)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;

    RECEIVE(child_start("owner", NULL), ticket);
    open_ticket(pool, ticket);
    device_reset(test_device);
    assert_filled(open_ticket(pool, ticket), 3, 1000);
}

/* A VMM mapping outlives the reset, and an IPC one does not. */
TEST_ON(ON_GPU, after_a_reset_bundles_and_channels_work_or_say_how_to_go_on)
{
    gpupool_status expected = test_variant == ON_IPC ? GPUPOOL_E_NOT_FOUND : GPUPOOL_OK;
    gpupool_block block;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    sample_publish(pool, "model", KIB, 4, NULL);
    gpupool_bundle *bundle = sample_open(pool, "model");
    send_value(producer, 1);
    consume_value(consumer, 1);
    send_value(producer, 2);

    device_reset(test_device);
    assert_status(gpupool_bundle_find(bundle, "data", &block), expected);
    assert_acquire(producer, 0, expected);
    assert_receive(consumer, 0, expected);
    if (expected != GPUPOOL_OK)
        assert_error_mentions("open it again");
    assert_named_sample(pool, "model", 4);
    bundles_remove_all(pool);
}

/* ---- Contexts from cuCtxCreate. The fake runs a fill only once something waits for it. ---- */

TEST_ON(ON_VMM, the_default_stream_is_that_of_the_callers_context)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *context = device_context_create(test_device);

    char *memory = alloc_on(pool, KIB, NULL);
    device_fill_async(DEVICE_CURRENT, memory, 1, KIB, NULL);
    share(pool, memory);
    assert_filled(memory, 1, KIB);

    gpupool_bundle *draft = sample_draft(pool, "model", KIB, 0, NULL);
    device_fill_async(DEVICE_CURRENT, block_by_tag(draft, "data").data, 2, KIB, NULL);
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_sample(draft, 2);

    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    for (unsigned char value = 3; value <= 4; value++) {
        gpupool_cell cell = acquire(producer);

        device_fill_async(DEVICE_CURRENT, cell.data, cell.meta[0] = value, cell.size, NULL);
        assert_ok(value == 3 ? gpupool_send(producer, &cell) : gpupool_send_async(producer, &cell, NULL));
        cell = receive(consumer);
        device_copy_async(DEVICE_CURRENT, memory, cell.data, CELL_SIZE, NULL);
        assert_ok(gpupool_release(consumer, &cell));
        assert_filled(memory, value, CELL_SIZE);
    }
    bundles_remove_all(pool);
    device_context_destroy(context);
}

TEST_ON(ON_VMM, a_free_there_waits_for_that_contexts_work_and_outlives_the_context)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *context = device_context_create(test_device);
    gpupool_stream streams[] = {NULL, device_stream_create(DEVICE_CURRENT, DEVICE_STREAM_NON_BLOCKING)};

    for (size_t i = 0; i < ARRAY_SIZE(streams); i++) {
        char *memory = alloc_on(pool, NODE, streams[i]);
        struct device_gate *gate = device_gate_close(DEVICE_CURRENT, streams[i]);

        device_fill_async(DEVICE_CURRENT, memory, 1, NODE, streams[i]);
        assert_ok(gpupool_free_async(pool, memory, streams[i]));
        daemon_release(daemon);
        assert_int_equal(stats_of(daemon).leased_bytes, NODE);
        device_gate_open(gate);
        WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
    }
    assert_ok(gpupool_free(pool, alloc_on(pool, NODE, NULL)));
    device_context_destroy(context);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
}

static atomic_bool has_disconnected;

/* The test's own thread sleeps again and again only while it polls for the GPU. */
static void *open_once_it_is_awaited(void *gate)
{
    const char *sleeps = "\nvoluntary_ctxt_switches:";
    uint64_t before = process_status(getpid(), sleeps);

    WAIT_UNTIL(has_disconnected || process_status(getpid(), sleeps) > before + 100);
    assert_false(has_disconnected);
    device_gate_open(gate);
    return NULL;
}

/* FFmpeg makes its context current only for the length of each of its calls. */
TEST_ON(ON_VMM, disconnecting_waits_for_a_free_there_though_the_context_is_not_current)
{
    daemon_start(NULL);
    gpupool *pool;
    pthread_t thread;

    assert_ok(gpupool_connect(NULL, &pool));
    void *context = device_context_create(test_device);
    char *memory = alloc_on(pool, NODE, NULL);
    struct device_gate *gate = device_gate_close(DEVICE_CURRENT, NULL);
    device_fill_async(DEVICE_CURRENT, memory, 1, NODE, NULL);
    assert_ok(gpupool_free(pool, memory));
    device_context_set_current(NULL);

    MUST(pthread_create(&thread, NULL, open_once_it_is_awaited, gate) == 0);
    gpupool_disconnect(pool);
    has_disconnected = true;
    pthread_join(thread, NULL);
    device_context_destroy(context);
}

TEST_ON(ON_VMM, a_deferred_free_there_waits_for_a_call_in_that_context)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *context = device_context_create(test_device), *freed, *early, *late;

    assert_ok(gpupool_alloc_ready(pool, test_device, NODE, 0, &freed));
    assert_ok(gpupool_free_deferred(pool, freed));
    device_context_set_current(NULL);
    assert_ok(gpupool_synchronize(pool));
    device_context_set_current(context);
    assert_ok(gpupool_alloc_ready(pool, test_device, NODE, 0, &early));
    assert_ptr_not_equal(early, freed);
    assert_ok(gpupool_synchronize(pool));
    assert_ok(gpupool_alloc_ready(pool, test_device, NODE, 0, &late));
    assert_ptr_equal(late, freed);
    device_context_destroy(context);
}

TEST_ON(ON_VMM | NEEDS_FAKE, such_a_context_costs_no_second_one_and_no_reset_takes_its_memory)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *context = device_context_create(test_device);
    char *memory = alloc_on(pool, KIB, NULL);

    assert_int_equal(fake_calls(getpid(), "cuDevicePrimaryCtxRetain"), 0);
    device_fill(test_device, memory, 5, KIB);
    device_reset(test_device);
    device_context_set_current(context);
    assert_ok(gpupool_trim(pool));
    assert_false(overlap(alloc_on(pool, KIB, NULL), KIB, memory, KIB));
    assert_filled(memory, 5, KIB);
    device_context_destroy(context);
}

TEST_ON(ON_IPC, an_ipc_handle_is_refused_there_with_the_remedy)
{
    gpupool_producer *producer;
    void *memory;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket = share(pool, alloc_on(pool, KIB, NULL));
    void *context = device_context_create(test_device);

    assert_status(gpupool_alloc(pool, test_device, KIB, &memory), GPUPOOL_E_INVALID);
    assert_error_mentions("sharing = vmm");
    assert_status(try_open(pool, ticket), GPUPOOL_E_INVALID);
    assert_status(gpupool_producer_open(pool, CHANNEL, test_device, 1, 1, NULL, &producer), GPUPOOL_E_INVALID);
    assert_error_mentions("cuDevicePrimaryCtxRetain");
    device_context_destroy(context);
}

/* ---- Another GPU ---- */

TEST_ON(ON_FAKE, with_another_gpu_current_a_free_comes_after_both_default_streams)
{
    daemon_start(NULL);
    device_make_current(1);
    for (int busy = 0; busy <= 1; busy++) {
        gpupool *pool = test_connect(NULL);
        char *memory = alloc_on(pool, NODE, NULL);
        struct device_gate *gate = device_gate_close(busy, NULL);

        assert_ok(gpupool_free(pool, memory));
        assert_false(overlap(alloc_on(pool, NODE, NULL), NODE, memory, NODE));
        device_gate_open(gate);
        WAIT_UNTIL(alloc_on(pool, NODE, NULL) == memory);
    }
}

static void reach_from_gpu_1(bool peers)
{
    fake_set(FAKECUDA_PEER_ACCESS, peers);
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    gpupool_producer *producer = open_producer(pool, 2, NULL);
    gpupool_bundle *draft = sample_draft(pool, "model", KIB, 1, NULL);
    void *block = block_by_tag(draft, "data").data;

    /* As for cudaMalloc's memory. VMM memory needs no such call, and is not affected by it. */
    if (peers && test_variant == ON_IPC)
        device_enable_peer_access(1, 0);
    assert_int_equal(device_kernel_can_write(1, alloc_on(pool, KIB, NULL)), peers);
    assert_int_equal(device_kernel_can_write(1, block), peers);
    assert_ok(gpupool_bundle_commit(draft, NULL));
    assert_int_equal(device_kernel_can_read(1, block), peers);
    assert_int_equal(device_kernel_can_write(1, block), peers && test_variant == ON_IPC);
    assert_int_equal(device_kernel_can_write(1, acquire(producer).data), peers);
    send_value(producer, 1);
    assert_int_equal(device_kernel_can_read(1, receive(consumer).data), peers);
    bundles_remove_all(pool);
}

TEST_ON(ON_FAKE, a_peers_kernels_reach_allocations_bundles_and_cells)
{
    reach_from_gpu_1(true);
}

TEST_ON(ON_FAKE, a_gpu_that_is_no_peer_does_not_get_in_the_way)
{
    reach_from_gpu_1(false);
}

TEST_ON(ON_VMM | NEEDS_FAKE, a_pinned_consumer_works_on_a_gpu_that_cannot_pin_read_only_memory)
{
    gpupool_producer *producer;

    fake_set(FAKECUDA_NO_READ_ONLY_PIN, 1);
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.pinned = 1));
    assert_ok(gpupool_producer_open(pool, CHANNEL, GPUPOOL_HOST, CELL_SIZE, 1, OPTIONS(.pinned = 1), &producer));
    send_value(producer, 1);
    consume_value(consumer, 1);
}
