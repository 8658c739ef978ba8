/*
 * Stands for libcuda.so.1 and for NVML. Each function prints its name. Unlike the fake, it can be unloaded.
 * Built with FUTURE, it is a driver of version 14000, in which cuMemAlloc has a third form.
 */
#include "client/preload/hooks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* No real driver returns this. */
enum {
    STUB_RESULT = 7777
};

static int report(const char *symbol, void *a, void *b, void *c, void *d)
{
    if (getenv("STUB_SHOWS_ARGUMENTS"))
        printf("stub %s %p %p %p %p\n", symbol, a, b, c, d);
    else
        printf("stub %s\n", symbol);
    return STUB_RESULT;
}

#define STUB(symbol, ...)                                                                                              \
    EXPORTED int stub_##symbol(void *a, void *b, void *c, void *d) __asm__(#symbol);                                   \
    int stub_##symbol(void *a, void *b, void *c, void *d)                                                              \
    {                                                                                                                  \
        return report(#symbol, a, b, c, d);                                                                            \
    }

#if defined(NVML)
NVML_HOOKS(STUB)
#elif !defined(FUTURE)
CUDA_HOOKS(STUB)
STUB(cuInit)
#else
STUB(cuMemAlloc_v2)
STUB(cuMemAlloc_v3)
STUB(cuMemFree_v2)

static int unexported_total_mem(void)
{
    puts("stub without a symbol");
    return STUB_RESULT;
}

CUresult hook_cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                                  CUdriverProcAddressQueryResult *status)
{
    (void)flags, (void)status;
    *out = NULL;
    if (strcmp(name, "cuMemAlloc") == 0)
        *out = version < 14000 ? (void *)stub_cuMemAlloc_v2 : (void *)stub_cuMemAlloc_v3;
    if (strcmp(name, "cuMemFree") == 0)
        *out = (void *)stub_cuMemFree_v2;
    if (strcmp(name, "cuDeviceTotalMem") == 0)
        *out = (void *)unexported_total_mem;
    return version <= 14000 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
#endif
