// An ordinary CUDA program, in which cudaMalloc and cudaFree have been replaced and nothing else.
#include <gpupool/gpupool.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    COUNT = 1 << 16,
    ROUNDS = 20,
    SLOW_CYCLES = 10000000
};

static void check(int error, const char *call)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "%s gave error %d. %s\n", call, error, gpupool_last_error());
    exit(1);
}

#define CHECK(call) check(call, #call)

static __global__ void fill(int *to, int value, long long dawdle_cycles)
{
    for (long long start = clock64(); clock64() - start < dawdle_cycles;)
        continue;
    for (unsigned i = threadIdx.x; i < COUNT; i += blockDim.x)
        to[i] = value;
}

// cudaFree waits for every stream, so a program may free what a non-blocking stream is still writing.
static void free_under_a_kernel(cudaStream_t slow, int value)
{
    static int copy[COUNT];
    int *abandoned, *kept;

    CHECK(gpupool_cuda_malloc((void **)&abandoned, sizeof(copy)));
    fill<<<1, 256, 0, slow>>>(abandoned, -1, SLOW_CYCLES);
    CHECK(gpupool_cuda_free(abandoned));
    CHECK(gpupool_cuda_malloc((void **)&kept, sizeof(copy)));
    fill<<<1, 256>>>(kept, value, 0);
    CHECK(cudaGetLastError());
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaMemcpy(copy, kept, sizeof(copy), cudaMemcpyDeviceToHost));
    CHECK(gpupool_cuda_free(kept));
    for (int found : copy) {
        if (found != value) {
            fprintf(stderr, "found %d instead of %d\n", found, value);
            exit(1);
        }
    }
}

int main()
{
    for (int life = 0; life < 2; life++) {
        cudaStream_t slow;

        CHECK(cudaStreamCreateWithFlags(&slow, cudaStreamNonBlocking));
        for (int round = 0; round < ROUNDS; round++)
            free_under_a_kernel(slow, round);
        CHECK(cudaStreamDestroy(slow));
        CHECK(cudaDeviceReset());
    }
    return 0;
}
