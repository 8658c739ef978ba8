/* Stream order, graph capture, and the stand-ins for cudaMalloc and cudaFree. */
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
    gpupool_stream pairs[][2] = {{NULL, NULL}, {stream, stream}, {NULL, stream}, {stream, NULL}};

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

TEST_ON(ON_GPU, short_lived_streams_do_not_cost_a_node_each)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);

    for (int i = 0; i < 200; i++) {
        gpupool_stream stream = stream_new();

        alloc_on(pool, 1000, stream);
        assert_ok(gpupool_free_async(pool, alloc_on(pool, 100000, stream), stream));
        device_stream_sync(test_device, stream);
        device_stream_destroy(test_device, stream);
    }
    assert_in_range(stats_of(daemon).driver_allocations, 1, 10);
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

/* Leaves out the looks at the current context, which only read a thread's own variable. */
static uint64_t driver_calls(void)
{
    return fake_calls(getpid(), NULL) - fake_calls(getpid(), "cuCtxGetCurrent");
}

TEST_ON(ON_FAKE, a_pair_on_another_stream_costs_four_queries_and_one_event)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();

    device_make_current(test_device);
    assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    uint64_t calls = driver_calls(), records = fake_calls(getpid(), "cuEventRecord");
    assert_ok(gpupool_free_async(pool, alloc_on(pool, MIB, stream), stream));
    assert_int_equal(fake_calls(getpid(), "cuEventRecord") - records, 1);
    assert_int_equal(driver_calls() - calls, 5);
}

/* ---- Graph capture ---- */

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

TEST_ON(ON_GPU, the_pool_grows_during_a_capture_without_spoiling_it)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream other = stream_new();

    for (int kind = DEVICE_STREAM_BLOCKING; kind <= DEVICE_STREAM_NON_BLOCKING; kind++) {
        gpupool_stream stream = device_stream_create(test_device, (enum device_stream_kind)kind);

        device_capture_begin(test_device, stream);
        assert_ok(gpupool_free(pool, alloc_on(pool, 16 * MIB, NULL)));
        alloc_on(pool, 20 * MIB, NULL);
        alloc_on(pool, 24 * MIB, other);
        launch_and_check(stream, alloc_on(pool, MIB, NULL), 4);
    }
}

TEST_ON(ON_GPU, idle_memory_waits_for_the_end_of_a_capture)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = device_stream_create(test_device, DEVICE_STREAM_BLOCKING);
    void *kept = alloc_on(pool, NODE, NULL), *freed = alloc_on(pool, NODE, NULL);

    device_capture_begin(test_device, stream);
    assert_ok(gpupool_free(pool, freed));
    assert_status(gpupool_trim(pool), GPUPOOL_E_INVALID);
    assert_error_mentions("CUDA graph");
    sleep_ms(40);
    launch_and_check(stream, kept, 5);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == NODE);
}

/* No call tells of a capture on a non-blocking stream, so this is what the manual advises. */
TEST_ON(ON_GPU, after_a_trim_nothing_disturbs_any_capture)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    gpupool_stream stream = stream_new();
    void *kept = alloc_on(pool, NODE, NULL);

    assert_ok(gpupool_free(pool, alloc_on(pool, NODE, NULL)));
    assert_ok(gpupool_trim(pool));
    device_capture_begin(test_device, stream);
    daemon_release(daemon);
    sleep_ms(40);
    launch_and_check(stream, kept, 6);
}

/* ---- The stand-ins. Their context lasts until exit, so they run in children. ---- */

enum {
    CUDA_INVALID_VALUE = 1,
    CUDA_MEMORY_ALLOCATION = 2,
    CUDA_DEVICES_UNAVAILABLE = 46,
    CUDA_NO_DEVICE = 100,
};

static char *cuda_malloc(size_t size)
{
    void *memory = NULL;

    if (gpupool_cuda_malloc(&memory, size) != 0)
        die("gpupool_cuda_malloc: %s", gpupool_last_error());
    return memory;
}

ROLE(busy_on_other_streams)
{
    gpupool_stream first = stream_new(), second = stream_new();

    for (unsigned char value = 1; value < 40; value++) {
        char *scratch = cuda_malloc(MIB);

        device_fill_async(test_device, scratch, 0xdd, MIB, first);
        assert_int_equal(gpupool_cuda_free(scratch), 0);
        char *result = cuda_malloc(MIB);
        device_fill_async(test_device, result, value, MIB, second);
        device_stream_sync(test_device, second);
        device_stream_sync(test_device, first);
        assert_filled(result, value, MIB);
        assert_int_equal(gpupool_cuda_free(result), 0);
    }
}

TEST_ON(ON_GPU, cuda_free_comes_after_non_blocking_streams)
{
    daemon_start(&(struct daemon_options){.max_size = "6M"});
    child_finish(child_start("busy_on_other_streams", NULL));
}

ROLE(looping)
{
    for (int i = 0; i < 500; i++)
        assert_int_equal(gpupool_cuda_free(cuda_malloc(3 * MIB)), 0);
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_GPU, a_loop_of_cuda_frees_stays_small_and_goes_back)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "50ms"});

    child_await(child_start("looping", NULL));
    assert_in_range(stats_of(daemon).peak_reserved_bytes, 3 * MIB, 128 * MIB);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
}

ROLE(resetting)
{
    for (unsigned char value = 1; value <= 3; value++) {
        char *leaked = cuda_malloc(3 * MIB), *freed = cuda_malloc(1000);

        device_fill(test_device, leaked, value, 3 * MIB);
        assert_filled(leaked, value, 3 * MIB);
        assert_int_equal(gpupool_cuda_free(freed), 0);
        device_reset(test_device);
    }
}

TEST_ON(ON_GPU, a_device_reset_frees_everything_and_the_program_goes_on)
{
    daemon_start(&(struct daemon_options){.max_size = "6M"});
    child_finish(child_start("resetting", NULL));
}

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

ROLE(mistaken)
{
    void *memory = &memory;

    assert_int_equal(gpupool_cuda_free(NULL), 0);
    assert_int_equal(gpupool_cuda_free(&memory), CUDA_INVALID_VALUE);
    assert_int_equal(gpupool_cuda_malloc(NULL, 1), CUDA_INVALID_VALUE);
    assert_int_equal(gpupool_cuda_malloc(&memory, 1), CUDA_DEVICES_UNAVAILABLE);
    child_signal(parent);
    child_await(parent);

    assert_int_equal(gpupool_cuda_malloc(&memory, GIB), CUDA_MEMORY_ALLOCATION);
    assert_null(cuda_malloc(0));
    device_make_current(device_count() - 1);
    memory = cuda_malloc(1000);
    assert_int_equal(gpupool_cuda_free((char *)memory + 1), CUDA_INVALID_VALUE);
    assert_int_equal(gpupool_cuda_free(memory), 0);
    assert_int_equal(gpupool_cuda_free(memory), CUDA_INVALID_VALUE);
}

TEST_ON(ON_GPU, the_stand_ins_use_the_current_device_and_cudas_codes)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "8M"});

    daemon_terminate(daemon);
    struct child *child = child_start("mistaken", NULL);
    child_await(child);
    daemon_launch(daemon);
    child_signal(child);
    child_finish(child);
    assert_int_equal(daemon_stats(daemon, device_count() - 1).driver_allocations, 1);
}

ROLE(without_a_gpu)
{
    void *memory;

    assert_int_equal(gpupool_cuda_malloc(&memory, 1), CUDA_NO_DEVICE);
}

TEST(the_stand_ins_never_give_host_memory)
{
    daemon_start(NULL);
    child_finish(child_start("without_a_gpu", &(struct process_options){.env = {"CUDA_VISIBLE_DEVICES="}}));
}
