/* Modules and kernels: any image loads, and its kernels are the stand-ins that tests have registered. */
#include <string.h>

#include "tests/fakecuda/handle.h"
#include "tests/fakecuda/stream.h"

enum {
    MAX_PARAMETER_BYTES = 4096,
    MAX_THREADS_PER_BLOCK = 1024
};

static struct kernel *kernels;
static struct handles modules = HANDLES("module", 6);

void fakecuda_register_kernel(const char *name, fakecuda_kernel *stand_in, const size_t *sizes)
{
    struct kernel *kernel = zalloc(sizeof(*kernel));
    size_t length = strlen(name) + 1;
    kernel->name = memcpy(zalloc(length), name, length);
    kernel->stand_in = stand_in;
    for (size_t i = 0, total = 0; sizes[i] != 0; i++) {
        total += round_up(sizes[i], PARAMETER_ALIGNMENT);
        if (i == MAX_KERNEL_PARAMETERS || total > MAX_PARAMETER_BYTES)
            fatal("the parameters of %s are too many or too large", name);
        kernel->sizes[i] = sizes[i];
    }
    pthread_mutex_lock(&driver_lock);
    kernel->next = kernels;
    kernels = kernel;
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuModuleLoadData(CUmodule *out, const void *image)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(out && image, CUDA_ERROR_INVALID_VALUE);
    *out = as_pointer(handle_new(&modules, context_current()));
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(handle_get(&modules, (uintptr_t)module), CUDA_ERROR_INVALID_HANDLE);
    handle_free(&modules, (uintptr_t)module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out && name, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(handle_get(&modules, (uintptr_t)module), CUDA_ERROR_INVALID_HANDLE);
    struct kernel *kernel = kernels;
    while (kernel && strcmp(kernel->name, name) != 0)
        kernel = kernel->next;
    REQUIRE(kernel, CUDA_ERROR_NOT_FOUND);
    *out = (CUfunction)kernel;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream handle, void **parameters,
                        void **extra)
{
    ENTER(NEEDS_CONTEXT);
    (void)shared_bytes;
    const struct kernel *kernel = kernels;
    while (kernel && kernel != (const struct kernel *)function)
        kernel = kernel->next;
    REQUIRE(kernel, CUDA_ERROR_INVALID_HANDLE);
    uint64_t threads = (uint64_t)block_x * block_y * block_z;
    REQUIRE(grid_x && grid_y && grid_z && threads > 0 && threads <= MAX_THREADS_PER_BLOCK, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(!extra && (parameters || kernel->sizes[0] == 0), CUDA_ERROR_INVALID_VALUE);
    struct stream *stream = NULL;
    TRY(stream_use(handle, &stream));

    unsigned char data[MAX_PARAMETER_BYTES] = {0};
    struct operation launch = {.kind = OPERATION_KERNEL, .kernel = kernel};
    for (size_t i = 0; parameters && kernel->sizes[i] != 0; i++) {
        memcpy(data + launch.data_size, parameters[i], kernel->sizes[i]);
        launch.data_size += round_up(kernel->sizes[i], PARAMETER_ALIGNMENT);
    }
    return stream_submit(stream, &launch, data);
}
