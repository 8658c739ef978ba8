/* Makes NVIDIA's runtime start. On the fake it then gives up, and closes the driver. */
#include <cuda_runtime_api.h>

int main(void)
{
    void *memory;

    return cudaMallocAsync(&memory, 1, NULL) == cudaSuccess;
}
