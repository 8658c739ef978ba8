/* What the fake's cuGetProcAddress adds to the contract. */
#include <dlfcn.h>

#include "tests/contract/contract.h"

#define LEGACY CU_GET_PROC_ADDRESS_DEFAULT
#define PER_THREAD CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM

TEST_ON(ON_FAKE, the_fake_looks_up_the_same_functions_that_it_exports)
{
    static const struct {
        const char *name;
        int version;
        cuuint64_t flags;
        const char *symbol;
    } cases[] = {
        {"cuMemAlloc", 2000, LEGACY, "cuMemAlloc"},
        {"cuMemAlloc", 3010, LEGACY, "cuMemAlloc"},
        {"cuMemAlloc", 3020, LEGACY, "cuMemAlloc_v2"},
        {"cuMemAlloc", 13050, PER_THREAD, "cuMemAlloc_v2"},
        {"cuGetProcAddress", 11030, LEGACY, "cuGetProcAddress"},
        {"cuGetProcAddress", 12000, LEGACY, "cuGetProcAddress_v2"},
        {"cuDevicePrimaryCtxRelease", 7000, LEGACY, "cuDevicePrimaryCtxRelease"},
        {"cuDevicePrimaryCtxRelease", 11000, LEGACY, "cuDevicePrimaryCtxRelease_v2"},
        {"cuIpcOpenMemHandle", 4010, LEGACY, "cuIpcOpenMemHandle"},
        {"cuIpcOpenMemHandle", 11000, LEGACY, "cuIpcOpenMemHandle_v2"},
        {"cuGraphAddNode", 12020, LEGACY, "cuGraphAddNode"},
        {"cuGraphAddNode", 12030, LEGACY, "cuGraphAddNode_v2"},
        {"cuCtxCreate", 12050, LEGACY, "cuCtxCreate_v4"},
        {"cuCtxSynchronize", 12090, LEGACY, "cuCtxSynchronize"},
        {"cuCtxSynchronize", 13000, LEGACY, "cuCtxSynchronize_v2"},
        {"cuMemFreeAsync", 11020, PER_THREAD, "cuMemFreeAsync_ptsz"},
        {"cuMemsetD8", 7000, PER_THREAD, "cuMemsetD8_v2_ptds"},
        {"cuStreamSynchronize", 2000, PER_THREAD, "cuStreamSynchronize"},
        {"cuStreamSynchronize", 7000, PER_THREAD, "cuStreamSynchronize_ptsz"},
        {"cuStreamGetCtx", 9020, PER_THREAD, "cuStreamGetCtx_ptsz"},
        {"cuStreamGetCtx", 12050, PER_THREAD, "cuStreamGetCtx_v2_ptsz"},
    };

    for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
        assert_ptr_equal(look_up(cases[i].name, cases[i].version, cases[i].flags),
                         device_driver_symbol(cases[i].symbol));
}

TEST_ON(ON_FAKE, the_fake_has_a_stub_for_a_call_that_it_lacks_but_none_for_other_names)
{
    typedef CUresult old_look_up(const char *name, void **out, int version, cuuint64_t flags);
    step_fn *stub = (step_fn *)look_up("cuTexObjectCreate", 12000, LEGACY);
    const void *table = NULL;
    void *call = NULL;

    assert_cuda(stub(NULL), CUDA_ERROR_NOT_SUPPORTED);
    assert_null(look_up("", 0, LEGACY));
    assert_null(look_up("cudnnCreate", 12000, LEGACY));
    assert_null(look_up("cuMemAlloc_v2", 12000, LEGACY));
    assert_cuda(((old_look_up *)device_driver_symbol("cuGetProcAddress"))("", &call, 0, LEGACY), CUDA_ERROR_NOT_FOUND);
    assert_refused(CU(cuGetExportTable)(&table, &(CUuuid){{0}}));
}

TEST_ON(ON_FAKE, the_fake_refuses_a_version_above_the_one_that_it_is_set_to)
{
    int version = 0;
    void *call = NULL;

    MUST(setenv("FAKECUDA_DRIVER_VERSION", "12040", 1) == 0);
    CU_MUST(CU(cuDriverGetVersion)(&version));
    assert_int_equal(version, 12040);
    assert_non_null(look_up("cuInit", 12040, LEGACY));
    assert_cuda(CU(cuGetProcAddress)("cuInit", &call, 12050, LEGACY, NULL), CUDA_ERROR_INVALID_VALUE);
}

TEST_ON(ON_FAKE, the_fake_lacks_events_for_a_context_if_it_is_set_to_an_older_version)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);

    assert_ptr_equal(dlsym(library, "cuCtxRecordEvent"), look_up("cuCtxRecordEvent", 12050, LEGACY));
    fake_set(FAKECUDA_DRIVER_VERSION, 12040);
    assert_null(dlsym(library, "cuCtxRecordEvent"));
    dlclose(library);
}

FAKE_TEST(the_fake_can_have_an_abi_from_the_future)
{
    uint64_t address = 0;

    fake_set(FAKECUDA_FUTURE_ALLOC, 1);
    assert_ptr_equal(look_up("cuMemAlloc", 13000, LEGACY), CU(cuMemAlloc));
    fakecuda_future_alloc *allocate = (fakecuda_future_alloc *)look_up("cuMemAlloc", 13010, LEGACY);
    assert_cuda(allocate(&address, item->size, item->size), CUDA_ERROR_INVALID_VALUE);
    assert_cuda(allocate(&address, 0, item->size), CUDA_SUCCESS);
    assert_int_equal(fake_bytes_in_use(0), item->size);
    CU_MUST(CU(cuMemFree)(address));
}

FAKE_TEST(the_fake_ends_a_context_at_the_last_release_in_the_runtimes_form)
{
    __typeof__(&cuDevicePrimaryCtxRelease) release = look_up("cuDevicePrimaryCtxRelease", 7000, LEGACY);

    CU_MUST(ipc_create(item));
    CU_MUST(release(0));
    assert_int_equal(fake_bytes_in_use(0), 0);
    assert_int_equal(fake_calls(FAKECUDA_SELF, "cuDevicePrimaryCtxRelease"), 1);
}
