#include "tests/fakecuda/ordered.h"

#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/graph.h"
#include "tests/fakecuda/memory.h"
#include "tests/fakecuda/pool.h"

/* An allocation keeps its addresses until its free has run, and they would run out behind a queue that never does. */
#define MAX_FREEING (UINT64_C(64) << 30)

CUresult ordered_new(struct pool *pool, uint64_t size, bool for_graph, struct range **out)
{
    REQUIRE(size < SIZE_MAX / 2, CUDA_ERROR_OUT_OF_MEMORY);
    struct block *block = NULL;
    TRY(block_new(pool->location.gpu, size, 0, &block));
    enum range_kind kind = for_graph ? RANGE_OF_GRAPH : RANGE_OF_POOL;
    if (pool_is_open_to_cpu(pool))
        *out = range_open_to_cpu(kind, block);
    else
        TRY(range_place(kind, block, out));
    (*out)->pool = pool;
    (*out)->is_freed = true;
    return CUDA_SUCCESS;
}

uint64_t ordered_charge(const struct range *range)
{
    return round_up(range->size, SMALL_ALIGNMENT);
}

void ordered_begin_life(struct range *range)
{
    pool_take(range->pool, ordered_charge(range));
    range->is_freed = false;
    range->lives++;
}

void ordered_free_if_unused(struct range *range)
{
    if (range->lives == 0 && range->nodes == 0)
        range_free(range);
}

static void begin_free(struct range *range)
{
    range->is_freed = true;
    if (range->pool)
        pool_begin_free(range->pool, ordered_charge(range));
}

static void end_free(struct range *range)
{
    if (!range->pool) {
        memory_release(range);
        return;
    }
    pool_end_free(range->pool, ordered_charge(range));
    range->lives--;
    ordered_free_if_unused(range);
}

void ordered_free_now(struct range *range)
{
    if (queue_any_touches(range->base, range->size))
        misuse("queued work still uses the allocation at %p, and this free does not wait", as_pointer(range->base));
    begin_free(range);
    end_free(range);
}

void ordered_queue_free(struct range *range, struct stream *stream)
{
    begin_free(range);
    if (queue_mark(stream->queue) == stream->queue->done) {
        end_free(range);
        return;
    }
    bool is_overdue = range->pool && range->pool->freeing > MAX_FREEING;
    queue_submit(stream->queue, operation_new(&(struct operation){.kind = OPERATION_FREE, .to = range->base}, NULL));
    if (is_overdue)
        queue_hurry(stream->queue);
}

/* What cuMemAlloc gave may have died with its context meanwhile. */
void ordered_run_free(uint64_t address)
{
    struct range *range = ranges_find(&mappings, address);
    if (range && range->base == address && (range->is_freed || range->kind == RANGE_OF_GRAPH))
        end_free(range);
}

static CUresult allocate(CUdeviceptr *out, size_t size, struct pool *pool, struct stream *stream)
{
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    if (size == 0) {
        *out = 0;
        return CUDA_SUCCESS;
    }
    if (stream->capture) {
        REQUIRE(!pool_is_open_to_cpu(pool), CUDA_ERROR_NOT_SUPPORTED);
        return graph_add_allocation(capture_graph(stream->capture), pool->location.gpu, size, out);
    }
    TRY(capture_check_unsafe_call());
    struct range *range = NULL;
    TRY(ordered_new(pool, size, false, &range));
    CUresult result = pool_make_room(pool, ordered_charge(range));
    if (result != CUDA_SUCCESS) {
        range_free(range);
        return result;
    }
    ordered_begin_life(range);
    *out = range->base;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *out, size_t size, CUstream handle)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    return allocate(out, size, pool_current(stream->queue->context->gpu), stream);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *out, size_t size, CUmemoryPool pool_handle, CUstream handle)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    struct pool *pool = NULL;
    TRY(stream_use(handle, &stream));
    TRY(pool_find(pool_handle, &pool));
    return allocate(out, size, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));
    if (address == 0)
        return CUDA_SUCCESS;
    if (stream->capture)
        return graph_add_free(capture_graph(stream->capture), address);
    TRY(capture_check_unsafe_call());
    struct range *range = range_to_free(address);
    REQUIRE(range, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(range->kind != RANGE_MANAGED, CUDA_ERROR_NOT_SUPPORTED);
    ordered_queue_free(range, stream);
    return CUDA_SUCCESS;
}
