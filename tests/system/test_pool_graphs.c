/* Nothing that the library does by itself spoils a graph capture. */
#include <gpupool/binding.h>
#include <pthread.h>

#include "tests/system/channel.h"
#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)

static void launch_and_check(gpupool_stream stream, void *memory, unsigned char value)
{
    device_fill_async(test_device, memory, value, MIB, stream);
    void *graph = device_capture_end(test_device, stream);
    assert_non_null(graph);
    device_graph_launch(test_device, graph, stream);
    device_stream_sync(test_device, stream);
    assert_filled(memory, value, MIB);
    device_graph_destroy(test_device, graph);
}

TEST_ON(ON_GPU, a_capturing_stream_is_refused_and_its_capture_survives)
{
    gpupool_ticket ticket;
    void *unset;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_share_options options = {.struct_size = sizeof(options), .stream = stream_new()};
    void *memory = alloc_on(pool, MIB, options.stream);

    device_capture_begin(test_device, options.stream);
    assert_status(gpupool_alloc_async(pool, test_device, 1, options.stream, &unset), GPUPOOL_E_INVALID);
    assert_error_mentions("CUDA graph");
    assert_status(gpupool_free_async(pool, memory, options.stream), GPUPOOL_E_INVALID);
    assert_status(gpupool_share(pool, memory, &options, &ticket), GPUPOOL_E_INVALID);
    launch_and_check(options.stream, memory, 3);
    assert_ok(gpupool_free_async(pool, memory, options.stream));
}

/* Each size makes the pool trade the last one's lease in. With IPC, the default stream's calls may close its handle. */
TEST_ON(ON_GPU, the_pool_grows_during_a_capture_without_spoiling_it)
{
    daemon_start(NULL);
    gpupool_stream streams[] = {stream_new(), NULL};

    for (int kind = DEVICE_STREAM_BLOCKING; kind <= DEVICE_STREAM_NON_BLOCKING; kind++) {
        gpupool_stream captured = device_stream_create(test_device, (enum device_stream_kind)kind);

        for (size_t i = 0; i < (test_variant == ON_IPC && kind == DEVICE_STREAM_NON_BLOCKING ? 1 : 2); i++) {
            gpupool *pool = test_connect(NULL);

            device_capture_begin(test_device, captured);
            for (size_t size = 16 * MIB; size <= 64 * MIB; size *= 2)
                assert_ok(gpupool_free_async(pool, alloc_on(pool, size, streams[i]), streams[i]));
            launch_and_check(captured, alloc_on(pool, MIB, streams[i]), 4);
        }
    }
}

/* With VMM it has gone back. With IPC the library's thread has seen it, and left it for the program's next call. */
static bool has_dealt_with(const struct daemon *daemon, uint64_t bytes, uint64_t bytes_kept)
{
    struct client_stats stats = daemon_client(daemon, getpid());

    return test_variant == ON_IPC ? stats.deferred_bytes == bytes : stats.bytes == bytes_kept;
}

static void free_before_a_capture(const char *idle_timeout, bool recall)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = idle_timeout});
    gpupool *pool = test_connect(NULL);
    void *kept = alloc_on(pool, NODE, NULL);

    for (int kind = DEVICE_STREAM_BLOCKING; kind <= DEVICE_STREAM_NON_BLOCKING; kind++) {
        gpupool_stream stream = device_stream_create(test_device, (enum device_stream_kind)kind);
        struct device_gate *gate = device_gate_close(test_device, NULL);

        /* The gate keeps the lease until the capture has begun. */
        assert_ok(gpupool_free(pool, alloc_on(pool, 64 * MIB, NULL)));
        device_capture_begin(test_device, stream);
        device_gate_open(gate);
        WAIT_UNTIL((recall ? daemon_release(daemon) : (void)0, has_dealt_with(daemon, 64 * MIB, NODE)));
        launch_and_check(stream, kept, 5);
        assert_ok(gpupool_trim(pool));
        WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == 0);
    }
}

TEST_ON(ON_GPU, idle_memory_spoils_no_capture)
{
    free_before_a_capture("10ms", false);
}

TEST_ON(ON_GPU, a_recall_spoils_no_capture)
{
    free_before_a_capture("1h", true);
}

ROLE(opener)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;

    RECEIVE(parent, ticket);
    open_ticket(pool, ticket);
    child_signal(parent);
    child_await(parent);
    gpupool_disconnect(pool);
}

TEST_ON(ON_GPU, a_peer_that_lets_go_of_a_ticket_spoils_no_capture)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    struct child *opener = child_start("opener", NULL);
    gpupool *pool = test_connect(NULL);
    void *kept = alloc_on(pool, NODE, NULL), *sent = alloc_on(pool, 64 * MIB, NULL);
    gpupool_ticket ticket = share(pool, sent);
    gpupool_stream stream = stream_new();

    SEND(opener, ticket);
    child_await(opener);
    assert_ok(gpupool_free(pool, sent));
    device_capture_begin(test_device, stream);
    child_signal(opener);
    child_finish(opener);
    WAIT_UNTIL(has_dealt_with(daemon, 64 * MIB, NODE));
    launch_and_check(stream, kept, 6);
}

ROLE(producer)
{
    gpupool *pool = test_connect(NULL);
    gpupool_producer *producer;
    int device;

    RECEIVE(parent, device);
    assert_ok(gpupool_producer_open(pool, CHANNEL, device, CELL_SIZE, 1, NULL, &producer));
    send_value(producer, 1);
    child_await(parent);
    gpupool_disconnect(pool);
}

/* Its cells are on the GPU, or pinned on the host. Unpinning them waits for the context, as closing a handle does. */
TEST_ON(ON_GPU, a_producer_that_leaves_spoils_no_capture)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *kept = alloc_on(pool, NODE, NULL);
    gpupool_stream stream = stream_new();

    for (int device = GPUPOOL_HOST; device <= test_device; device++) {
        gpupool_consumer *consumer = open_consumer(pool, OPTIONS(.pinned = device == GPUPOOL_HOST));
        struct child *producer = child_start("producer", NULL);
        bool waits = device == GPUPOOL_HOST || test_variant == ON_IPC;

        SEND(producer, device);
        consume_value(consumer, 1);
        device_capture_begin(test_device, stream);
        child_signal(producer);
        child_finish(producer);
        WAIT_UNTIL(waits ? daemon_client(daemon, getpid()).deferred_bytes == NODE
                         : daemon_stats(daemon, device).channel_bytes == 0);
        launch_and_check(stream, kept, 7);
        assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
        WAIT_UNTIL(daemon_stats(daemon, device).channel_bytes == 0);
        gpupool_consumer_close(consumer);
        WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == 0);
    }
}

TEST_ON(ON_IPC, a_receive_keeps_its_cells_mapped_while_a_blocking_stream_is_captured)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *kept = alloc_on(pool, NODE, NULL);
    gpupool_stream stream = device_stream_create(test_device, DEVICE_STREAM_BLOCKING);
    gpupool_consumer *consumer = open_consumer(pool, NULL);
    struct child *producer = child_start("producer", NULL);

    SEND(producer, test_device);
    consume_value(consumer, 1);
    device_capture_begin(test_device, stream);
    child_signal(producer);
    child_finish(producer);
    WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == NODE);
    assert_receive(consumer, 0, GPUPOOL_E_TIMEOUT);
    launch_and_check(stream, kept, 7);
}

/* The default stream cannot be touched then, not even for an event. */
TEST_ON(ON_GPU, what_is_freed_during_the_capture_of_a_blocking_stream_waits_for_the_next_call)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = device_stream_create(test_device, DEVICE_STREAM_BLOCKING);
    void *kept = alloc_on(pool, MIB, NULL), *freed = alloc_on(pool, NODE, NULL);

    device_capture_begin(test_device, stream);
    assert_ok(gpupool_free(pool, freed));
    assert_status(gpupool_trim(pool), GPUPOOL_E_INVALID);
    assert_error_mentions("CUDA graph");
    WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == NODE);
    launch_and_check(stream, kept, 8);
    alloc_on(pool, MIB, NULL);
    WAIT_UNTIL(next_call_if_ipc(pool) && stats_of(daemon).reserved_bytes == NODE);
}

static void *alloc_ready(gpupool *pool, size_t size, uint32_t flags)
{
    void *memory = NULL;

    assert_ok(gpupool_alloc_ready(pool, test_device, size, flags, &memory));
    return memory;
}

TEST_ON(ON_GPU, a_deferred_free_spoils_no_capture_and_waits_for_every_stream)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new(), other = stream_new();
    char *freed = alloc_ready(pool, 64 * MIB, 0);

    device_fill_async(test_device, freed, 0xdd, MIB, other);
    device_capture_begin(test_device, stream);
    assert_ok(gpupool_free_deferred(pool, freed));
    WAIT_UNTIL(daemon_client(daemon, getpid()).deferred_bytes == 64 * MIB);
    daemon_release(daemon);
    char *early = alloc_ready(pool, 64 * MIB, GPUPOOL_ALLOC_CAPTURING);
    assert_false(overlap(early, 64 * MIB, freed, 64 * MIB));
    launch_and_check(stream, early, 9);

    char *late = alloc_ready(pool, 64 * MIB, 0);
    device_fill(test_device, late, 10, MIB);
    device_sync(test_device);
    assert_filled(late, 10, MIB);
    WAIT_UNTIL(stats_of(daemon).leased_bytes == 128 * MIB && daemon_client(daemon, getpid()).deferred_bytes == 0);
}

TEST_ON(ON_VMM, a_lease_that_a_deferred_free_empties_goes_back_after_a_wait)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *plain = alloc_on(pool, KIB, NULL), *deferred = alloc_on(pool, KIB, NULL);

    assert_ok(gpupool_free(pool, plain));
    assert_ok(gpupool_free_deferred(pool, deferred));
    WAIT_UNTIL(gpupool_synchronize(pool) == GPUPOOL_OK && stats_of(daemon).leased_bytes == 0);
}

static gpupool *pool_in_line;

static void *interrupt_once_in_line(void *daemon)
{
    WAIT_UNTIL(stats_of(daemon).waiting == 1);
    gpupool_interrupt(pool_in_line);
    return NULL;
}

TEST_ON(ON_GPU, an_interrupt_ends_a_wait_in_line_for_memory_that_a_capture_holds_up)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "4M"});
    gpupool *pool = pool_in_line = test_connect(&(gpupool_options){.alloc_timeout_ms = 20000});
    void *memory = alloc_ready(pool, 2 * NODE, 0);
    pthread_t thread;

    assert_ok(gpupool_free_deferred(pool, memory));
    MUST(pthread_create(&thread, NULL, interrupt_once_in_line, daemon) == 0);
    assert_status(gpupool_alloc_ready(pool, test_device, NODE, GPUPOOL_ALLOC_CAPTURING, &memory),
                  GPUPOOL_E_INTERRUPTED);
    pthread_join(thread, NULL);
}

TEST_ON(ON_GPU, deferred_frees_stay_few_and_small)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    for (int i = 0; i < 10000; i++)
        assert_ok(gpupool_free_deferred(pool, alloc_ready(pool, 1, 0)));
    assert_int_equal(stats_of(daemon).peak_reserved_bytes, NODE);
    for (int i = 0; i < 100; i++)
        assert_ok(gpupool_free_deferred(pool, alloc_ready(pool, 4 * MIB, 0)));
    assert_in_range(stats_of(daemon).peak_reserved_bytes, 4 * MIB, 32 * MIB + 2 * NODE);
}
