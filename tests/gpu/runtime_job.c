/* A workload for jobs/compare: each way to take memory from NVIDIA's static runtime. It knows nothing of gpupool. */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

#define SIZE ((size_t)256 << 20)
#define SIDE 8192 /* of a square of floats that has SIZE bytes */
#define SMALL ((size_t)1 << 20)

#define CHECK(call) check(call, #call)

static void check(cudaError_t error, const char *call)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s gave error %d\n", call, (int)error);
        exit(1);
    }
}

static void mark(const char *name, size_t held)
{
    size_t free_bytes, total;

    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemGetInfo(&free_bytes, &total));
    printf("mark %s %zu %zu\n", name, total - free_bytes, held);
    fflush(stdout);
    if (getchar() != '\n')
        exit(1);
}

static void print_result(const char *name, const char *memory, size_t size)
{
    unsigned char first, last;

    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(&first, memory, 1, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpy(&last, memory + size - 1, 1, cudaMemcpyDeviceToHost));
    printf("result %s %d %d\n", name, first, last);
}

/* The fill also moves managed memory to the GPU. */
static void use(const char *name, void *memory)
{
    static int value;

    CHECK(cudaMemset(memory, ++value, SIZE));
    print_result(name, memory, SIZE);
    mark(name, SIZE);
}

/* Makes the context. With --pool, the allocation keeps the daemon's context alive too. */
static void start(const char *name)
{
    void *kept;

    CHECK(cudaMalloc(&kept, SMALL));
    CHECK(cudaMemset(kept, 0, SMALL));
    mark(name, SMALL);
}

static void take_linear_memory(void)
{
    void *memory;
    size_t pitch;

    CHECK(cudaMalloc(&memory, SIZE));
    use("malloc", memory);
    CHECK(cudaFree(memory));

    CHECK(cudaMallocPitch(&memory, &pitch, SIDE * sizeof(float) + 1, SIDE));
    use("pitch", memory);
    CHECK(cudaFree(memory));

    CHECK(cudaMallocManaged(&memory, SIZE, cudaMemAttachGlobal));
    use("managed", memory);
    CHECK(cudaFree(memory));
    mark("linear-freed", 0);
}

static void take_an_array(void)
{
    const struct cudaChannelFormatDesc floats = {.x = 32, .f = cudaChannelFormatKindFloat};
    cudaArray_t array;

    CHECK(cudaMallocArray(&array, &floats, SIDE, SIDE, 0));
    mark("array", SIZE);
    CHECK(cudaFreeArray(array));
    mark("array-freed", 0);
}

static void take_from_a_pool(cudaStream_t stream)
{
    void *memory;

    CHECK(cudaMallocAsync(&memory, SIZE, stream));
    CHECK(cudaDeviceSynchronize());
    use("async", memory);
    CHECK(cudaFreeAsync(memory, stream));
    mark("async-freed", 0);
}

static void take_in_a_graph(cudaStream_t stream)
{
    void *memory;
    cudaGraph_t graph;
    cudaGraphExec_t executable;

    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    CHECK(cudaMallocAsync(&memory, SIZE, stream));
    CHECK(cudaMemsetAsync(memory, 99, SIZE, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
    CHECK(cudaGraphLaunch(executable, stream));
    print_result("graph", memory, SIZE);
    mark("graph", SIZE);

    CHECK(cudaFree(memory));
    CHECK(cudaGraphExecDestroy(executable));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaDeviceGraphMemTrim(0));
    mark("graph-freed", 0);
}

static void try_too_much(size_t size)
{
    void *memory = NULL;
    size_t free_bytes, total;

    CHECK(cudaMemGetInfo(&free_bytes, &total));
    printf("total %zu\n", total);

    cudaError_t error = cudaMalloc(&memory, size);
    puts(error == cudaErrorMemoryAllocation ? "refused" : "granted");
    if (error != cudaErrorMemoryAllocation) {
        CHECK(error);
        CHECK(cudaFree(memory));
    }
}

static void lose_in_a_reset(void)
{
    void *memory;

    CHECK(cudaMalloc(&memory, SIZE));
    use("before-reset", memory);
    CHECK(cudaDeviceReset());
    start("after-reset");
}

int main(int argc, char **argv)
{
    cudaStream_t stream;

    if (argc != 2)
        return 2;
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    start("start");
    take_linear_memory();
    take_an_array();
    take_from_a_pool(stream);
    take_in_a_graph(stream);
    try_too_much(strtoull(argv[1], NULL, 10));
    lose_in_a_reset();
    return 0;
}
