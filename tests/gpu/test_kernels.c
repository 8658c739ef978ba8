/* The library's ordering promises, against kernels that are slow on purpose. */
#include "tests/gpu/kernels.h"
#include "tests/gpu/runtime.h"
#include "tests/support/harness.h"

enum {
    SIZE = 64 << 10,
    SLOW_MS = 50,
    CELLS = 2,
    FRAMES = 12,
};

static gpupool *connect_with_kernels(void)
{
    device_make_current(0);
    kernels_load();
    return test_connect(NULL);
}

static void *stream_new(void)
{
    return device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
}

static void fill_slowly(void *to, unsigned char value, void *stream)
{
    CU_MUST(kernel_fill((CUdeviceptr)to, SIZE, value, SLOW_MS, stream));
}

TEST_ON(ON_GPU, a_range_freed_under_a_running_kernel_is_not_given_to_another_stream)
{
    daemon_start(NULL);
    gpupool *pool = connect_with_kernels();
    void *slow = stream_new(), *fast = stream_new();

    for (unsigned char round = 1; round <= 4; round++) {
        void *first = NULL, *second = NULL;
        assert_ok(gpupool_alloc_async(pool, 0, SIZE, slow, &first));
        fill_slowly(first, 0xee, slow);
        assert_ok(gpupool_free_async(pool, first, slow));
        assert_ok(gpupool_alloc_async(pool, 0, SIZE, fast, &second));
        CU_MUST(kernel_fill((CUdeviceptr)second, SIZE, round, 0, fast));
        device_stream_sync(0, fast);
        device_sync(0);
        assert_filled(second, round, SIZE);
        assert_ok(gpupool_free_async(pool, second, fast));
    }
}

ROLE(incrementer)
{
    gpupool *pool = connect_with_kernels();
    gpupool_ticket ticket;
    void *memory = NULL;

    child_signal(parent);
    RECEIVE(parent, ticket);
    assert_ok(gpupool_open(pool, &ticket, &memory, NULL));
    CU_MUST(kernel_add((CUdeviceptr)memory, (CUdeviceptr)memory, SIZE, 1, SLOW_MS, NULL));
    assert_ok(gpupool_free(pool, memory));
    gpupool_disconnect(pool);
}

TEST_ON(ON_GPU, kernels_of_two_processes_take_turns_on_a_ticket)
{
    daemon_start(NULL);
    struct child *incrementer = child_start("incrementer", NULL);
    gpupool *pool = connect_with_kernels();
    gpupool_share_options options = {.struct_size = sizeof(options), .stream = stream_new()};
    void *memory = test_alloc(pool, SIZE, 0);
    gpupool_ticket ticket;

    child_await(incrementer);
    fill_slowly(memory, 41, options.stream);
    assert_ok(gpupool_share(pool, memory, &options, &ticket));
    SEND(incrementer, ticket);
    child_finish(incrementer);
    assert_filled(memory, 42, SIZE);
}

ROLE(runaway)
{
    gpupool *pool = connect_with_kernels();

    CU_MUST(kernel_count((CUdeviceptr)test_alloc(pool, 2 * MIB, 0), PATIENCE_MS, NULL));
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_GPU, a_killed_clients_kernel_cannot_write_to_the_next_clients_memory)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS});
    struct child *runaway = child_start("runaway", NULL);

    device_make_current(0);
    child_await(runaway);
    MUST(kill(runaway->pid, SIGKILL) == 0);
    void *memory = test_alloc(pool, 2 * MIB, 0x77);
    child_kill(runaway);
    sleep_ms(SLOW_MS);
    assert_filled(memory, 0x77, 2 * MIB);
}

static void *weights_of(gpupool_bundle *bundle)
{
    gpupool_block block;

    assert_ok(gpupool_bundle_find(bundle, "weights", &block));
    return block.data;
}

ROLE(scribbler)
{
    gpupool *pool = connect_with_kernels();
    gpupool_bundle *bundle = NULL;

    assert_ok(gpupool_bundle_open(pool, "model", NULL, &bundle));
    fill_slowly(weights_of(bundle), 0xee, NULL);
    assert_int_not_equal(CU(cuCtxSynchronize)(), CUDA_SUCCESS);
    gpupool_disconnect(pool);
}

TEST_ON(ON_GPU, a_commit_waits_for_its_kernel_and_later_kernels_can_only_read)
{
    daemon_start(NULL);
    gpupool *pool = connect_with_kernels();
    gpupool_block_spec spec = {.tag = "weights", .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {SIZE}};
    gpupool_bundle *bundle = NULL;
    void *stream = stream_new(), *result = test_alloc(pool, SIZE, 0);

    assert_ok(gpupool_bundle_create(pool, "model", 0, &spec, 1, NULL, &bundle));
    fill_slowly(weights_of(bundle), 7, stream);
    assert_ok(gpupool_bundle_commit(bundle, stream));
    assert_filled(weights_of(bundle), 7, SIZE);
    if (test_variant == ON_VMM) /* IPC has no read-only */
        child_finish(child_start("scribbler", NULL));
    CU_MUST(kernel_add((CUdeviceptr)result, (CUdeviceptr)weights_of(bundle), SIZE, 1, 0, stream));
    device_stream_sync(0, stream);
    assert_filled(result, 8, SIZE);
    assert_ok(gpupool_bundle_remove(pool, "model"));
}

ROLE(camera)
{
    gpupool *pool = connect_with_kernels();
    gpupool_channel_options options = {.struct_size = sizeof(options), .min_consumers = 1};
    gpupool_producer *producer = NULL;
    void *stream = stream_new();

    assert_ok(gpupool_producer_open(pool, "frames", 0, SIZE, CELLS, &options, &producer));
    for (unsigned frame = 1; frame <= FRAMES; frame++) {
        gpupool_cell cell;
        assert_ok(gpupool_acquire(producer, PATIENCE_MS, &cell));
        CU_MUST(kernel_fill((CUdeviceptr)cell.data, SIZE, frame, frame <= FRAMES / 2 ? SLOW_MS : 0, stream));
        assert_ok(gpupool_send_async(producer, &cell, stream));
    }
    assert_ok(gpupool_producer_finish(producer, PATIENCE_MS));
    gpupool_disconnect(pool);
}

/* First the writing kernel is the slow one, then the reading kernel. */
TEST_ON(ON_GPU, a_cell_changes_hands_only_when_its_kernel_has_finished)
{
    daemon_start(NULL);
    struct child *camera = child_start("camera", NULL);
    gpupool *pool = connect_with_kernels();
    gpupool_consumer *consumer = NULL;
    char *copies = test_alloc(pool, FRAMES * SIZE, 0);
    void *stream = stream_new();

    assert_ok(gpupool_consumer_open(pool, "frames", NULL, &consumer));
    for (size_t i = 0; i < FRAMES; i++) {
        gpupool_cell cell;
        assert_ok(gpupool_receive(consumer, PATIENCE_MS, &cell));
        CU_MUST(kernel_add((CUdeviceptr)(copies + i * SIZE), (CUdeviceptr)cell.data, SIZE, 0,
                           i < FRAMES / 2 ? 0 : SLOW_MS, stream));
        assert_ok(gpupool_release_async(consumer, &cell, stream));
    }
    device_stream_sync(0, stream);
    for (size_t i = 0; i < FRAMES; i++)
        assert_filled(copies + i * SIZE, i + 1, SIZE);
    child_finish(camera);
}

TEST_ON(ON_IPC, a_plain_runtime_program_opens_our_handle)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *before = test_alloc(pool, SIZE, 1), *memory = test_alloc(pool, SIZE, 41), *after = test_alloc(pool, SIZE, 2);
    gpupool_ipc_info info;

    assert_ok(gpupool_ipc_handle(pool, memory, &info));
    struct program_result result = runtime_open(info.handle, info.offset, info.size, 41);
    assert_string_equal(result.output, "");
    assert_int_equal(result.status, 0);
    assert_filled(before, 1, SIZE);
    assert_filled(memory, 42, SIZE);
    assert_filled(after, 2, SIZE);
}

TEST_ON(ON_GPU, a_runtime_program_moves_over_by_search_and_replace)
{
    if (device_is_fake())
        skip_because("NVIDIA's runtime cannot start on the fake driver");
    if (access(program_path("runtime-replace").chars, X_OK) != 0)
        skip_because("the build found no nvcc");
    struct daemon *daemon = daemon_start(NULL);
    struct program_result result = program_run(NULL, "runtime-replace", NULL);

    assert_string_equal(result.output, "");
    assert_int_equal(result.status, 0);
    assert_true(daemon_stats(daemon, 0).driver_allocations > 0);
}
