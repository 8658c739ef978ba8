#include "client/preload/real.h"

#include <dlfcn.h>
#include <errno.h>

#include "client/preload/loader.h"

enum {
    NVML_FUNCTION_NOT_FOUND = 13
};

void *_Atomic real_calls[CALL_COUNT];

/* These stand in for functions of any parameters. On both of our processors it is the caller that removes those. */
static CUresult missing_in_cuda(void)
{
    return CUDA_ERROR_NOT_FOUND;
}

static nvml_result missing_in_nvml(void)
{
    return NVML_FUNCTION_NOT_FOUND;
}

/* The loader knows a library by its SONAME too, whatever path or scope it was opened with. */
static void *find_in_driver(const struct call *call, void *(*find)(void *handle, const char *name))
{
    void *driver = dlopen(call->nvml ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver)
        return NULL;

    void *found = find(driver, call->symbol);
    dlclose(driver);
    return found;
}

void *real_in_driver(const struct call *call)
{
    return find_in_driver(call, loader_find);
}

static void *find_next(const struct call *call)
{
    void *next = loader_find(RTLD_NEXT, call->symbol);
    void *drivers = real_in_driver(call);

    if (next && next != drivers)
        return next;

    /* A later tool may wrap the function through its dlsym alone. If that only searches again, it may find us. */
    void *wrapped = find_in_driver(call, loader_find_through_others);
    return wrapped && wrapped != call->hook ? wrapped : drivers;
}

/* Programs close the driver and NVML, and open them again. So the library of a kept function is never unloaded. */
static void keep(enum call_index index, void *function)
{
    Dl_info info;

    if (dladdr(function, &info))
        dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    real_calls[index] = function;
}

/* The program is in a call of the driver's, and must not find the traces of our search afterwards. */
static void *find_and_keep(enum call_index index, void *fallback)
{
    int saved_errno = errno;
    void *found = find_next(&table[index]);

    if (!found)
        found = fallback;
    if (found)
        keep(index, found);
    dlerror();
    errno = saved_errno;
    return found;
}

void *real_call_find(enum call_index index)
{
    void *found = find_and_keep(index, NULL);

    if (found)
        return found;
    return table[index].nvml ? (void *)missing_in_nvml : (void *)missing_in_cuda;
}

void real_offer(const struct call *call, void *function)
{
    enum call_index index = (enum call_index)(call - table);

    if (!real_calls[index] && function != call->hook)
        find_and_keep(index, function);
}
