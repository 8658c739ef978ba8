/* The stand-ins for cudaMalloc and cudaFree. Their context lasts until exit, so they run in children. */
#include "tests/system/pool_helpers.h"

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

ROLE(freeing_behind_work)
{
    for (int device = 0; device < device_count(); device++) {
        gpupool_stream stream = device_stream_create(device, DEVICE_STREAM_NON_BLOCKING);

        device_make_current(device);
        char *result = cuda_malloc(KIB);
        device_make_current(0);
        char *source = cuda_malloc(KIB);
        device_fill(0, source, 0x11, KIB);
        device_copy_async(device, result, source, KIB, stream);
        assert_int_equal(gpupool_cuda_free(source), 0);
        assert_true(device_stream_is_idle(device, stream));
        assert_true(device_is_filled(device, result, 0x11, KIB));
    }
}

TEST_ON(ON_GPU, cuda_free_waits_for_the_work_of_every_gpu)
{
    daemon_start(NULL);
    child_finish(child_start("freeing_behind_work", NULL));
}

ROLE(aligning)
{
    unsigned short seed[3] = {1};

    for (int i = 0; i < 1000; i++) {
        char *memory = cuda_malloc(1 + (size_t)nrand48(seed) % ((size_t)256 << i % 14));

        assert_int_equal((uintptr_t)memory % 512, 0);
        if (nrand48(seed) % 2)
            assert_int_equal(gpupool_cuda_free(memory), 0);
    }
}

TEST_ON(ON_GPU, cuda_malloc_aligns_to_512_bytes)
{
    daemon_start(NULL);
    child_finish(child_start("aligning", NULL));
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
    struct child *child = child_start("looping", NULL);

    child_await(child);
    assert_in_range(stats_of(daemon).peak_reserved_bytes, 3 * MIB, 4 * MIB);
    if (test_variant == ON_IPC)
        WAIT_UNTIL(daemon_client(daemon, child->pid).deferred_bytes == 4 * MIB);
    else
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
