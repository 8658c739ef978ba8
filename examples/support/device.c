#include "examples/support/device.h"

#include <dlfcn.h>
#include <string.h>

#include "examples/support/example.h"

enum {
    BLOCKS = 256,
    THREADS = 256,
};

/* The driver's calls, declared here so that the examples build without cuda.h. */
static struct {
    int (*error_name)(int error, const char **name);
    int (*init)(unsigned flags);
    int (*get_device)(int *device, int ordinal);
    int (*retain_context)(void **context, int device);
    int (*set_context)(void *context);
    int (*upload)(void *to, const void *from, size_t size);
    int (*download)(void *to, const void *from, size_t size);
    int (*set)(void *to, unsigned char value, size_t size);
    int (*load_module)(void **module, const void *image);
    int (*get_function)(void **function, void *module, const char *name);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                  unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra);
} cuda;

static void check_cuda(int error)
{
    const char *name = "an unknown error";

    if (error == 0)
        return;
    cuda.error_name(error, &name);
    die("the CUDA driver gave %s (%d)", name, error);
}

static void *driver_call(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *call = driver ? dlsym(driver, name) : NULL;

    if (!call)
        die("%s", dlerror());
    return call;
}

static void start_driver(void)
{
    cuda.error_name = driver_call("cuGetErrorName");
    cuda.init = driver_call("cuInit");
    cuda.get_device = driver_call("cuDeviceGet");
    cuda.retain_context = driver_call("cuDevicePrimaryCtxRetain");
    cuda.set_context = driver_call("cuCtxSetCurrent");
    cuda.upload = driver_call("cuMemcpyHtoD_v2");
    cuda.download = driver_call("cuMemcpyDtoH_v2");
    cuda.set = driver_call("cuMemsetD8_v2");
    cuda.load_module = driver_call("cuModuleLoadData");
    cuda.get_function = driver_call("cuModuleGetFunction");
    cuda.launch = driver_call("cuLaunchKernel");
    check_cuda(cuda.init(0));
}

static void *module; /* of the current GPU; a program has one image */

/* As cudaSetDevice. */
static void use_gpu(int gpu)
{
    static int current = GPUPOOL_HOST;
    void *context;
    int device;

    if (gpu == current)
        return;
    start_driver();
    check_cuda(cuda.get_device(&device, gpu));
    check_cuda(cuda.retain_context(&context, device));
    check_cuda(cuda.set_context(context));
    current = gpu;
    module = NULL;
}

void copy_to_device(int device, void *to, const void *from, size_t size)
{
    if (device == GPUPOOL_HOST) {
        memcpy(to, from, size);
        return;
    }
    use_gpu(device);
    check_cuda(cuda.upload(to, from, size));
}

void copy_from_device(int device, void *to, const void *from, size_t size)
{
    if (device == GPUPOOL_HOST) {
        memcpy(to, from, size);
        return;
    }
    use_gpu(device);
    check_cuda(cuda.download(to, from, size));
}

void set_on_gpu(int gpu, void *to, unsigned char value, size_t size)
{
    use_gpu(gpu);
    check_cuda(cuda.set(to, value, size));
}

void launch(int gpu, const void *image, const char *kernel, void **parameters)
{
    void *function;

    if (!image)
        die("nvcc was not found when this example was built, so it runs on host memory only");
    use_gpu(gpu);
    if (!module)
        check_cuda(cuda.load_module(&module, image));
    check_cuda(cuda.get_function(&function, module, kernel));
    check_cuda(cuda.launch(function, BLOCKS, 1, 1, THREADS, 1, 1, 0, NULL, parameters, NULL));
}
