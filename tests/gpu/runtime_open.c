/*
 * A plain CUDA runtime program, which knows nothing of gpupool. It opens the cudaIpcMemHandle_t in FILE, checks that
 * the SIZE bytes at OFFSET all hold VALUE, and overwrites them with VALUE + 1.
 */
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>

static void check(cudaError_t error, const char *call)
{
    if (error == cudaSuccess)
        return;
    fprintf(stderr, "%s gave error %d\n", call, (int)error);
    exit(1);
}

#define CHECK(call) check(call, #call)

int main(int argc, char **argv)
{
    cudaIpcMemHandle_t handle;
    FILE *file = argc == 5 ? fopen(argv[1], "rb") : NULL;

    if (!file || fread(&handle, sizeof(handle), 1, file) != 1 || fclose(file) != 0) {
        fputs("usage: runtime-open FILE OFFSET SIZE VALUE\n", stderr);
        return 2;
    }
    size_t offset = strtoull(argv[2], NULL, 10), size = strtoull(argv[3], NULL, 10), right = 0;
    int value = (int)strtol(argv[4], NULL, 10);
    unsigned char *copy = malloc(size);
    void *base = NULL;

    CHECK(copy ? cudaSuccess : cudaErrorMemoryAllocation);
    CHECK(cudaIpcOpenMemHandle(&base, handle, cudaIpcMemLazyEnablePeerAccess));
    CHECK(cudaMemcpy(copy, (char *)base + offset, size, cudaMemcpyDeviceToHost));
    CHECK(cudaMemset((char *)base + offset, value + 1, size));
    CHECK(cudaDeviceSynchronize());
    CHECK(cudaIpcCloseMemHandle(base));
    while (right < size && copy[right] == value)
        right++;
    if (right < size)
        fprintf(stderr, "byte %zu is %d, not %d\n", right, copy[right], value);
    free(copy);
    return right < size;
}
