#include "tests/gpu/kernels.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    THREADS = 512 /* in one block, which leaves the rest of the GPU to whatever should overtake it */
};

static CUfunction fill, add, count;

#define PARAMETER(type, index) (*(type *)parameters[index])

static unsigned char *kernel_memory(CUdeviceptr address, size_t size, bool writable)
{
    return CU(fakecuda_kernel_memory)(address, size, writable);
}

/* The fake runs all work as late as it can, so the stand-ins need not dawdle. */
static void fill_stand_in(void **parameters)
{
    unsigned char *to = kernel_memory(PARAMETER(CUdeviceptr, 0), PARAMETER(size_t, 1), true);

    if (to)
        memset(to, PARAMETER(unsigned char, 2), PARAMETER(size_t, 1));
}

static void add_stand_in(void **parameters)
{
    size_t size = PARAMETER(size_t, 2);
    unsigned char *to = kernel_memory(PARAMETER(CUdeviceptr, 0), size, true);
    const unsigned char *from = kernel_memory(PARAMETER(CUdeviceptr, 1), size, false);

    for (size_t i = 0; to && from && i < size; i++)
        to[i] = from[i] + PARAMETER(unsigned char, 3);
}

static void count_stand_in(void **parameters)
{
    uint64_t *word = (void *)kernel_memory(PARAMETER(CUdeviceptr, 0), sizeof(*word), true);

    if (word)
        ++*word;
}

static void register_stand_ins(void)
{
    const size_t address = sizeof(CUdeviceptr), size = sizeof(size_t), ms = sizeof(unsigned);

    CU(fakecuda_register_kernel)("fill", fill_stand_in, (size_t[]){address, size, 1, ms, 0});
    CU(fakecuda_register_kernel)("add", add_stand_in, (size_t[]){address, address, size, 1, ms, 0});
    CU(fakecuda_register_kernel)("count", count_stand_in, (size_t[]){address, ms, 0});
}

void kernels_load(void)
{
    struct path path = program_path("kernels.fatbin");
    CUmodule module = NULL;

    if (device_is_fake())
        register_stand_ins();
    else if (access(path.chars, R_OK) != 0)
        skip_because("there is no %s: the build found no nvcc", path.chars);
    char *image = file_read(path.chars);
    CU_MUST(CU(cuModuleLoadData)(&module, image));
    CU_MUST(CU(cuModuleGetFunction)(&fill, module, "fill"));
    CU_MUST(CU(cuModuleGetFunction)(&add, module, "add"));
    CU_MUST(CU(cuModuleGetFunction)(&count, module, "count"));
    free(image);
}

static CUresult launch(CUfunction function, unsigned threads, CUstream stream, void **parameters)
{
    return CU(cuLaunchKernel)(function, 1, 1, 1, threads, 1, 1, 0, stream, parameters, NULL);
}

CUresult kernel_fill(CUdeviceptr to, size_t size, unsigned char value, unsigned delay_ms, CUstream stream)
{
    return launch(fill, THREADS, stream, (void *[]){&to, &size, &value, &delay_ms});
}

CUresult kernel_add(CUdeviceptr to, CUdeviceptr from, size_t size, unsigned char addend, unsigned delay_ms,
                    CUstream stream)
{
    return launch(add, THREADS, stream, (void *[]){&to, &from, &size, &addend, &delay_ms});
}

CUresult kernel_count(CUdeviceptr word, unsigned duration_ms, CUstream stream)
{
    return launch(count, 1, stream, (void *[]){&word, &duration_ms});
}
