/* Stream-ordered allocations, which count for what their pool has taken from the driver. */
#include <dlfcn.h>
#include <pthread.h>

#include "tests/jobs/fixture.h"

#define KEEP_ALL UINT64_MAX

static CUdeviceptr allocate_from(CUmemoryPool pool, size_t size)
{
    CUdeviceptr address = 0;

    CU_MUST(CU(cuMemAllocFromPoolAsync)(&address, size, pool, NULL));
    return address;
}

static void free_and_wait(CUdeviceptr address)
{
    CU_MUST(CU(cuMemFreeAsync)(address, NULL));
    CU_MUST(CU(cuStreamSynchronize)(NULL));
}

TEST_IN_JOB(a_pool_counts_as_it_grows_and_shrinks, "")
{
    CUdeviceptr small, large;

    CU_MUST(CU(cuMemAllocAsync)(&small, 1, NULL));
    assert_counted(CHUNK);
    CU_MUST(CU(cuMemAllocAsync)(&large, 2 * CHUNK, NULL));
    assert_counted(3 * CHUNK);
    CU_MUST(CU(cuMemFree)(large));
    CU_MUST(CU(cuCtxSynchronize)());
    await_counted(CHUNK);
    free_and_wait(small);
    await_counted(0);
    assert_int_equal(own_figures(0).peak, 3 * CHUNK);
}

TEST_IN_JOB(what_a_threshold_keeps_counts_until_a_trim, "")
{
    CUmemoryPool pool = pool_on(0, 2 * CHUNK);

    CU_MUST(CU(cuDeviceSetMemPool)(0, pool));
    CUdeviceptr address;
    CU_MUST(CU(cuMemAllocAsync)(&address, 4 * CHUNK, NULL));
    free_and_wait(address);
    await_counted(2 * CHUNK);
    CU_MUST(CU(cuMemPoolTrimTo)(pool, CHUNK));
    assert_counted(CHUNK);
    CU_MUST(CU(cuMemPoolDestroy)(pool));
    assert_counted(0);
}

TEST_IN_JOB(a_pools_spare_memory_gives_way_to_any_allocation, "--max-size 128MiB")
{
    CUmemoryPool first = pool_on(0, KEEP_ALL), second = pool_on(0, KEEP_ALL);

    free_and_wait(allocate_from(first, 128 * MIB));
    free_and_wait(allocate_from(first, 128 * MIB));
    free_and_wait(allocate_from(second, 96 * MIB));
    free_and_wait(allocate_from(second, 128 * MIB));
    must_allocate(128 * MIB);
    assert_counted(128 * MIB);
    assert_int_equal(own_figures(0).peak, 128 * MIB);
}

TEST_IN_JOB(a_destroyed_pool_counts_until_its_last_allocation_is_freed, "")
{
    CUmemoryPool pool = pool_on(0, 0);
    CUdeviceptr first = allocate_from(pool, MIB), second = allocate_from(pool, MIB);

    CU_MUST(CU(cuMemPoolDestroy)(pool));
    assert_counted(CHUNK);
    allocate_from(pool_on(0, 0), MIB); /* which may have the same handle */
    free_and_wait(first);
    assert_counted(2 * CHUNK);
    free_and_wait(second);
    assert_counted(CHUNK);
}

TEST_IN_JOB(a_pool_on_the_host_does_not_count, "--max-size 2MiB")
{
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = (CUmemLocationType)3};
    CUmemoryPool pool;

    CU_MUST(CU(cuMemPoolCreate)(&pool, &properties));
    CUdeviceptr address = allocate_from(pool, 8 * MIB);
    assert_counted(0);
    free_and_wait(address);
    CU_MUST(CU(cuMemPoolDestroy)(pool));
}

TEST_IN_JOB(an_allocation_counts_for_the_gpu_of_its_stream_or_pool, "")
{
    CUstream stream = device_stream_create(1, DEVICE_STREAM_NON_BLOCKING);
    void *context = device_current_context();
    CUmemoryPool by_default;
    CUdeviceptr address;

    CU_MUST(CU(cuMemAllocAsync)(&address, CHUNK, stream));
    assert_ptr_equal(device_current_context(), context);
    CU_MUST(CU(cuDeviceGetDefaultMemPool)(&by_default, 1));
    allocate_from(by_default, CHUNK);
    allocate_from(pool_on(1, 0), CHUNK);
    assert_counted_on(0, 0);
    assert_counted_on(1, 3 * CHUNK);
}

TEST_IN_JOB(the_per_thread_forms_count_and_keep_their_stream, "")
{
    CUdeviceptr first, second;
    CUgraph graph;

    CU_MUST(CU_AS(cuMemAllocAsync, "cuMemAllocAsync_ptsz")(&first, CHUNK, NULL));
    CU_MUST(CU_AS(cuMemAllocFromPoolAsync, "cuMemAllocFromPoolAsync_ptsz")(&second, CHUNK, pool_on(0, 0), NULL));
    assert_counted(2 * CHUNK);
    CU_MUST(CU_AS(cuMemFreeAsync, "cuMemFreeAsync_ptsz")(first, NULL));
    CU_MUST(CU_AS(cuMemFreeAsync, "cuMemFreeAsync_ptsz")(second, NULL));
    CU_MUST(CU(cuStreamSynchronize)(CU_STREAM_PER_THREAD));
    await_counted(0);

    CU_MUST(CU(cuStreamBeginCapture)(CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CU_MUST(CU_AS(cuMemAllocAsync, "cuMemAllocAsync_ptsz")(&first, CHUNK, NULL));
    CU_MUST(CU_AS(cuMemFreeAsync, "cuMemFreeAsync_ptsz")(first, NULL));
    CU_MUST(CU(cuStreamEndCapture)(CU_STREAM_PER_THREAD, &graph));
    assert_int_equal(fake_bytes_in_use(0), 0);
    assert_int_equal(own_figures(0).used, CHUNK);
}

TEST_IN_JOB(a_pool_that_would_outgrow_the_limit_is_refused_every_time, "--max-size 100MiB")
{
    CUmemoryPool pool = pool_on(0, KEEP_ALL);
    CUdeviceptr address;

    for (int i = 0; i < 3; i++)
        assert_out_of_memory(CU(cuMemAllocFromPoolAsync)(&address, 98 * MIB, pool, NULL));
    must_allocate(2 * MIB);
    CU_MUST(CU(cuStreamSynchronize)(NULL));
    await_counted(2 * MIB);
    allocate_from(pool, 96 * MIB);
    assert_counted(98 * MIB);
}

TEST_IN_JOB(a_pool_that_has_shrunk_is_not_taken_to_have_room, "--max-size 128MiB")
{
    static const uint64_t thresholds[] = {0, KEEP_ALL};
    CUdeviceptr address;

    for (size_t i = 0; i < ARRAY_SIZE(thresholds); i++) {
        CUmemoryPool pool = pool_on(0, thresholds[i]);

        free_and_wait(allocate_from(pool, 96 * MIB));
        uint64_t n_calls = fake_calls(FAKECUDA_SELF, "cuMemAllocFromPoolAsync");
        assert_out_of_memory(CU(cuMemAllocFromPoolAsync)(&address, 192 * MIB, pool, NULL));
        assert_int_equal(fake_calls(FAKECUDA_SELF, "cuMemAllocFromPoolAsync"), n_calls);
    }
}

__attribute__((visibility("default"))) void while_module_loads(void);

/* It waits for the background thread, which must get on without the loader. */
void while_module_loads(void)
{
    CUdeviceptr address;

    CU_MUST(CU(cuMemGetInfo)(&(size_t){0}, &(size_t){0}));
    CUmemoryPool pool = pool_on(0, 0);
    WAIT_UNTIL(fake_calls(FAKECUDA_SELF, "cuMemPoolGetAttribute") > 0);
    CU_MUST(CU(cuMemAllocFromPoolAsync)(&address, CHUNK, pool, NULL));
    free_and_wait(address);
    await_counted(0);
}

TEST_IN_JOB(a_librarys_constructor_can_use_the_first_pool, "")
{
    assert_non_null(dlopen(MODULE_PATH, RTLD_NOW));
    assert_int_equal(own_figures(0).peak, CHUNK);
}

static pthread_barrier_t together;

static void *allocate_a_quarter(void *pool)
{
    device_make_current(0);
    for (unsigned round = 0; round < 20; round++) {
        pthread_barrier_wait(&together);
        CUdeviceptr address = allocate_from(pool, 2 * CHUNK);
        pthread_barrier_wait(&together);
        free_and_wait(address);
    }
    return NULL;
}

TEST_IN_JOB(threads_that_grow_a_pool_together_get_the_whole_limit, "--max-size 256MiB")
{
    CUmemoryPool pool = pool_on(0, 0);
    pthread_t threads[4];

    /* So the others allocate while the first asks how large the pool has become. */
    fake_inject((struct fakecuda_fault){.call = "cuMemPoolGetAttribute", .delay_ms = 1});
    pthread_barrier_init(&together, NULL, ARRAY_SIZE(threads));
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        MUST(pthread_create(&threads[i], NULL, allocate_a_quarter, pool) == 0);
    for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
        pthread_join(threads[i], NULL);
    await_counted(0);
    assert_int_equal(own_figures(0).peak, 256 * MIB);
}

#if CUDA_VERSION >= 12020
TEST_IN_JOB(a_pool_at_its_own_maximum_waits_for_nobody, "--wait forever")
{
    CUmemPoolProps properties = {
        .allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = memory_on(0).location, .maxSize = CHUNK};
    CUdeviceptr address;
    CUmemoryPool pool;

    CU_MUST(CU(cuMemPoolCreate)(&pool, &properties));
    allocate_from(pool, CHUNK);
    assert_out_of_memory(CU(cuMemAllocFromPoolAsync)(&address, MIB, pool, NULL));
    assert_counted(CHUNK);
    assert_int_equal(own_figures(0).refusals, 0);
}
#endif

/* The driver has made this allocation, and only its whole chunk turns out to be too much. */
TEST_IN_JOB(an_allocation_that_is_undone_leaves_no_pointer_to_free, "--max-size 16MiB")
{
    CUdeviceptr address = 0;

    assert_out_of_memory(CU(cuMemAllocAsync)(&address, MIB, NULL));
    assert_int_equal(address, 0);
}
