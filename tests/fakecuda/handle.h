/* Opaque handles that can be checked, so that a stale or made-up one is reported instead of followed. */
#ifndef FAKECUDA_HANDLE_H
#define FAKECUDA_HANDLE_H

#include <stddef.h>
#include <stdint.h>

struct handles {
    const char *what;
    uint64_t first; /* differs between kinds, and looks like an address */
    void **objects; /* NULL where a handle is free */
    size_t capacity, first_free;
};

#define HANDLES(name, number)                                                                                          \
    {                                                                                                                  \
        .what = (name), .first = (uint64_t)(number) << 40                                                              \
    }

uint64_t handle_new(struct handles *handles, void *object);       /* the lowest free one */
void *handle_get(const struct handles *handles, uint64_t handle); /* NULL, and a misuse, if it is not in use */
void handle_free(struct handles *handles, uint64_t handle);

#endif
