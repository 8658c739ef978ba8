/* cuGetProcAddress, through which NVIDIA's runtime and bindings find every other call. It works at any time. */
#include <string.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/forms.h"
#include "tests/fakecuda/machine.h"

enum {
    LAST_VERSION_BEFORE_THE_FUTURE = 13000
};

/* Stands for every call that the fake lacks, since bindings that find no function may refuse to load at all. */
static CUresult not_supported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

static int future_alloc(uint64_t *address, uint64_t flags, size_t size)
{
    return (int)(flags == 0 ? cuMemAlloc_v2((CUdeviceptr *)address, size) : CUDA_ERROR_INVALID_VALUE);
}

/* An underscore marks the symbol of one form, which is no name to ask for. */
static bool could_be_a_call(const char *name)
{
    return strncmp(name, "cu", 2) == 0 && name[2] >= 'A' && name[2] <= 'Z' && !strchr(name, '_');
}

static CUdriverProcAddressQueryResult find(const char *name, int version, bool per_thread, void **out)
{
    bool is_known = false;
    *out = NULL;
    for (const struct form *form = forms; form < forms + form_count; form++) {
        if (strcmp(form->name, name) != 0)
            continue;
        is_known = true;
        if (form->since <= version && (per_thread || !form->per_thread))
            *out = (void *)form->function;
    }
    if (!is_known && could_be_a_call(name))
        *out = (void *)not_supported;
    if (*out)
        return CU_GET_PROC_ADDRESS_SUCCESS;
    return is_known ? CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
}

CUresult cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    pthread_mutex_lock(&driver_lock);
    (void)machine_join();
    int driver_version = (int)setting(FAKECUDA_DRIVER_VERSION);
    bool in_the_future = setting(FAKECUDA_FUTURE_ALLOC) && version > LAST_VERSION_BEFORE_THE_FUTURE;
    pthread_mutex_unlock(&driver_lock);

    REQUIRE(name && out && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM && version <= driver_version,
            CUDA_ERROR_INVALID_VALUE);
    CUdriverProcAddressQueryResult found =
        find(name, version, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, out);
    if (in_the_future && strcmp(name, "cuMemAlloc") == 0)
        *out = (void *)(fakecuda_future_alloc *){future_alloc};
    if (status)
        *status = found;
    return CUDA_SUCCESS;
}

/* This form has no status, so its result tells of a name that was not found. */
EXPORT(cuGetProcAddress, const char *name, void **out, int version, cuuint64_t flags)
{
    TRY(cuGetProcAddress_v2(name, out, version, flags, NULL));
    return *out ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* The tables are undocumented. Without them NVIDIA's runtime gives up, once it has made its look-ups. */
CUresult cuGetExportTable(const void **out, const CUuuid *id)
{
    ENTER(NEEDS_NOTHING);
    REQUIRE(out && id, CUDA_ERROR_INVALID_VALUE);
    *out = NULL;
    return CUDA_ERROR_NOT_SUPPORTED;
}
