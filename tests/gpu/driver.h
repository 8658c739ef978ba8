/* Driver calls with cuda.h's types, in a program that also starts, and can report a skip, where there is no driver. */
#pragma once

#include <cuda.h>

#include "tests/support/check.h"
#include "tests/support/device.h"

/* CU(cuMemAlloc)(&address, size). cuda.h turns the name into the versioned one before it is quoted. */
#define CU(function) ((__typeof__(&function))device_driver_symbol(CU_QUOTE(function)))
#define CU_QUOTE(name) #name

#define CU_MUST(call) driver_check(call, #call, __FILE__, __LINE__)

static inline void driver_check(CUresult result, const char *call, const char *file, int line)
{
    if (result != CUDA_SUCCESS)
        die("%s:%d: %s gave CUDA error %d", file, line, call, (int)result);
}
