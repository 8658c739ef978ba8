/*
 * During a graph capture the driver refuses even some questions, such as a pool's size, and spoils the capture. It does
 * so for another thread's capture too. So what the program has not asked for itself is done in relaxed mode.
 */
#pragma once

#include "client/preload/hooks.h"

/* Returns the thread's mode, for capture_mode_restore(). If the driver does not answer, that is relaxed mode. */
static inline CUstreamCaptureMode capture_mode_relax(void)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    REAL(cuThreadExchangeStreamCaptureMode)(&mode);
    return mode;
}

static inline void capture_mode_restore(CUstreamCaptureMode mode)
{
    if (mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        REAL(cuThreadExchangeStreamCaptureMode)(&mode);
}
