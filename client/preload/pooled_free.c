/* The ways in which a buffer ends. */
#include <gpupool/memory.h>
#include <stdlib.h>

#include "client/lib/memory.h"
#include "client/lib/pool/free.h"
#include "client/lib/pool/reclaim.h"
#include "client/lib/upkeep.h"
#include "client/preload/pooled.h"
#include "client/preload/pooled_table.h"
#include "client/preload/pooled_wait.h"

/* Buffers whose free could not wait, because of a capture. They end with the next wait for their context. */
static struct {
    pthread_mutex_t lock;
    struct list buffers;
    atomic_bool has_any;
} late = {.lock = PTHREAD_MUTEX_INITIALIZER, .buffers = {&late.buffers, &late.buffers}};

static void late_add_all(struct list *buffers)
{
    pthread_mutex_lock(&late.lock);
    while (!list_is_empty(buffers))
        list_append(&late.buffers, list_shift(buffers));
    late.has_any = !list_is_empty(&late.buffers);
    pthread_mutex_unlock(&late.lock);
}

/* With an id, it takes all that end with the context. With 0, it takes those that were made in it. */
static void late_take_all(CUcontext context, uint64_t last_id, struct list *out)
{
    if (!late.has_any)
        return;
    pthread_mutex_lock(&late.lock);
    list_for_each_safe(struct buffer, buffer, &late.buffers, link) {
        if (last_id != 0 ? !buffer_ends_with(buffer, context, last_id) : buffer->context != context)
            continue;
        list_remove(&buffer->link);
        list_append(out, &buffer->link);
    }
    late.has_any = !list_is_empty(&late.buffers);
    pthread_mutex_unlock(&late.lock);
}

/*
 * No work is using them. `ended` is a context that has ended, or NULL. What was mapped in it is gone, and its address
 * may be another buffer's already.
 */
static void end_all(struct list *buffers, CUcontext ended)
{
    struct error ignored;

    while (!list_is_empty(buffers)) {
        struct buffer *buffer = list_pop(buffers, struct buffer, link);

        if (!ended || buffer->mapped_in != ended)
            memory_free_unordered(buffer->allocator->pool, pointer_to(buffer->address), ORDER_NONE, &ignored);
        if (buffer->retains_primary)
            hook_cuDevicePrimaryCtxRelease_v2(buffer->allocator->gpu->ordinal);
        free(buffer);
    }
}

/* Takes a buffer that is out of the table, where a second free cannot find it during the wait. */
static CUresult end_after_wait(struct buffer *buffer)
{
    struct allocator *allocator = buffer->allocator;
    bool may_close = buffer->mapped_in == buffer->context, has_waited = false;
    struct list ending;

    list_init(&ending);
    late_take_all(buffer->context, 0, &ending);
    CUresult result = wait_for_users(buffer->context, &has_waited);
    if (result == CUDA_SUCCESS)
        list_append(&ending, &buffer->link);
    else
        buffer_put_back(buffer);
    if (!has_waited) {
        late_add_all(&ending);
        return result;
    }
    end_all(&ending, NULL);
    /* Closing an IPC mapping waits for the context, so there is no better moment for it. */
    if (may_close && !gpu_process_is_exiting())
        upkeep_after_wait(allocator);
    return result;
}

CUresult pooled_free(CUdeviceptr address)
{
    struct buffer *buffer = buffer_take(address, false, NULL);

    return buffer ? end_after_wait(buffer) : REAL(cuMemFree_v2)(NOWHERE);
}

CUresult pooled_close(CUdeviceptr address)
{
    CUcontext current = NULL;

    REAL(cuCtxGetCurrent)(&current);
    struct buffer *buffer = buffer_take(address, true, current);
    return buffer ? end_after_wait(buffer) : REAL(cuIpcCloseMemHandle)(NOWHERE);
}

CUresult pooled_free_async(CUdeviceptr address, CUstream stream)
{
    CUstreamCaptureStatus status;

    /* A graph can free only what a graph has allocated. */
    if (REAL(cuStreamIsCapturing)(stream, &status) != CUDA_SUCCESS || status != CU_STREAM_CAPTURE_STATUS_NONE)
        return REAL(cuMemFreeAsync)(NOWHERE, stream);

    struct buffer *buffer = buffer_take(address, false, NULL);
    if (!buffer)
        return REAL(cuMemFreeAsync)(NOWHERE, stream);
    if (gpupool_free_async(buffer->allocator->pool, pointer_to(address), stream) == GPUPOOL_OK) {
        free(buffer);
        return CUDA_SUCCESS;
    }
    /* The stream could not be looked at, as while the process exits. It may be of another context than the buffer. */
    CUresult result = REAL(cuStreamSynchronize)(stream);
    if (result == CUDA_SUCCESS)
        return end_after_wait(buffer);
    buffer_put_back(buffer);
    return result;
}

/* ---- The end of a context ---- */

/* CUDA allows no other thread in a context while that ends, and the program knows nothing of the library's. */
struct ending pooled_before_end(CUcontext context, bool is_primary)
{
    if (!is_counting())
        return (struct ending){0};

    struct ending ending = {.context = context, .has_begun = true};
    /* The handle of a primary context stays valid, and most of its releases end nothing. */
    peers_hold(!is_primary);
    ending.paused = gpu_process_is_exiting() ? NULL : pooled_context();
    if (ending.paused) {
        background_pause(ending.paused);
        ending.last_id = buffers_last_id();
    }
    return ending;
}

void pooled_after_end(const struct ending *ending, bool has_ended)
{
    CUcontext ended = has_ended ? ending->context : NULL;
    gpupool *pool = ending->paused;
    struct error ignored;
    struct list buffers;

    if (!ending->has_begun)
        return;
    if (pool)
        background_resume(pool);
    list_init(&buffers);
    if (pool && ended) {
        buffers_take_all(ended, ending->last_id, &buffers);
        late_take_all(ended, ending->last_id, &buffers);
    }
    /* The context's own work has ended with it. A peer's could still write to memory that others are about to get. */
    if (!list_is_empty(&buffers))
        peers_wait(ended);
    if (ended)
        peers_forget(ended);
    peers_release();
    if (!pool || !ended)
        return;

    for_each_allocator(allocator, pool)
        allocator_notice_reset(allocator, NULL);
    end_all(&buffers, ended);
    /* A program that ends a context expects the memory to be free for others. */
    for_each_allocator(allocator, pool) {
        allocator_poll(allocator, &ignored);
        allocator_hand_back(allocator, 0);
    }
}
