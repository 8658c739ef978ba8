/*
 * Stands for libcuda.so.1, with the fake driver behind it. It has only the calls that a wake and a sleep make, and
 * passes them on. On a thread that has made it idle they return at once, with the answers that they last gave there.
 */
#include <cuda.h>
#include <dlfcn.h>

#include "tests/bench/resident/thin_driver.h"

#define DRIVER(symbol, ...)                                                                                            \
    __attribute__((visibility("default"))) CUresult thin_##symbol(__VA_ARGS__) __asm__(#symbol);                       \
    CUresult thin_##symbol(__VA_ARGS__)

#define FAKE(symbol) ((__typeof__(&thin_##symbol))dlsym(RTLD_NEXT, #symbol))

static _Thread_local struct {
    bool idle;
    CUcontext context;
    unsigned long long id;
    unsigned flags;
    int active;
} thread;

void thin_driver_set_idle(bool idle)
{
    thread.idle = idle;
}

DRIVER(cuCtxGetCurrent, CUcontext *out)
{
    CUresult result = thread.idle ? CUDA_SUCCESS : FAKE(cuCtxGetCurrent)(&thread.context);

    *out = thread.context;
    return result;
}

DRIVER(cuCtxGetId, CUcontext context, unsigned long long *out)
{
    CUresult result = thread.idle ? CUDA_SUCCESS : FAKE(cuCtxGetId)(context, &thread.id);

    *out = thread.id;
    return result;
}

DRIVER(cuDevicePrimaryCtxGetState, CUdevice device, unsigned *flags, int *active)
{
    CUresult result =
        thread.idle ? CUDA_SUCCESS : FAKE(cuDevicePrimaryCtxGetState)(device, &thread.flags, &thread.active);

    *flags = thread.flags;
    *active = thread.active;
    return result;
}

DRIVER(cuCtxRecordEvent, CUcontext context, CUevent event)
{
    return thread.idle ? CUDA_SUCCESS : FAKE(cuCtxRecordEvent)(context, event);
}
