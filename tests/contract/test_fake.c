/* What the fake adds to the contract. If it were lenient here, the tests that rely on it could not fail. */
#include <pthread.h>

#include "tests/contract/contract.h"

static CUresult touch_with_cpu(struct item *item)
{
    signal(SIGSEGV, SIG_DFL);
    *(volatile char *)item->address = 1;
    return CUDA_SUCCESS;
}

FAKE_TEST(the_fake_faults_when_the_cpu_touches_a_device_pointer)
{
    struct peer peer = exporter_start(ipc_create, BLOCK_SIZE, item);

    assert_cuda(peer_do(&peer, touch_with_cpu), PEER_DIED);
    assert_int_not_equal(child_wait(peer.child), 0);
}

FAKE_TEST(the_fake_gives_junk_and_runs_work_only_when_it_is_waited_for)
{
    CU_MUST(CU(cuMemAlloc)(&item->address, item->size));
    CU_MUST(CU(cuMemsetD8)(item->address, 0, item->size));
    assert_false(device_is_filled(0, (void *)item->address, 0, item->size));
    device_sync(0);
    assert_true(device_is_filled(0, (void *)item->address, 0, item->size));
    CU_MUST(ipc_free(item));
}

FAKE_TEST(the_fake_counts_memory_across_processes)
{
    fake_set(FAKECUDA_MEMORY_0, BLOCK_SIZE);
    struct peer rival = exporter_start(ipc_create, BLOCK_SIZE, item);
    assert_int_equal(fake_bytes_in_use(0), BLOCK_SIZE);
    assert_cuda(ipc_create(item), CUDA_ERROR_OUT_OF_MEMORY);
    child_kill(rival.child);
    CU_MUST(ipc_create(item));
    CU_MUST(ipc_free(item));
}

FAKE_TEST(the_fake_counts_the_bytes_that_each_process_copies)
{
    struct peer uploader = exporter_start(ipc_create, BLOCK_SIZE, item);

    CU_MUST(peer_do(&uploader, memory_upload));
    CU_MUST(ipc_open(item));
    CU_MUST(memory_check(item));
    CU_MUST(ipc_close(item));
    assert_int_equal(fake_bytes_copied(uploader.child->pid).to_device, BLOCK_SIZE);
    assert_int_equal(fake_bytes_copied(uploader.child->pid).to_host, 0);
    assert_int_equal(fake_bytes_copied(FAKECUDA_SELF).to_device, 0);
    assert_int_equal(fake_bytes_copied(FAKECUDA_SELF).to_host, BLOCK_SIZE);
}

FAKE_TEST(the_fake_reports_a_free_under_an_importer)
{
    struct peer exporter = exporter_start(ipc_create, BLOCK_SIZE, item);

    CU_MUST(ipc_open(item));
    CU_MUST(peer_do(&exporter, ipc_free));
    assert_misuse("still has the block");
    CU_MUST(ipc_close(item));
}

FAKE_TEST(the_fake_reports_an_unmap_with_work_pending)
{
    CU_MUST(vmm_create_full(item));
    CU_MUST(CU(cuMemsetD8)(item->address, 0, item->size));
    CU_MUST(vmm_unmap(item));
    assert_misuse("queued work still uses");
    CU_MUST(vmm_release(item));
    close(item->fd);
}

FAKE_TEST(the_fake_reports_an_old_entry_point_and_a_stale_handle)
{
    assert_refused(((CUresult(*)(void))device_driver_symbol("cuMemAlloc"))());
    assert_misuse("old ABI");
    CU_MUST(CU(cuEventCreate)(&item->event, 0));
    CU_MUST(CU(cuEventDestroy)(item->event));
    assert_refused(event_query(item));
    assert_misuse("not a live event");
}

FAKE_TEST(the_fake_fails_the_nth_call_of_one_process)
{
    struct peer victim = peer_start(NULL);

    fake_inject((struct fakecuda_fault){.pid = victim.child->pid, .call = "cuMemGetInfo", .nth = 2, .error = 999});
    for (int call = 1; call <= 3; call++) {
        CU_MUST(free_memory(item));
        assert_cuda(peer_do(&victim, free_memory), call == 2 ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS);
    }
    assert_int_equal(fake_clear_faults(), 1);
    assert_int_equal(fake_calls(victim.child->pid, "cuMemGetInfo"), 3);
}

static CUresult leave_a_late_fill(struct item *item)
{
    fake_late_fill((void *)item->address, item->value + 1, item->size);
    return CUDA_SUCCESS;
}

FAKE_TEST(the_fake_lets_a_write_land_after_its_process_has_died)
{
    struct peer writer = exporter_start(vmm_create_full, BLOCK_SIZE, item);

    CU_MUST(vmm_open(item));
    CU_MUST(peer_do(&writer, leave_a_late_fill));
    close(item->fd);
    child_kill(writer.child);
    CU_MUST(memory_check(item));
    fake_land_late_fills();
    item->value++;
    CU_MUST(memory_check(item));
    CU_MUST(vmm_unmap(item));
}

FAKE_TEST(the_fake_reports_the_handle_of_a_destroyed_context)
{
    void *created = device_context_create(0);
    unsigned long long id = 0;

    device_context_destroy(created);
    assert_refused(CU(cuCtxPushCurrent)(created));
    assert_misuse("has been destroyed");
    assert_refused(CU(cuCtxGetId)(created, &id));
    assert_misuse("has been destroyed");
}

static void *make_slow_call(void *name)
{
    int version = 0;

    MUST(pthread_setname_np(pthread_self(), name) == 0);
    CU(cuDriverGetVersion)(&version);
    return NULL;
}

static void exit_during_a_call_of(char *thread_name)
{
    pthread_t thread;

    CU_MUST(CU(cuInit)(0));
    fake_inject((struct fakecuda_fault){.call = "cuDriverGetVersion", .delay_ms = PATIENCE_MS});
    MUST(pthread_create(&thread, NULL, make_slow_call, thread_name) == 0 && pthread_detach(thread) == 0);
    WAIT_UNTIL(fake_calls(FAKECUDA_SELF, "cuDriverGetVersion") == 1);
}

ROLE(exits_under_its_own_thread)
{
    exit_during_a_call_of("worker");
}

ROLE(exits_under_the_librarys_thread)
{
    exit_during_a_call_of("gpupool");
}

FAKE_TEST(the_fake_reports_an_exit_while_the_librarys_thread_is_in_a_call)
{
    child_finish(child_start("exits_under_its_own_thread", NULL));
    assert_int_not_equal(access(scratch_path("fakecuda/misuse").chars, F_OK), 0);
    child_finish(child_start("exits_under_the_librarys_thread", NULL));
    assert_misuse("still inside cuDriverGetVersion");
}

ROLE(starts_the_driver_when_told)
{
    child_signal(parent);
    child_await(parent);
    unsigned counted = process_files(getpid(), "socket:");
    CU_MUST(CU(cuInit)(0));
    assert_int_equal(process_files(getpid(), "socket:"), counted);
    child_signal(parent);
    child_linger();
}

FAKE_TEST(the_fake_keeps_a_socket_that_a_count_of_ones_own_files_leaves_out)
{
    struct child *child = child_start("starts_the_driver_when_told", NULL);

    child_await(child);
    unsigned before = process_files(child->pid, "socket:");
    child_signal(child);
    child_await(child);
    assert_int_equal(process_files(child->pid, "socket:"), before + 1);
}

TEST_ON(ON_FAKE, the_fake_can_be_not_ready_at_first)
{
    int count = 0;

    fake_set(FAKECUDA_NOT_READY, 1);
    assert_cuda(CU(cuInit)(0), CUDA_ERROR_SYSTEM_NOT_READY);
    assert_cuda(CU(cuDeviceGetCount)(&count), CUDA_ERROR_NOT_INITIALIZED);
    fake_set(FAKECUDA_NOT_READY, 0);
    assert_int_equal(device_count(), FAKECUDA_GPUS);
}

TEST_ON(ON_FAKE, the_fake_can_remember_a_failed_start)
{
    fake_set(FAKECUDA_UNFORGIVING, 1);
    fake_set(FAKECUDA_NOT_READY, 1);
    assert_cuda(CU(cuInit)(0), CUDA_ERROR_SYSTEM_NOT_READY);
    fake_set(FAKECUDA_NOT_READY, 0);
    assert_cuda(CU(cuInit)(0), CUDA_ERROR_SYSTEM_NOT_READY);
    peer_start(NULL);
}

CLAUSE_ON(ON_FAKE, the_fake_can_keep_a_sticky_error_through_a_reset_or_not)
{
    for (unsigned unforgiving = 0; unforgiving <= 1; unforgiving++) {
        fake_set(FAKECUDA_UNFORGIVING, unforgiving);
        assert_cuda(context_fault(item), CUDA_ERROR_ILLEGAL_ADDRESS);
        CU_MUST(CU(cuDevicePrimaryCtxReset)(0));
        assert_cuda(context_start(item), unforgiving ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS);
        peer_start(NULL);
    }
}
