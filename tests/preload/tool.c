/*
 * Somebody else's interposer of one function, which prints its NAME and calls on. It is built in several ways:
 *   BY_HANDLE    it finds the driver's function in the driver's handle, and not by RTLD_NEXT
 *   HOOKS_DLSYM  it answers dlsym with its wrapper
 *   HIDDEN       it does not export the wrapper
 */
#include "tests/preload/helper.h"

typedef int total_mem_call(size_t *total, int device);

#ifdef HOOKS_DLSYM
static total_mem_call *behind_dlsym;
#endif

static int wrapper(size_t *total, int device)
{
#ifdef BY_HANDLE
    void *where = dlopen("libcuda.so.1", RTLD_NOW);
#else
    void *where = RTLD_NEXT;
#endif
#ifdef HOOKS_DLSYM
    total_mem_call *next = behind_dlsym ? behind_dlsym : (total_mem_call *)libc_dlsym()(where, "cuDeviceTotalMem_v2");
#else
    total_mem_call *next = (total_mem_call *)dlsym(where, "cuDeviceTotalMem_v2");
#endif

    puts(NAME);
    return next ? next(total, device) : -1;
}

#ifndef HIDDEN
int cuDeviceTotalMem_v2(size_t *total, int device)
{
    return wrapper(total, device);
}
#endif

#ifdef HOOKS_DLSYM
VISIBLE void *dlsym(void *handle, const char *name)
{
    if (handle == RTLD_NEXT || handle == RTLD_DEFAULT || !same_text(name, "cuDeviceTotalMem_v2"))
        return libc_dlsym()(handle, name);

    behind_dlsym = (total_mem_call *)libc_dlsym()(handle, name);
    return behind_dlsym ? (void *)wrapper : NULL;
}
#endif
