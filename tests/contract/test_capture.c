/* What may happen while a graph is being captured. */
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
