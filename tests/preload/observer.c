/*
 * Preloaded in front of our library, this prints what NVIDIA's runtime asks of cuGetProcAddress_v2 and what it gets.
 * It asks whichever function the runtime was last given, so it would show look-ups that escape the hook.
 */
#include "tests/preload/helper.h"

typedef int get_call(const char *name, void **out, int version, unsigned long flags, int *status);

static get_call *own, *given;

static int observe(const char *name, void **out, int version, unsigned long flags, int *status)
{
    struct answer expected = {0}, got = {0};

    expected.result = own(name, &expected.function, version, flags, NULL);
    *out = NULL;
    got.result = given(name, out, version, flags, status);
    got.function = *out;
    print_lookup(name, version, (unsigned)flags, expected, got);
    if (*out && same_text(name, "cuGetProcAddress") && version >= 12000) {
        given = (get_call *)*out;
        *out = (void *)observe;
    }
    return got.result;
}

VISIBLE void *dlsym(void *handle, const char *name)
{
    void *(*next_dlsym)(void *, const char *) = libc_dlsym()(RTLD_NEXT, "dlsym");

    if (!same_text(name, "cuGetProcAddress_v2") || own)
        return next_dlsym(handle, name);

    own = (get_call *)libc_dlsym()(handle, name);
    given = (get_call *)next_dlsym(handle, name);
    return given ? (void *)observe : NULL;
}
