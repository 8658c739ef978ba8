/*
 * A CUDA program that knows nothing of gpupool. For each line of its standard input, a number of bytes, it allocates
 * that much and prints the driver's result. It fails if the last allocation did.
 */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
    CUresult result = CUDA_SUCCESS;
    CUcontext context;
    CUdeviceptr memory;

    if (cuInit(0) != CUDA_SUCCESS || cuDevicePrimaryCtxRetain(&context, 0) != CUDA_SUCCESS ||
        cuCtxSetCurrent(context) != CUDA_SUCCESS)
        return 2;
    for (char line[32]; fgets(line, sizeof(line), stdin);) {
        result = cuMemAlloc(&memory, strtoull(line, NULL, 10));
        printf("%d\n", (int)result);
        fflush(stdout);
    }
    return result == CUDA_SUCCESS ? EXIT_SUCCESS : EXIT_FAILURE;
}
