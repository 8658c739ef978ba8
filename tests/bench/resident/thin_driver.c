/*
 * Stands for libcuda.so.1, with the fake driver behind it. It has only the calls that a wake and a sleep make, and
 * passes them on. On a thread that has made it idle they return at once, with the answers that they last gave there.
 */
#include <cuda.h>
#include <dlfcn.h>
#include <stdbool.h>

#include "tests/bench/resident/thin_driver.h"
#include "tests/fakecuda/fakecuda.h"

#define DRIVER(symbol, ...)                                                                                            \
    __attribute__((visibility("default"))) CUresult thin_##symbol(__VA_ARGS__) __asm__(#symbol);                       \
    CUresult thin_##symbol(__VA_ARGS__)

#define FAKE(symbol) ((__typeof__(&thin_##symbol))dlsym(RTLD_NEXT, #symbol))

static _Thread_local struct {
    bool idle;
    uint64_t idle_calls;
    CUcontext context;
    unsigned long long id;
    unsigned flags[FAKECUDA_GPUS];
    int active[FAKECUDA_GPUS];
    CUstreamCaptureStatus capture;
} thread;

#define UNLESS_IDLE(symbol, ...) (thread.idle ? (thread.idle_calls++, CUDA_SUCCESS) : FAKE(symbol)(__VA_ARGS__))

void thin_driver_begin_idling(void)
{
    thread.idle = true;
    thread.idle_calls = 0;
}

uint64_t thin_driver_end_idling(void)
{
    thread.idle = false;
    return thread.idle_calls;
}

DRIVER(cuCtxGetCurrent, CUcontext *out)
{
    CUresult result = UNLESS_IDLE(cuCtxGetCurrent, &thread.context);

    *out = thread.context;
    return result;
}

DRIVER(cuCtxGetId, CUcontext context, unsigned long long *out)
{
    CUresult result = UNLESS_IDLE(cuCtxGetId, context, &thread.id);

    *out = thread.id;
    return result;
}

DRIVER(cuDevicePrimaryCtxGetState, CUdevice device, unsigned *flags, int *active)
{
    CUresult result = UNLESS_IDLE(cuDevicePrimaryCtxGetState, device, &thread.flags[device], &thread.active[device]);

    *flags = thread.flags[device];
    *active = thread.active[device];
    return result;
}

DRIVER(cuStreamIsCapturing, CUstream stream, CUstreamCaptureStatus *out)
{
    CUresult result = UNLESS_IDLE(cuStreamIsCapturing, stream, &thread.capture);

    *out = thread.capture;
    return result;
}

DRIVER(cuCtxRecordEvent, CUcontext context, CUevent event)
{
    return UNLESS_IDLE(cuCtxRecordEvent, context, event);
}
