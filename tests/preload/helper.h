/* What the helper programs and libraries have in common. */
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define VISIBLE __attribute__((visibility("default")))

/* The function that the tools wrap. */
VISIBLE int cuDeviceTotalMem_v2(size_t *total, int device);

/* For hooks of dlsym, which a sanitizer calls before its strcmp works. */
static inline bool same_text(const char *a, const char *b)
{
    while (*a && *a == *b)
        a++, b++;
    return *a == *b;
}

/* The C library's, past every hook. */
static inline void *(*libc_dlsym(void))(void *handle, const char *name)
{
#ifdef __x86_64__
    return (void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
#else
    return (void *(*)(void *, const char *))dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
#endif
}

/* The name of the file that holds the address, without its folder. */
static inline const char *file_of(const void *address)
{
    Dl_info info;

    return address && dladdr(address, &info) ? basename(info.dli_fname) : "none";
}

static inline const char *symbol_at(const void *address)
{
    Dl_info info;

    return address && dladdr(address, &info) && info.dli_sname ? info.dli_sname : "none";
}

/* Prints a look-up by cuGetProcAddress: what was asked, the driver's own answer, and the answer through the hook. */
struct answer {
    int result, status;
    void *function;
};

static inline void print_lookup(const char *name, int version, unsigned flags, struct answer own, struct answer got)
{
    bool agrees = got.result == own.result && got.status == own.status;

    printf("'%s' %d %u %s %s\n", name, version, flags, !own.result && own.function ? "found" : "missing",
           !agrees                                            ? "another-status"
           : got.function == own.function                     ? "driver"
           : strstr(file_of(got.function), "gpupool-preload") ? symbol_at(got.function)
                                                              : "another-function");
}
