/* Making calls of the driver in another context than the thread's own. */
#pragma once

#include <stdbool.h>

#include "client/preload/hooks.h"

/* Makes the context current unless it is. If that succeeds, context_leave() must follow. */
static inline CUresult context_enter(CUcontext context, bool *pushed)
{
    CUcontext current = NULL;
    CUresult result = REAL(cuCtxGetCurrent)(&current);

    *pushed = result == CUDA_SUCCESS && current != context;
    return *pushed ? REAL(cuCtxPushCurrent_v2)(context) : result;
}

static inline void context_leave(bool pushed)
{
    CUcontext popped;

    if (pushed)
        REAL(cuCtxPopCurrent_v2)(&popped);
}
