#include "client/preload/substitute.h"

#include <dlfcn.h>
#include <link.h>

#include "client/preload/loader.h"
#include "client/preload/real.h"

static const struct link_map *object_at(const void *address)
{
    Dl_info info;
    void *object = NULL;

    return address && dladdr1(address, &info, &object, RTLD_DL_LINKMAP) ? object : NULL;
}

static bool is_library(const struct link_map *object)
{
    return object && object->l_name[0];
}

/* Searches a library and what it needs. */
static void *find_in(const struct link_map *library, const char *symbol)
{
    void *handle = dlopen(library->l_name, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return NULL;

    void *found = loader_find(handle, symbol);
    dlclose(handle);
    return found;
}

/* Whether our hook leads to the caller: it is the driver itself, or an interposer that is asking for what it wraps. */
static bool is_wrapped_by_hook(const struct call *call, const struct link_map *caller, const void *drivers)
{
    if (caller == object_at(drivers))
        return true;

    void *next = loader_find(RTLD_NEXT, call->symbol);
    if (!next || next == drivers || !is_library(caller) || object_at(find_in(caller, call->symbol)) != caller)
        return false;

    /* What comes before us was loaded with the program, so this part of the loader's list never changes. */
    for (const struct link_map *earlier = object_at(call->hook); earlier; earlier = earlier->l_prev)
        if (earlier == caller)
            return false;
    return true;
}

/* What a search of the global scope would find if this library did not export the name. */
static void *find_behind_hook(const struct call *call, void *handle, const struct link_map *caller, void *drivers)
{
    void *found = loader_find(RTLD_NEXT, call->symbol);

    /* With a driver loaded, a function in front of it is another interposer's, and our hook leads there. */
    if (found)
        return drivers ? drivers : found;
    if (handle != RTLD_DEFAULT || !is_library(caller))
        return NULL;

    /*
     * For a library, RTLD_DEFAULT goes on to all that was opened together with it. The loader does not say what that
     * is, beyond the library's own needs. To miss the driver could break a program, so assume that it is there.
     */
    found = find_in(caller, call->symbol);
    return found ? found : drivers;
}

bool substitute(const struct call *call, void *handle, const void *caller, void **answer)
{
    void *found = loader_find(handle, call->symbol);
    if (!found)
        return false;

    const struct link_map *asker = object_at(caller);
    void *drivers = real_in_driver(call);

    if (found == call->hook)
        found = find_behind_hook(call, handle, asker, drivers);
    else if (found != drivers || handle == RTLD_DEFAULT)
        return false;

    if (!found) {
        /* This has just failed. It is repeated for the message that it leaves. */
        *answer = loader_find(RTLD_NEXT, call->symbol);
        return true;
    }
    *answer = found == drivers && !is_wrapped_by_hook(call, asker, drivers) ? call->hook : found;
    dlerror();
    return true;
}
