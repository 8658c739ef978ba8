/* cuGetProcAddress, through which NVIDIA's Python bindings find every other call. It works at any time. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "tests/fakecuda/call.h"

/* From these versions on, the name means a call with other parameters than the one that the fake has. */
static const struct {
    const char *name;
    int since;
} newer_forms[] = {
    {"cuCtxCreate", 11040},
    {"cuStreamGetCtx", 12050},
    {"cuCtxGetDevice", 13000},
    {"cuCtxSynchronize", 13000},
};

/* Stands for every call that the fake lacks, since bindings that find no function may refuse to load at all. */
static CUresult not_supported(void)
{
    return CUDA_ERROR_NOT_SUPPORTED;
}

static void *own_symbol(const char *name, const char *suffix)
{
    char full_name[128];
    Dl_info self;

    if (!dladdr((void *)not_supported, &self))
        fatal("cannot find the fake's own file");
    void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    if (!library)
        fatal("cannot open the fake's own file");
    (void)snprintf(full_name, sizeof(full_name), "%s%s", name, suffix);
    void *symbol = dlsym(library, full_name);
    dlclose(library);
    return symbol;
}

static void *find_call(const char *name, int version)
{
    for (size_t i = 0; i < sizeof(newer_forms) / sizeof(*newer_forms); i++) {
        if (strcmp(name, newer_forms[i].name) == 0 && version >= newer_forms[i].since)
            return NULL;
    }
    /* Where there is a _v2, the plain name is a trap for the old ABI. */
    void *call = own_symbol(name, "_v2");
    return call ? call : own_symbol(name, "");
}

CUresult cuGetProcAddress_v2(const char *name, void **out, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status)
{
    REQUIRE(name && out && flags <= CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, CUDA_ERROR_INVALID_VALUE);
    /* The fake has none of the variants in which a NULL stream means the thread's own. */
    REQUIRE(flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, CUDA_ERROR_NOT_SUPPORTED);
    *out = NULL;
    if (strncmp(name, "cu", strlen("cu")) == 0) {
        void *call = find_call(name, version);
        *out = call ? call : (void *)not_supported;
    }
    if (status)
        *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
