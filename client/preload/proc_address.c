/*
 * cuGetProcAddress, by which the runtime finds every function, this one included. A name stands for several functions:
 * the version chooses the parameters, and the flags choose the meaning of a NULL stream.
 */
#include "client/preload/real.h"
#include "client/preload/table.h"

/* The table has every form of its functions up to this version of CUDA. */
enum {
    NEWEST_KNOWN_VERSION = 13000
};

/* A newer driver may have a form with other parameters, which no hook could stand in for. */
static bool is_known_form(const char *name, int version, cuuint64_t flags, const void *function)
{
    void *known = NULL;

    return version <= NEWEST_KNOWN_VERSION ||
           (REAL(cuGetProcAddress_v2)(name, &known, NEWEST_KNOWN_VERSION, flags, NULL) == CUDA_SUCCESS &&
            known == function);
}

static void substitute_hook(const char *name, void **function, int version, cuuint64_t flags)
{
    /* The driver answers an unknown name with success, and no function. */
    if (!name || !function || !*function)
        return;

    const struct call *call = table_find_name(name, version, flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM);
    if (call && is_known_form(name, version, flags, *function)) {
        real_offer(call, *function);
        *function = call->hook;
    }
}

CUresult hook_cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags)
{
    CUresult result = REAL(cuGetProcAddress)(name, out, version, flags);

    if (result == CUDA_SUCCESS)
        substitute_hook(name, out, version, flags);
    return result;
}

CUresult hook_cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                                  CUdriverProcAddressQueryResult *status)
{
    CUresult result = REAL(cuGetProcAddress_v2)(name, out, version, flags, status);

    if (result == CUDA_SUCCESS)
        substitute_hook(name, out, version, flags);
    return result;
}
