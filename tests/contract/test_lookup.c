/* How programs find the driver's calls. */
#include "tests/contract/contract.h"

#define LEGACY CU_GET_PROC_ADDRESS_LEGACY_STREAM
#define PER_THREAD CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM

typedef CUresult old_look_up(const char *name, void **out, int version, cuuint64_t flags);

CLAUSE(a_look_up_gives_the_abi_that_its_version_names)
{
    __typeof__(&cuMemAlloc) allocate = look_up("cuMemAlloc", 3020, LEGACY);

    assert_ptr_equal(look_up("cuMemAlloc", 12000, LEGACY), allocate);
    assert_ptr_not_equal(look_up("cuMemAlloc", 2000, LEGACY), allocate);
    CU_MUST(allocate(&item->address, item->size));
    CU_MUST(memory_fill(item));
    CU_MUST(ipc_free(item));
}

TEST_ON(ON_GPU, the_look_up_finds_itself_with_four_parameters_or_five_before_init)
{
    old_look_up *with_four = (old_look_up *)look_up("cuGetProcAddress", 11030, LEGACY);
    __typeof__(&cuGetProcAddress) with_five = look_up("cuGetProcAddress", 12000, LEGACY);
    CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    void *first = NULL, *second = NULL;

    CU_MUST(with_four("cuMemFree", &first, 3020, LEGACY));
    CU_MUST(with_five("cuMemFree", &second, 3020, LEGACY, &status));
    assert_int_equal(status, CU_GET_PROC_ADDRESS_SUCCESS);
    assert_non_null(first);
    assert_ptr_equal(first, second);
}

static CUdriverProcAddressQueryResult why_not_found(const char *name, int version)
{
    CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SUCCESS;
    void *call = &status;

    CU_MUST(CU(cuGetProcAddress)(name, &call, version, LEGACY, &status));
    assert_null(call);
    return status;
}

CLAUSE(a_look_up_that_finds_nothing_succeeds_and_says_why)
{
    assert_int_equal(why_not_found("malloc", 12000), CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    assert_int_equal(why_not_found("cuMemAllocAsync", 11010), CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
}

CLAUSE(only_a_call_with_a_stream_has_a_per_thread_form)
{
    assert_ptr_equal(look_up("cuMemAlloc", 3020, PER_THREAD), look_up("cuMemAlloc", 3020, LEGACY));
    assert_ptr_not_equal(look_up("cuMemAllocAsync", 11020, PER_THREAD), look_up("cuMemAllocAsync", 11020, LEGACY));
}

CLAUSE(in_a_per_thread_form_no_stream_means_the_threads_own)
{
    __typeof__(&cuStreamIsCapturing) is_capturing = look_up("cuStreamIsCapturing", 10000, PER_THREAD);
    __typeof__(&cuMemAllocAsync) allocate = look_up("cuMemAllocAsync", 11020, PER_THREAD);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;

    device_capture_begin(0, CU_STREAM_PER_THREAD);
    CU_MUST(is_capturing(NULL, &status));
    assert_int_equal(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    CU_MUST(allocate(&item->address, item->size, NULL));
    device_graph_destroy(0, graph_of_capture(CU_STREAM_PER_THREAD));
    assert_int_equal(pool_reserved(pool_current()), 0);
}

static bool is_known(CUdeviceptr address)
{
    unsigned type = 0;

    return CU(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS;
}

CLAUSE(the_reset_that_the_runtime_asks_for_frees_memory)
{
    __typeof__(&cuDevicePrimaryCtxReset) reset = look_up("cuDevicePrimaryCtxReset", 7000, LEGACY);

    CU_MUST(ipc_create(item));
    assert_true(is_known(item->address));
    CU_MUST(reset(0));
    CU_MUST(context_start(item));
    assert_false(is_known(item->address));
}

CLAUSE(each_way_to_end_a_created_context_frees_its_memory)
{
    void *ways[] = {look_up("cuCtxDestroy", 2000, LEGACY), look_up("cuCtxDestroy", 4000, LEGACY),
                    look_up("cuCtxDetach", 2000, LEGACY)};

    for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
        CUcontext created = device_context_create(0);

        CU_MUST(ipc_create(item));
        assert_true(is_known(item->address));
        CU_MUST(((__typeof__(&cuCtxDestroy))ways[i])(created));
        CU_MUST(context_start(item));
        assert_false(is_known(item->address));
    }
}
