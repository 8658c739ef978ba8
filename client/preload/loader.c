#include "client/preload/loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>

#include "client/preload/substitute.h"
#include "client/preload/table.h"

/* dlsym got a second version in glibc 2.34. The first is the same function, and every glibc has it. */
#ifdef __x86_64__
#define FIRST_DLSYM_VERSION "GLIBC_2.2.5"
#else
#define FIRST_DLSYM_VERSION "GLIBC_2.17"
#endif

typedef void *dlsym_call(void *handle, const char *name);

static dlsym_call *libc_dlsym(void)
{
    static dlsym_call *_Atomic known;

    if (!known) {
        known = (dlsym_call *)dlvsym(RTLD_NEXT, "dlsym", FIRST_DLSYM_VERSION);
        if (!known)
            abort();
    }
    return known;
}

static dlsym_call *next_dlsym(void)
{
    static dlsym_call *_Atomic known;

    if (!known)
        known = (dlsym_call *)loader_find(RTLD_NEXT, "dlsym");
    return known;
}

/* Even as a tail call this returns into our library, since nothing outside can call it. */
void *loader_find(void *handle, const char *name)
{
    return libc_dlsym()(handle, name);
}

void *loader_find_through_others(void *handle, const char *name)
{
    return next_dlsym()(handle, name);
}

void *__wrap_dlsym(void *handle, const char *name)
{
    return loader_find(handle, name);
}

struct route loader_route(void *handle, const char *name, const void *caller)
{
    /*
     * RTLD_NEXT is how an interposer finds what it wraps. One that comes before us finds our hook by its exported name.
     * One that comes after us is called by our hook, and would loop if it were given that.
     */
    const struct call *call = handle == RTLD_NEXT ? NULL : table_find_symbol(name);
    int saved_errno = errno;
    struct route route = {0};

    if (!call || !substitute(call, handle, caller, &route.answer))
        route.jump = (void *)next_dlsym();
    errno = saved_errno;
    return route;
}
