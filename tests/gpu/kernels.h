/* Launches the kernels of kernels.cu in the current context; on the fake driver, their stand-ins. */
#pragma once

#include "tests/gpu/driver.h"

/* Loading may wait for the whole context, so do it before closing a gate. Skips the test if nvcc built no kernels. */
void kernels_load(void);

/* Dawdles for delay_ms, and only then writes. */
CUresult kernel_fill(CUdeviceptr to, size_t size, unsigned char value, unsigned delay_ms, CUstream stream);
/* to[i] = from[i] + addend, byte by byte, after delay_ms. */
CUresult kernel_add(CUdeviceptr to, CUdeviceptr from, size_t size, unsigned char addend, unsigned delay_ms,
                    CUstream stream);
/* Keeps adding one to a 64-bit word, for duration_ms. */
CUresult kernel_count(CUdeviceptr word, unsigned duration_ms, CUstream stream);
