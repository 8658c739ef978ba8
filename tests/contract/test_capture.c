/* What may happen while a graph is being captured. */
#include <pthread.h>

#include "tests/contract/contract.h"

static void *capture_begin(enum device_stream_kind kind)
{
    void *stream = device_stream_create(0, kind);

    device_capture_begin(0, stream);
    return stream;
}

CLAUSE(captured_work_runs_only_when_the_graph_is_launched)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;

    CU_MUST(ipc_create(item));
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);
    CU_MUST(CU(cuStreamIsCapturing)(stream, &status));
    assert_int_equal(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    CU_MUST(CU(cuMemsetD8Async)(item->address, item->value + 1, item->size, stream));
    void *graph = device_capture_end(0, stream);
    device_sync(0);
    CU_MUST(memory_check(item));
    device_graph_launch(0, graph, stream);
    device_sync(0);
    item->value++;
    CU_MUST(memory_check(item));
    device_graph_destroy(0, graph);
    CU_MUST(ipc_free(item));
}

CLAUSE(allocating_spoils_a_capture)
{
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);

    assert_cuda(CU(cuMemAlloc)(&item->address, item->size), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_null(device_capture_end(0, stream));
}

CLAUSE(mapping_and_polling_in_relaxed_mode_leave_a_capture_intact)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    struct item vmm = ITEM_INIT;

    exporter_start(ipc_create, BLOCK_SIZE, item);
    exporter_start(vmm_create_full, BLOCK_SIZE, &vmm);
    CU_MUST(CU(cuEventCreate)(&item->event, CU_EVENT_DISABLE_TIMING));
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);
    CU_MUST(CU(cuThreadExchangeStreamCaptureMode)(&mode));
    CU_MUST(ipc_open(item));
    CU_MUST(vmm_open(&vmm));
    CU_MUST(event_query(item));
    CU_MUST(CU(cuThreadExchangeStreamCaptureMode)(&mode));
    void *graph = device_capture_end(0, stream);
    assert_non_null(graph);
    device_graph_destroy(0, graph);
    CU_MUST(ipc_close(item));
    CU_MUST(vmm_unmap(&vmm));
    close(vmm.fd);
}

CLAUSE(asking_the_default_stream_reveals_a_blocking_capture_and_leaves_it_intact)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    void *stream = capture_begin(DEVICE_STREAM_BLOCKING);

    assert_cuda(CU(cuStreamIsCapturing)(NULL, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    void *graph = device_capture_end(0, stream);
    assert_non_null(graph);
    device_graph_destroy(0, graph);
}

struct errand {
    step_fn *step;
    struct item *item;
    bool with_context;
};

static void *run_errand(void *arg)
{
    const struct errand *errand = arg;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    if (errand->with_context)
        device_make_current(0);
    CU_MUST(CU(cuThreadExchangeStreamCaptureMode)(&mode));
    return (void *)(uintptr_t)errand->step(errand->item);
}

static CUresult on_relaxed_thread(struct errand errand)
{
    pthread_t thread;
    void *result = NULL;

    MUST(pthread_create(&thread, NULL, run_errand, &errand) == 0 && pthread_join(thread, &result) == 0);
    return (CUresult)(uintptr_t)result;
}

/* gpupool needs only that the call has taken effect, and avoids it during captures. A driver may be kinder. */
static void check_implicit_wait(step_fn *step, struct item *item)
{
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);

    CU_MUST(on_relaxed_thread((struct errand){step, item, true}));
    void *graph = device_capture_end(0, stream);
    if (device_is_fake())
        assert_null(graph);
    else if (graph)
        device_graph_destroy(0, graph);
}

static CUresult free_pinned(struct item *item)
{
    return CU(cuMemFreeHost)((void *)item->address);
}

CLAUSE(giving_memory_back_in_relaxed_mode_takes_effect_but_may_spoil_a_capture)
{
    exporter_start(ipc_create, BLOCK_SIZE, item);
    CU_MUST(ipc_open(item));
    check_implicit_wait(ipc_close, item);
    assert_refused(CU(cuMemGetAddressRange)(NULL, &item->figure, item->address));

    CU_MUST(ipc_create(item));
    check_implicit_wait(ipc_free, item);
    assert_refused(CU(cuMemGetAddressRange)(NULL, &item->figure, item->address));

    CU_MUST(page_pin(item));
    check_implicit_wait(page_unpin, item);
    assert_refused(page_unpin(item));

    CU_MUST(CU(cuMemAllocHost)((void **)&item->address, item->size));
    check_implicit_wait(free_pinned, item);
}

static CUresult wait_for_context(struct item *item)
{
    (void)item;
    return CU(cuCtxSynchronize)();
}

CLAUSE(a_wait_for_the_context_spoils_a_capture_even_in_relaxed_mode)
{
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);

    assert_refused(on_relaxed_thread((struct errand){wait_for_context, item, true}));
    assert_null(device_capture_end(0, stream));
}

#if CUDA_VERSION >= 12050
static CUresult record_for_context(struct item *item)
{
    return CU(cuCtxRecordEvent)(device_current_context(), item->event);
}

CLAUSE(an_event_for_the_context_covers_every_stream_and_spoils_a_capture)
{
    int version = 0;

    CU_MUST(CU(cuDriverGetVersion)(&version));
    if (version < 12050)
        skip_because("it needs CUDA 12.5");
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    CU_MUST(CU(cuEventCreate)(&item->event, CU_EVENT_DISABLE_TIMING));
    struct device_gate *gate = device_gate_close(0, stream);
    CU_MUST(record_for_context(item));
    for (int poll = 0; poll < 3; poll++)
        assert_cuda(event_query(item), CUDA_ERROR_NOT_READY);
    device_gate_open(gate);
    WAIT_UNTIL(event_query(item) == CUDA_SUCCESS);

    device_capture_begin(0, stream);
    assert_refused(on_relaxed_thread((struct errand){record_for_context, item, true}));
    assert_null(device_capture_end(0, stream));
}
#endif

CLAUSE(unmapping_in_relaxed_mode_without_a_context_leaves_a_capture_intact)
{
    exporter_start(vmm_create_full, BLOCK_SIZE, item);
    CU_MUST(vmm_open(item));
    close(item->fd);
    void *stream = capture_begin(DEVICE_STREAM_NON_BLOCKING);
    CU_MUST(on_relaxed_thread((struct errand){vmm_unmap, item, false}));
    void *graph = device_capture_end(0, stream);
    assert_non_null(graph);
    device_graph_destroy(0, graph);
}

CLAUSE(unmapping_without_a_context_does_not_wait_for_an_unrelated_kernel)
{
    const unsigned kernel_ms = 2000;
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    struct item unrelated = ITEM_INIT;

    kernels_load();
    CU_MUST(ipc_create(&unrelated));
    exporter_start(vmm_create_full, BLOCK_SIZE, item);
    CU_MUST(vmm_open(item));
    close(item->fd);
    CU_MUST(kernel_fill(unrelated.address, unrelated.size, 0, kernel_ms, stream));
    CU_MUST(on_relaxed_thread((struct errand){vmm_unmap, item, false}));
    assert_false(device_stream_is_idle(0, stream));
    CU_MUST(ipc_free(&unrelated));
}
