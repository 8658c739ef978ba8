/*
 * The ways to the dynamic loader. This library defines dlsym, so it cannot simply call that.
 *
 * Nothing here depends on a constructor: other libraries look up symbols, and call the driver, from theirs.
 */
#pragma once

/* The C library's dlsym. RTLD_NEXT means the objects after this library. */
void *loader_find(void *handle, const char *name);

/* The dlsym that a program would call without this library, which may be another preloaded tool's. */
void *loader_find_through_others(void *handle, const char *name);

/* What becomes of a program's look-up. */
struct route {
    void *answer;
    void *jump; /* if set, a dlsym that answers instead */
};

/* Called by dlsym_entry.S, with the address that dlsym returns to. */
struct route loader_route(void *handle, const char *name, const void *caller);

/* The linker sends this library's own calls of dlsym here. */
void *__wrap_dlsym(void *handle, const char *name);
