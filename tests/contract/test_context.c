/* Loading, devices and contexts. */
#include <pthread.h>

#include "tests/contract/contract.h"

static unsigned long long context_id(void)
{
    CUcontext context = NULL;
    unsigned long long id = 0;

    CU_MUST(CU(cuCtxGetCurrent)(&context));
    CU_MUST(CU(cuCtxGetId)(context, &id));
    return id;
}

static bool primary_is_active(void)
{
    unsigned flags = 0;
    int active = 0;

    CU_MUST(CU(cuDevicePrimaryCtxGetState)(0, &flags, &active));
    return active;
}

TEST_ON(ON_GPU, nothing_works_before_init)
{
    int count = 0;

    assert_cuda(CU(cuDeviceGetCount)(&count), CUDA_ERROR_NOT_INITIALIZED);
}

TEST_ON(ON_GPU, retaining_activates_a_context_without_making_it_current)
{
    CUcontext context = NULL, current = NULL;
    CUdeviceptr address = 0;
    CUdevice device = 0;

    CU_MUST(CU(cuInit)(0));
    assert_false(primary_is_active());
    CU_MUST(CU(cuDevicePrimaryCtxRetain)(&context, 0));
    assert_true(primary_is_active());
    CU_MUST(CU(cuCtxGetCurrent)(&current));
    assert_null(current);
    assert_cuda(CU(cuMemAlloc)(&address, BLOCK_SIZE), CUDA_ERROR_INVALID_CONTEXT);
    assert_cuda(CU(cuCtxGetDevice)(&device), CUDA_ERROR_INVALID_CONTEXT);
    CU_MUST(CU(cuDevicePrimaryCtxRelease)(0));
    assert_false(primary_is_active());
}

static void *current_context(void *out)
{
    CU_MUST(CU(cuCtxGetCurrent)(out));
    return NULL;
}

CLAUSE(a_context_is_current_in_one_thread)
{
    CUcontext ours = NULL, theirs = NULL;
    pthread_t thread;

    current_context(&ours);
    MUST(pthread_create(&thread, NULL, current_context, &theirs) == 0 && pthread_join(thread, NULL) == 0);
    assert_non_null(ours);
    assert_null(theirs);
}

CLAUSE(popping_restores_what_was_current)
{
    CUcontext primary = NULL, popped = NULL, current = NULL;

    current_context(&primary);
    CU_MUST(CU(cuCtxSetCurrent)(NULL));
    CU_MUST(CU(cuCtxPushCurrent)(primary));
    CU_MUST(CU(cuCtxPopCurrent)(&popped));
    current_context(&current);
    assert_ptr_equal(popped, primary);
    assert_null(current);
}

CLAUSE(a_reset_frees_memory_and_the_next_retain_has_a_new_id)
{
    unsigned long long before = context_id();
    size_t free_before = device_free_memory(0);
    size_t total = 0;

    CU_MUST(CU(cuMemAlloc)(&item->address, NOTICEABLE_SIZE));
    CU_MUST(CU(cuDevicePrimaryCtxReset)(0));
    assert_false(primary_is_active());
    CU_MUST(context_start(item));
    assert_int_not_equal(context_id(), before);
    CU_MUST(CU(cuMemGetInfo)(&item->figure, &total));
    assert_true(excess(free_before, item->figure) < NOTICEABLE_SIZE / 2);
}

CLAUSE(a_forked_child_cannot_use_the_driver)
{
    pid_t pid = fork();

    MUST(pid >= 0);
    if (pid == 0)
        _exit((int)CU(cuInit)(0));
    assert_int_equal(process_wait(pid), CUDA_ERROR_NOT_INITIALIZED);
}

CLAUSE(too_large_a_block_is_out_of_memory_and_harms_nothing)
{
    CU_MUST(CU(cuDeviceTotalMem)(&item->size, 0));
    item->size = round_up(item->size, GIB) + GIB;
    assert_cuda(ipc_create(item), CUDA_ERROR_OUT_OF_MEMORY);
    assert_cuda(vmm_create(item), CUDA_ERROR_OUT_OF_MEMORY);
    item->size = BLOCK_SIZE;
    CU_MUST(ipc_create(item));
    CU_MUST(ipc_free(item));
}

CLAUSE(a_killed_process_gives_its_memory_back)
{
    size_t free_before = device_free_memory(0);
    struct peer owner = exporter_start(ipc_create, NOTICEABLE_SIZE, item);

    assert_true(memory_is_charged(free_before));
    child_kill(owner.child);
    WAIT_UNTIL(!memory_is_charged(free_before));
}

static CUresult first_uuid(struct item *item)
{
    return CU(cuDeviceGetUuid_v2)((CUuuid *)&item->ipc, 0);
}

CLAUSE(ordinals_follow_the_environment_and_uuids_do_not)
{
    char variable[80] = "CUDA_VISIBLE_DEVICES=GPU";
    CUuuid last = {0};

    CU_MUST(CU(cuDeviceGetUuid_v2)(&last, device_count() - 1));
    for (size_t i = 0, end = strlen(variable); i < sizeof(last.bytes); i++) {
        bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        end += (size_t)snprintf(variable + end, sizeof(variable) - end, "%s%02x", starts_group ? "-" : "",
                                (unsigned char)last.bytes[i]);
    }
    struct peer peer = peer_start_bare(&(struct process_options){.env = {variable}});
    CU_MUST(peer_do(&peer, first_uuid));
    assert_memory_equal(&peer.item.ipc, &last, sizeof(last));
}
