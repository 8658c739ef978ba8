/* Questions about what a program's calls really take of the GPU's memory. They need a GPU that is otherwise idle. */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include "tests/contract/questions/questions.h"

static void answer_bytes(const char *call, size_t size, uint64_t bytes)
{
    char subject[96];

    (void)snprintf(subject, sizeof(subject), "%s of %zu bytes", call, size);
    answer_text(subject, "%" PRIu64 " bytes", bytes);
}

static CUresult launch_allocation(struct item *item)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);

    device_capture_begin(0, stream);
    TRY(CU(cuMemAllocAsync)(&item->address, item->size, stream));
    TRY(CU(cuMemFreeAsync)(item->address, stream));
    void *graph = device_capture_end(0, stream);
    MUST(graph);
    device_graph_launch(0, graph, stream);
    device_stream_sync(0, stream);
    device_graph_destroy(0, graph);
    return CUDA_SUCCESS;
}

static CUresult measure_growth(struct item *item)
{
    const size_t sizes[] = {1, 2 * MIB + 1, 32 * MIB + 1, GIB + 1};

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        item->size = sizes[i];
        TRY(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
        answer_bytes("an empty pool, for an allocation", item->size, pool_reserved(pool_current()));
        TRY(CU(cuMemFreeAsync)(item->address, NULL));
        TRY(launch_allocation(item));
        answer_bytes("graphs, for a launch with an allocation", item->size, graphs_reserved());
        TRY(CU(cuCtxSynchronize)());
        TRY(CU(cuDeviceGraphMemTrim)(0));
    }
    return CUDA_SUCCESS;
}

static CUresult measure_after_reset(struct item *item)
{
    item->size = GIB;
    TRY(launch_allocation(item));
    TRY(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    TRY(CU(cuCtxSynchronize)());
    TRY(CU(cuDevicePrimaryCtxReset)(0));
    TRY(context_start(item));
    answer_bytes("the pool after a reset, with an allocation", item->size, pool_reserved(pool_current()));
    answer_bytes("graphs after a reset, with a cache", item->size, graphs_reserved());
    return CUDA_SUCCESS;
}

void ask_pool_growth(void)
{
    struct peer peer = peer_start(NULL);

    CU_MUST(peer_do(&peer, measure_growth));
    CU_MUST(peer_do(&peer, measure_after_reset));
}

struct reading {
    const char *call;
    CUmemoryPool pool; /* NULL to ask about graphs */
    CUresult result;
};

static void *read_figure(void *argument)
{
    struct reading *reading = argument;
    cuuint64_t bytes = 0;

    if (reading->pool)
        reading->result = CU(cuMemPoolGetAttribute)(reading->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
    else
        reading->result = CU(cuDeviceGetGraphMemAttribute)(0, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes);
    return NULL;
}

static void read_during_capture(struct reading reading, bool from_own_thread)
{
    void *stream = device_stream_create(0, DEVICE_STREAM_NON_BLOCKING);
    pthread_t thread;

    device_capture_begin(0, stream);
    if (from_own_thread)
        read_figure(&reading);
    else
        MUST(pthread_create(&thread, NULL, read_figure, &reading) == 0 && pthread_join(thread, NULL) == 0);
    answer_text(reading.call, "%s, with result %d, from %s", device_capture_end(0, stream) ? "harmless" : "spoils",
                (int)reading.result, from_own_thread ? "the capturing thread" : "a thread without a context");
}

static CUresult read_during_captures(struct item *item)
{
    TRY(CU(cuMemAllocAsync)(&item->address, item->size, NULL));
    for (int from_own_thread = 0; from_own_thread <= 1; from_own_thread++) {
        read_during_capture((struct reading){"cuMemPoolGetAttribute", pool_current()}, from_own_thread);
        read_during_capture((struct reading){"cuDeviceGetGraphMemAttribute"}, from_own_thread);
    }
    return CUDA_SUCCESS;
}

void ask_figures_during_capture(void)
{
    struct peer peer = peer_start(NULL);

    CU_MUST(peer_do(&peer, read_during_captures));
}

static CUresult take_plain(struct item *item)
{
    return CU(cuMemAlloc)(&item->address, item->size);
}

static CUresult take_managed(struct item *item)
{
    return CU(cuMemAllocManaged)(&item->address, item->size, CU_MEM_ATTACH_GLOBAL);
}

/* `figure` is the side of the square. */
static CUresult take_array(struct item *item)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = array_shape(item->figure, item->figure);
    CUarray array = NULL;

    return CU(cuArray3DCreate)(&array, &shape);
}

/* Small allocations share pages, so only the mean of many says what one takes. A new context has no page to share. */
static CUresult measure_mean(const char *call, step_fn *take, struct item *item)
{
    size_t count = item->size < 64 * KIB ? 4096 : 256 * MIB / item->size;
    void *context = device_context_create(0);
    size_t free_before = device_free_memory(DEVICE_CURRENT);

    for (size_t i = 0; i < count; i++)
        TRY(take(item));
    answer_bytes(call, item->size, excess(free_before, device_free_memory(DEVICE_CURRENT)) / count);
    device_context_destroy(context);
    return CUDA_SUCCESS;
}

static CUresult measure_sizes(struct item *item)
{
    const size_t sizes[] = {513, 64 * KIB + 1, 700 * KIB, MIB, MIB + 1, 2 * MIB + 1, 65 * MIB};
    const size_t sides[] = {100, 1000, 4097};

    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        item->size = sizes[i];
        TRY(measure_mean("cuMemAlloc", take_plain, item));
    }
    TRY(measure_mean("untouched managed memory", take_managed, item));
    for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
        item->figure = sides[i];
        item->size = sides[i] * sides[i] * sizeof(float);
        TRY(measure_mean("a square array", take_array, item));
    }
    return CUDA_SUCCESS;
}

void ask_real_sizes(void)
{
    struct peer peer = peer_start(NULL);

    CU_MUST(peer_do(&peer, measure_sizes));
}
