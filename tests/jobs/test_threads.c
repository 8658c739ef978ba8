/* Several threads in one process of a job. */
#include <pthread.h>

#include "tests/jobs/fixture.h"

enum {
    N_THREADS = 4,
    N_SLOTS = 12,
};

static pthread_barrier_t together;

static void run_threads(void *(*run)(void *number))
{
    pthread_t threads[N_THREADS];

    pthread_barrier_init(&together, NULL, N_THREADS);
    for (uintptr_t i = 0; i < N_THREADS; i++)
        MUST(pthread_create(&threads[i], NULL, run, (void *)i) == 0);
    for (size_t i = 0; i < N_THREADS; i++)
        pthread_join(threads[i], NULL);
}

/* ---- Everything, at random ---- */

enum way {
    PLAIN,
    PITCHED,
    MANAGED,
    ARRAY,
    MIPMAP,
    MAPPED,
    ORDERED,
    FROM_OWN_POOL,
    IN_GRAPH,
    IN_OWN_CONTEXT,
    N_WAYS
};

struct taken {
    enum way way;
    int device;
    size_t size; /* 0 while the slot is free */
    CUdeviceptr address;
    CUarray array;
    CUmipmappedArray mipmap;
    CUmemoryPool pool;
    CUcontext context;
};

static CUresult take_mapped(struct taken *taken)
{
    CUmemAllocationProp properties = memory_on(taken->device);
    CUmemGenericAllocationHandle handle;

    taken->size = round_up(taken->size, 2 * MIB);
    CUresult result = CU(cuMemCreate)(&handle, taken->size, &properties, 0);
    if (result != CUDA_SUCCESS)
        return result;
    CU_MUST(CU(cuMemAddressReserve)(&taken->address, taken->size, 0, 0, 0));
    CU_MUST(CU(cuMemMap)(taken->address, taken->size, 0, handle, 0));
    return CU(cuMemRelease)(handle);
}

static CUresult run_graph(const struct taken *taken)
{
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = {
        .poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = memory_on(taken->device).location},
        .bytesize = taken->size};
    CUgraphExec executable;
    CUgraphNode first, second;
    CUgraph graph;

    CU_MUST(CU(cuGraphCreate)(&graph, 0));
    CUresult result = CU(cuGraphAddMemAllocNode)(&first, graph, NULL, 0, &allocation);
    if (result == CUDA_SUCCESS) {
        CU_MUST(CU(cuGraphAddMemFreeNode)(&second, graph, &first, 1, allocation.dptr));
        CU_MUST(CU(cuGraphInstantiateWithFlags)(&executable, graph, 0));
        CU_MUST(CU(cuGraphLaunch)(executable, CU_STREAM_PER_THREAD));
        CU_MUST(CU(cuStreamSynchronize)(CU_STREAM_PER_THREAD));
        CU_MUST(CU(cuGraphExecDestroy)(executable));
    }
    CU_MUST(CU(cuGraphDestroy)(graph));
    return result;
}

static CUresult take(struct taken *taken)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {1024, taken->size / 4096 + 1, 0, CU_AD_FORMAT_FLOAT, 1};
    CUresult result;
    size_t pitch;

    switch (taken->way) {
    case PITCHED:
        return CU(cuMemAllocPitch)(&taken->address, &pitch, taken->size / 50 + 1, 50, 4);
    case MANAGED:
        return CU(cuMemAllocManaged)(&taken->address, taken->size, CU_MEM_ATTACH_GLOBAL);
    case ARRAY:
        return CU(cuArray3DCreate)(&taken->array, &shape);
    case MIPMAP:
        return CU(cuMipmappedArrayCreate)(&taken->mipmap, &shape, 4);
    case MAPPED:
        return take_mapped(taken);
    case ORDERED:
        return CU(cuMemAllocAsync)(&taken->address, taken->size, CU_STREAM_PER_THREAD);
    case FROM_OWN_POOL:
        taken->pool = pool_on(taken->device, UINT64_MAX);
        result = CU(cuMemAllocFromPoolAsync)(&taken->address, taken->size, taken->pool, CU_STREAM_PER_THREAD);
        CU_MUST(CU(cuMemPoolDestroy)(taken->pool));
        return result;
    case IN_GRAPH:
        return run_graph(taken);
    case IN_OWN_CONTEXT:
        taken->context = device_context_create(taken->device);
        result = CU(cuMemAlloc)(&taken->address, taken->size);
        CU_MUST(result == CUDA_SUCCESS ? CU(cuCtxPopCurrent)(&taken->context) : CU(cuCtxDestroy)(taken->context));
        return result;
    default:
        return CU(cuMemAlloc)(&taken->address, taken->size);
    }
}

static CUresult give_back(const struct taken *taken)
{
    device_make_current(taken->device);
    switch (taken->way) {
    case ARRAY:
        return CU(cuArrayDestroy)(taken->array);
    case MIPMAP:
        return CU(cuMipmappedArrayDestroy)(taken->mipmap);
    case MAPPED:
        CU_MUST(CU(cuMemUnmap)(taken->address, taken->size));
        return CU(cuMemAddressFree)(taken->address, taken->size);
    case ORDERED:
    case FROM_OWN_POOL:
        return CU(cuMemFreeAsync)(taken->address, CU_STREAM_PER_THREAD);
    case IN_GRAPH:
        return CU(cuDeviceGraphMemTrim)(taken->device);
    case IN_OWN_CONTEXT:
        return CU(cuCtxDestroy)(taken->context);
    default:
        return CU(cuMemFree)(taken->address);
    }
}

static void step(struct taken *slot, unsigned short seed[3])
{
    if (slot->size > 0) {
        CU_MUST(give_back(slot));
        slot->size = 0;
        return;
    }
    slot->way = (enum way)(nrand48(seed) % N_WAYS);
    slot->device = (int)(nrand48(seed) % 2);
    uint64_t most = 64 * MIB >> nrand48(seed) % 12;
    slot->size = 1 + (uint64_t)nrand48(seed) % most;
    device_make_current(slot->device);
    CUresult result = take(slot);
    if (result != CUDA_SUCCESS) {
        assert_out_of_memory(result);
        slot->size = 0;
    }
}

static void *take_and_give_at_random(void *number)
{
    unsigned short seed[3] = {13, (unsigned short)(uintptr_t)number, 7};
    struct taken slots[N_SLOTS] = {0};

    for (unsigned i = 0; i < test_long_rounds(2000); i++)
        step(&slots[nrand48(seed) % N_SLOTS], seed);
    for (size_t i = 0; i < N_SLOTS; i++)
        if (slots[i].size > 0)
            step(&slots[i], seed);
    return NULL;
}

TEST_IN_JOB(a_random_run_of_every_call_ends_with_the_whole_limit_free, "--max-size 160MiB")
{
    run_threads(take_and_give_at_random);
    assert_true(own_figures(0).refusals > 0);
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++) {
        CUdeviceptr address;

        device_make_current(gpu);
        CU_MUST(CU(cuCtxSynchronize)());
        CU_MUST(CU(cuDeviceGraphMemTrim)(gpu));
        WAIT_UNTIL(own_figures(gpu).used == 0);
        must_allocate(160 * MIB);
        assert_out_of_memory(CU(cuMemAlloc)(&address, 1));
        assert_counted_on(gpu, 160 * MIB);
    }
}

/* ---- Exactly the limit ---- */

static void *take_a_quarter(void *unused)
{
    device_make_current(0);
    for (unsigned round = 0; round < test_long_rounds(300); round++) {
        pthread_barrier_wait(&together);
        CU_MUST(CU(cuMemFree)(must_allocate(16 * MIB)));
        CUdeviceptr address = must_allocate(16 * MIB);
        pthread_barrier_wait(&together);
        CU_MUST(CU(cuMemFree)(address));
        pthread_barrier_wait(&together);
        /* A refusal takes the unused charge back, so that the next round has to ask again. */
        assert_out_of_memory(CU(cuMemAlloc)(&address, 66 * MIB));
    }
    return unused;
}

TEST_IN_JOB(threads_that_ask_together_get_the_whole_limit, "--max-size 64MiB")
{
    run_threads(take_a_quarter);
    assert_counted(0);
    assert_int_equal(own_figures(0).peak, 64 * MIB);
}
