/* The end of a context frees its allocations and arrays. Memory from cuMemCreate, pools and graphs outlives it. */
#include "client/preload/allocations.h"
#include "client/preload/pooled.h"

/* Comes after the driver's call, as pooled_before_end() comes before it. */
static void after_end(const struct ending *ending, bool has_ended)
{
    pooled_after_end(ending, has_ended);
    if (!has_ended || !ending->context)
        return;
    address_table_take_all(&pointers, ending->context, allocation_end);
    address_table_take_all(&arrays, ending->context, allocation_end);
    caches_refresh();
}

static CUresult destroy(cuCtxDestroy_call *call, CUcontext context)
{
    struct ending ending = pooled_before_end(context, false);
    CUresult result = call(context);

    after_end(&ending, result == CUDA_SUCCESS);
    return result;
}

CUresult hook_cuCtxDestroy(CUcontext context)
{
    return destroy(REAL(cuCtxDestroy), context);
}

CUresult hook_cuCtxDestroy_v2(CUcontext context)
{
    return destroy(REAL(cuCtxDestroy_v2), context);
}

/* It takes only the current context, which stays current unless this was its last user. */
CUresult hook_cuCtxDetach(CUcontext context)
{
    struct ending ending = pooled_before_end(context, false);
    CUresult result = REAL(cuCtxDetach)(context);
    CUcontext current;
    bool has_ended = result == CUDA_SUCCESS && REAL(cuCtxGetCurrent)(&current) == CUDA_SUCCESS && current != context;

    after_end(&ending, has_ended);
    return result;
}

static bool is_active(CUdevice device)
{
    unsigned flags;
    int active;

    return REAL(cuDevicePrimaryCtxGetState)(device, &flags, &active) == CUDA_SUCCESS && active;
}

/* NULL if nothing can have been counted in it. */
static CUcontext primary_context(CUdevice device)
{
    CUcontext context;

    if (!is_counting() || !account_find(device) || !is_active(device) ||
        REAL(cuDevicePrimaryCtxRetain)(&context, device) != CUDA_SUCCESS)
        return NULL;
    REAL(cuDevicePrimaryCtxRelease_v2)(device);
    return context;
}

static CUresult release(cuDevicePrimaryCtxRelease_call *call, CUdevice device)
{
    CUcontext context = primary_context(device);
    struct ending ending = pooled_before_end(context, true);
    CUresult result = call(device);
    bool has_ended = context && !is_active(device);

    after_end(&ending, has_ended);
    return result;
}

static CUresult reset(cuDevicePrimaryCtxReset_call *call, CUdevice device)
{
    CUcontext context = primary_context(device);
    struct ending ending = pooled_before_end(context, true);
    CUresult result = call(device);

    after_end(&ending, result == CUDA_SUCCESS);
    return result;
}

CUresult hook_cuDevicePrimaryCtxRelease(CUdevice device)
{
    return release(REAL(cuDevicePrimaryCtxRelease), device);
}

CUresult hook_cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    return release(REAL(cuDevicePrimaryCtxRelease_v2), device);
}

CUresult hook_cuDevicePrimaryCtxReset(CUdevice device)
{
    return reset(REAL(cuDevicePrimaryCtxReset), device);
}

CUresult hook_cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    return reset(REAL(cuDevicePrimaryCtxReset_v2), device);
}
