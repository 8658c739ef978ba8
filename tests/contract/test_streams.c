/* Streams, events and callbacks within one process. */
#include <stdatomic.h>

#include "tests/contract/contract.h"

enum {
    SETTLE_MS = 20 /* long enough for work that is not held back to finish */
};

static CUevent event_new(void)
{
    CUevent event = NULL;

    CU_MUST(CU(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
    return event;
}

static CUevent event_after(CUstream stream)
{
    CUevent event = event_new();

    CU_MUST(CU(cuEventRecord)(event, stream));
    return event;
}

static bool stays_pending(CUevent event)
{
    CU(cuEventQuery)(event);
    sleep_ms(SETTLE_MS);
    return CU(cuEventQuery)(event) == CUDA_ERROR_NOT_READY;
}

static CUstream non_blocking_stream(void)
{
    return device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
}

static unsigned long long stream_id(CUstream stream)
{
    unsigned long long id = 0;

    CU_MUST(CU(cuStreamGetId)(stream, &id));
    return id;
}

CLAUSE(an_event_that_was_never_recorded_is_complete)
{
    CU_MUST(CU(cuEventQuery)(event_new()));
}

CLAUSE(an_event_completes_after_the_work_before_it_even_if_its_stream_is_destroyed)
{
    CUstream stream = non_blocking_stream();

    CU_MUST(ipc_create(item));
    struct device_gate *gate = device_gate_close(0, stream);
    CU_MUST(CU(cuMemsetD8Async)(item->address, ++item->value, item->size, stream));
    CUevent event = event_after(stream);
    CU_MUST(CU(cuStreamDestroy)(stream));
    assert_true(stays_pending(event));
    device_gate_open(gate);
    WAIT_UNTIL(CU(cuEventQuery)(event) == CUDA_SUCCESS);
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

CLAUSE(a_wait_binds_to_the_record_before_it)
{
    CUstream held = non_blocking_stream(), waiter = non_blocking_stream(), idle = non_blocking_stream();
    struct device_gate *gate = device_gate_close(0, held);
    CUevent event = event_after(held);

    CU_MUST(CU(cuStreamWaitEvent)(waiter, event, 0));
    CU_MUST(CU(cuEventRecord)(event, idle));
    CUevent waited = event_after(waiter);
    assert_true(stays_pending(waited));
    device_gate_open(gate);
    CU_MUST(CU(cuEventSynchronize)(waited));
}

CLAUSE(the_default_stream_waits_for_blocking_streams_only)
{
    CUstream blocking = device_stream_create(0, DEVICE_STREAM_BLOCKING), aloof = non_blocking_stream();
    struct device_gate *aloof_gate = device_gate_close(0, aloof), *gate = device_gate_close(0, blocking);
    CUevent event = event_after(NULL);

    assert_true(stays_pending(event));
    device_gate_open(gate);
    WAIT_UNTIL(CU(cuEventQuery)(event) == CUDA_SUCCESS);
    device_gate_open(aloof_gate);
}

CLAUSE(a_memset_returns_before_it_has_run)
{
    CU_MUST(ipc_create(item));
    struct device_gate *gate = device_gate_close(0, NULL);
    CU_MUST(CU(cuMemsetD8)(item->address, ++item->value, item->size));
    assert_cuda(CU(cuStreamQuery)(NULL), CUDA_ERROR_NOT_READY);
    device_gate_open(gate);
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

CLAUSE(a_context_wide_wait_covers_non_blocking_streams)
{
    CUstream stream = non_blocking_stream();

    kernels_load();
    CU_MUST(ipc_create(item));
    CU_MUST(kernel_fill(item->address, item->size, ++item->value, SETTLE_MS, stream));
    CU_MUST(CU(cuCtxSynchronize)());
    CU_MUST(CU(cuStreamQuery)(stream));
    CU_MUST(memory_check(item));
    CU_MUST(ipc_free(item));
}

CLAUSE(stream_ids_are_never_reused)
{
    CUstream first = non_blocking_stream();
    unsigned long long first_id = stream_id(first);

    CU_MUST(CU(cuStreamDestroy)(first));
    assert_int_not_equal(stream_id(non_blocking_stream()), first_id);
    assert_int_equal(stream_id(NULL), stream_id(CU_STREAM_LEGACY));
    assert_int_not_equal(stream_id(CU_STREAM_PER_THREAD), stream_id(CU_STREAM_LEGACY));
}

static void note_status(CUstream stream, CUresult status, void *out)
{
    (void)stream;
    atomic_store((atomic_int *)out, (int)status);
}

CLAUSE(a_callback_runs_after_the_work_before_it_without_any_further_call)
{
    CUstream stream = non_blocking_stream();
    struct device_gate *gate = device_gate_close(0, stream);
    static atomic_int status = -1;

    CU_MUST(CU(cuStreamAddCallback)(stream, note_status, &status, 0));
    sleep_ms(SETTLE_MS);
    assert_int_equal(status, -1);
    device_gate_open(gate);
    WAIT_UNTIL(status == CUDA_SUCCESS);
}

CLAUSE(a_callback_runs_after_a_fault_and_the_error_sticks)
{
    static atomic_int status = -1;

    kernels_load();
    CU_MUST(kernel_fill(256, 256, 0, SETTLE_MS, NULL));
    CU_MUST(CU(cuStreamAddCallback)(NULL, note_status, &status, 0));
    WAIT_UNTIL(status != -1);
    assert_cuda(status, CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_cuda(CU(cuCtxSynchronize)(), CUDA_ERROR_ILLEGAL_ADDRESS);
    assert_cuda(CU(cuMemAlloc)(&item->address, item->size), CUDA_ERROR_ILLEGAL_ADDRESS);
}

CLAUSE(a_streams_priority_is_clamped_to_the_range)
{
    CUstream stream = NULL;
    int least = 0, greatest = 0, priority = 0;

    CU_MUST(CU(cuCtxGetStreamPriorityRange)(&least, &greatest));
    CU_MUST(CU(cuStreamCreateWithPriority)(&stream, CU_STREAM_NON_BLOCKING, greatest - 1));
    CU_MUST(CU(cuStreamGetPriority)(stream, &priority));
    assert_true(greatest <= least);
    assert_int_equal(priority, greatest);
}
