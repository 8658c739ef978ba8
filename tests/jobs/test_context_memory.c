/* Memory that belongs to a context: cuMemAlloc and its kin, and arrays. */
#include "tests/jobs/worker.h"

TEST_IN_JOB(plain_pitched_and_managed_memory_count_as_the_driver_rounds_them, "")
{
    static const size_t sizes[] = {1, 512, 513, MIB, MIB + 1, 2 * MIB, 7 * MIB + 3, 300 * MIB};

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        CUdeviceptr taken[3] = {must_allocate(sizes[i])};
        size_t pitch;

        assert_counted(fake_bytes_in_use(0));
        CU_MUST(CU(cuMemAllocManaged)(&taken[1], sizes[i], CU_MEM_ATTACH_GLOBAL));
        assert_counted(fake_bytes_in_use(0));
        CU_MUST(CU(cuMemAllocPitch)(&taken[2], &pitch, sizes[i] / 100 + 1, 100, 4));
        assert_true(fake_bytes_in_use(0) >= 3 * sizes[i]);
        for (size_t k = 0; k < ARRAY_SIZE(taken); k++) {
            assert_counted(fake_bytes_in_use(0));
            CU_MUST(k == 0 ? CU(cuMemFreeAsync)(taken[k], NULL) : CU(cuMemFree)(taken[k]));
        }
        assert_counted(0);
    }
}

TEST_IN_JOB(arrays_and_mipmaps_count_by_their_shape, "")
{
    static const CUDA_ARRAY3D_DESCRIPTOR shapes[] = {
        {1000, 0, 0, CU_AD_FORMAT_UNSIGNED_INT8, 1},
        {1920, 1080, 0, CU_AD_FORMAT_HALF, 4},
        {100, 60, 33, CU_AD_FORMAT_FLOAT, 2},
        {3, 2, 500, CU_AD_FORMAT_SIGNED_INT16, 1},
        {4096, 0, 9, CU_AD_FORMAT_SIGNED_INT32, 4, CUDA_ARRAY3D_LAYERED},
        {128, 128, 6, CU_AD_FORMAT_UNSIGNED_INT16, 2, CUDA_ARRAY3D_CUBEMAP},
        {512, 512, 0, CU_AD_FORMAT_FLOAT, 4, CUDA_ARRAY3D_SPARSE},
        {512, 512, 0, CU_AD_FORMAT_FLOAT, 4, CUDA_ARRAY3D_DEFERRED_MAPPING},
    };
    static const unsigned levels[] = {0, 1, 3, 1000};
    CUmipmappedArray mipmap;
    CUarray array;

    for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
        CU_MUST(CU(cuArray3DCreate)(&array, &shapes[i]));
        for (size_t k = 0; k < ARRAY_SIZE(levels); k++) {
            CU_MUST(CU(cuMipmappedArrayCreate)(&mipmap, &shapes[i], levels[k]));
            assert_counted(fake_bytes_in_use(0));
            CU_MUST(CU(cuMipmappedArrayDestroy)(mipmap));
        }
        CU_MUST(CU(cuArrayDestroy)(array));
        assert_counted(0);
    }
    CU_MUST(CU(cuArrayCreate)(&array, &(CUDA_ARRAY_DESCRIPTOR){1024, 1024, CU_AD_FORMAT_FLOAT, 2}));
    assert_counted(8 * MIB);
}

TEST_IN_JOB(every_way_to_allocate_is_refused_beyond_the_limit, "--max-size 64MiB --wait forever")
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {4096, 4096, 0, CU_AD_FORMAT_FLOAT, 1};
    CUmemAllocationProp properties = memory_on(0);
    CUmemGenericAllocationHandle handle;
    CUmipmappedArray mipmap;
    CUdeviceptr address;
    CUarray array;
    size_t pitch;

    must_allocate(2 * MIB);
    assert_out_of_memory(CU(cuMemAlloc)(&address, 64 * MIB));
    assert_out_of_memory(CU(cuMemAllocManaged)(&address, 64 * MIB, CU_MEM_ATTACH_GLOBAL));
    assert_out_of_memory(CU(cuMemAllocPitch)(&address, &pitch, MIB, 64, 4));
    assert_out_of_memory(CU(cuArrayCreate)(&array, &(CUDA_ARRAY_DESCRIPTOR){4096, 4096, CU_AD_FORMAT_FLOAT, 1}));
    assert_out_of_memory(CU(cuArray3DCreate)(&array, &shape));
    assert_out_of_memory(CU(cuMipmappedArrayCreate)(&mipmap, &shape, 2));
    assert_out_of_memory(CU(cuMemCreate)(&handle, 64 * MIB, &properties, 0));
    assert_out_of_memory(CU(cuMemAllocAsync)(&address, 64 * MIB, NULL));
    assert_out_of_memory(CU(cuMemAllocFromPoolAsync)(&address, 64 * MIB, pool_on(0, 0), NULL));
    assert_counted(2 * MIB);
    assert_int_equal(own_figures(0).refusals, 9);
    assert_int_equal(own_figures(0).peak, 2 * MIB);
}

TEST_IN_JOB(wrong_arguments_get_the_drivers_error_and_count_for_nothing, "--max-size 64MiB")
{
    CUdeviceptr kept = must_allocate(2 * MIB), address;
    CUmemAllocationProp properties = memory_on(0), elsewhere = memory_on(7);
    CUmemGenericAllocationHandle handle;
    CUarray array;
    size_t pitch;

    CUresult results[] = {
        CU(cuMemAlloc)(NULL, MIB),
        CU(cuMemAlloc)(&address, 0),
        CU(cuMemAllocManaged)(&address, MIB, 0),
        CU(cuMemAllocPitch)(&address, NULL, 100, 100, 4),
        CU(cuMemAllocPitch)(&address, &pitch, 100, 100, 3),
        CU(cuArrayCreate)(&array, NULL),
        CU(cuArray3DCreate)(&array, &(CUDA_ARRAY3D_DESCRIPTOR){100, 100, 0, CU_AD_FORMAT_FLOAT, 3}),
        CU(cuMipmappedArrayCreate)(NULL, &(CUDA_ARRAY3D_DESCRIPTOR){100, 100, 0, CU_AD_FORMAT_FLOAT, 1}, 2),
        CU(cuMemCreate)(&handle, 2 * MIB + 1, &properties, 0),
        CU(cuMemCreate)(&handle, 2 * MIB, NULL, 0),
        CU(cuMemAllocAsync)(NULL, MIB, NULL),
        CU(cuMemAllocFromPoolAsync)(&address, MIB, NULL, NULL),
        CU(cuMemPoolDestroy)(NULL),
        CU(cuMemFree)(kept + 512),
        CU(cuMemFreeAsync)(kept + 512, NULL),
    };
    for (size_t i = 0; i < ARRAY_SIZE(results); i++)
        assert_int_equal(results[i], CUDA_ERROR_INVALID_VALUE);
    assert_int_not_equal(CU(cuMemCreate)(&handle, 2 * MIB, &elsewhere, 0), CUDA_SUCCESS);
    assert_out_of_memory(CU(cuMemAlloc)(&address, SIZE_MAX));
    assert_out_of_memory(CU(cuMemAllocAsync)(&address, SIZE_MAX, NULL));
    assert_out_of_memory(CU(cuMemAllocPitch)(&address, &pitch, SIZE_MAX / 3, 1 << 20, 4));
    CU_MUST(CU(cuMemFree)(0));
    device_make_current(DEVICE_HOST);
    assert_int_equal(CU(cuMemAlloc)(&address, MIB), CUDA_ERROR_INVALID_CONTEXT);
    assert_int_equal(CU(cuMemFree)(kept), CUDA_ERROR_INVALID_CONTEXT);
    assert_counted(2 * MIB);
    assert_int_equal(own_figures(0).peak, 2 * MIB);
}

/* The call fails once, which changes nothing, and is then made again. */
#define FAIL_THEN_DO(name, arguments, bytes_after)                                                                     \
    do {                                                                                                               \
        uint64_t before = fake_bytes_in_use(0);                                                                        \
        fake_inject((struct fakecuda_fault){.call = #name, .nth = 1, .error = CUDA_ERROR_UNKNOWN});                    \
        assert_int_equal(CU(name) arguments, CUDA_ERROR_UNKNOWN);                                                      \
        assert_counted(before);                                                                                        \
        CU_MUST(CU(name) arguments);                                                                                   \
        assert_counted(bytes_after);                                                                                   \
    } while (0)

TEST_IN_JOB(a_call_that_the_driver_fails_changes_no_count, "")
{
    CUmemAllocationProp properties = memory_on(0);
    CUmemGenericAllocationHandle handle;
    CUmemoryPool pool = pool_on(0, 0);
    CUdeviceptr address;
    CUarray array;

    FAIL_THEN_DO(cuMemAlloc, (&address, MIB), MIB);
    FAIL_THEN_DO(cuMemFree, (address), 0);
    FAIL_THEN_DO(cuArrayCreate, (&array, &(CUDA_ARRAY_DESCRIPTOR){1024, 0, CU_AD_FORMAT_FLOAT, 1}), 4096);
    FAIL_THEN_DO(cuArrayDestroy, (array), 0);
    CU_MUST(CU(cuMemAddressReserve)(&address, 2 * MIB, 0, 0, 0));
    FAIL_THEN_DO(cuMemCreate, (&handle, 2 * MIB, &properties, 0), 2 * MIB);
    FAIL_THEN_DO(cuMemMap, (address, 2 * MIB, 0, handle, 0), 2 * MIB);
    FAIL_THEN_DO(cuMemRelease, (handle), 2 * MIB);
    FAIL_THEN_DO(cuMemUnmap, (address, 2 * MIB), 0);
    FAIL_THEN_DO(cuMemAllocFromPoolAsync, (&address, MIB, pool, NULL), CHUNK);
    FAIL_THEN_DO(cuMemFreeAsync, (address, NULL), CHUNK);
    FAIL_THEN_DO(cuMemPoolDestroy, (pool), 0);
    must_allocate(MIB);
    FAIL_THEN_DO(cuDevicePrimaryCtxReset, (0), 0);
}

/* ---- The end of a context ---- */

static void take_6_mib_in_context(void)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {512, 512, 0, CU_AD_FORMAT_FLOAT, 1};
    CUmipmappedArray mipmap;
    CUdeviceptr address;
    CUarray array;
    size_t pitch;

    must_allocate(2 * MIB);
    CU_MUST(CU(cuMemAllocManaged)(&address, MIB, CU_MEM_ATTACH_GLOBAL));
    CU_MUST(CU(cuMemAllocPitch)(&address, &pitch, KIB, KIB, 4));
    CU_MUST(CU(cuArray3DCreate)(&array, &shape));
    CU_MUST(CU(cuMipmappedArrayCreate)(&mipmap, &shape, 1));
}

TEST_IN_JOB(a_destroyed_context_returns_its_own_memory_and_no_other, "")
{
    static const char *const endings[] = {"cuCtxDestroy", "cuCtxDestroy_v2", "cuCtxDetach"};
    CUmemAllocationProp properties = memory_on(0);
    uint64_t lasting = 6 * MIB;

    take_6_mib_in_context();
    for (size_t i = 0; i < ARRAY_SIZE(endings); i++) {
        CUcontext context = device_context_create(0);
        CUmemGenericAllocationHandle handle;
        CUdeviceptr address;

        take_6_mib_in_context();
        CU_MUST(CU(cuMemCreate)(&handle, 2 * MIB, &properties, 0));
        CU_MUST(CU(cuMemAllocAsync)(&address, CHUNK, NULL));
        lasting += 2 * MIB + CHUNK;
        assert_counted(lasting + 6 * MIB);
        CU_MUST(CU_AS(cuCtxDestroy, endings[i])(context));
        assert_counted(lasting);
    }
}

TEST_IN_JOB(a_context_ends_only_with_its_last_user, "")
{
    CUresult (*attach)(CUcontext *, unsigned) = device_driver_symbol("cuCtxAttach");
    CUcontext context = device_context_create(0);

    take_6_mib_in_context();
    CU_MUST(attach(&context, 0));
    CU_MUST(CU_AS(cuCtxDestroy, "cuCtxDetach")(context));
    assert_counted(6 * MIB);
    CU_MUST(CU_AS(cuCtxDestroy, "cuCtxDetach")(context));
    assert_counted(0);
}

TEST_IN_JOB(a_primary_context_ends_at_its_last_release_or_a_reset, "")
{
    static const char *const releases[] = {"cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxRelease_v2"};
    static const char *const resets[] = {"cuDevicePrimaryCtxReset", "cuDevicePrimaryCtxReset_v2"};
    CUcontext context;

    take_6_mib_in_context();
    for (size_t i = 0; i < 2; i++) {
        CU_MUST(CU(cuDevicePrimaryCtxRetain)(&context, 1));
        CU_MUST(CU(cuDevicePrimaryCtxRetain)(&context, 1));
        CU_MUST(CU(cuCtxSetCurrent)(context));
        take_6_mib_in_context();
        CU_MUST(CU_AS(cuDevicePrimaryCtxRelease, releases[i])(1));
        assert_counted_on(1, 6 * MIB);
        CU_MUST(CU_AS(cuDevicePrimaryCtxRelease, releases[i])(1));
        assert_counted_on(1, 0);
    }
    for (size_t i = 0; i < 2; i++) {
        CU_MUST(CU(cuDevicePrimaryCtxRetain)(&context, 1));
        CU_MUST(CU(cuCtxSetCurrent)(context));
        take_6_mib_in_context();
        CU_MUST(CU_AS(cuDevicePrimaryCtxReset, resets[i])(1));
        assert_counted_on(1, 0);
    }
    assert_counted(6 * MIB);
}

/* ---- Two GPUs ---- */

TEST_IN_JOB(each_gpu_has_the_whole_limit, "--max-size 64MiB")
{
    CUdeviceptr first = must_allocate(64 * MIB), address;

    device_make_current(1);
    must_allocate(64 * MIB);
    CU_MUST(CU(cuMemFree)(first));
    assert_out_of_memory(CU(cuMemAlloc)(&address, 1));
    assert_counted_on(0, 0);
    assert_counted_on(1, 64 * MIB);
}

JOB_TEST(processes_that_number_the_gpus_differently_share_each_gpus_limit)
{
    machine_start(NULL);
    struct job job = job_run("--max-size 64MiB");
    struct child *swapped = job_spawn(&job, "worker", "CUDA_VISIBLE_DEVICES=1,0");
    struct child *alone = job_spawn(&job, "worker", "CUDA_VISIBLE_DEVICES=1");

    assert_true(worker_answer(swapped) && worker_answer(alone));
    worker_holding(&job, 60 * MIB);
    assert_gets(swapped, 40 * MIB);
    assert_gets_exactly(alone, 24 * MIB);
    assert_int_equal(job_figures(&job, 0).used, 60 * MIB);
    assert_int_equal(job_figures(&job, 1).used, 64 * MIB);
    assert_int_equal(fake_bytes_in_use(1), 64 * MIB);
}
