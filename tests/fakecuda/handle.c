#include "tests/fakecuda/handle.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fakecuda/call.h"

enum {
    SPACING = 16
};

uint64_t handle_new(struct handles *handles, void *object)
{
    while (handles->first_free < handles->capacity && handles->objects[handles->first_free])
        handles->first_free++;
    if (handles->first_free == handles->capacity) {
        size_t capacity = handles->capacity * 2 + 64;
        void **objects = zalloc(capacity * sizeof(*objects));
        if (handles->objects)
            memcpy(objects, handles->objects, handles->capacity * sizeof(*objects));
        free(handles->objects);
        handles->objects = objects;
        handles->capacity = capacity;
    }
    handles->objects[handles->first_free] = object;
    return handles->first + handles->first_free * SPACING;
}

void *handle_get(const struct handles *handles, uint64_t handle)
{
    uint64_t index = (handle - handles->first) / SPACING;
    if (handle % SPACING == 0 && index < handles->capacity && handles->objects[index])
        return handles->objects[index];
    misuse("%#" PRIx64 " is not a live %s", handle, handles->what);
    return NULL;
}

void handle_free(struct handles *handles, uint64_t handle)
{
    size_t index = (handle - handles->first) / SPACING;
    handles->objects[index] = NULL;
    handles->first_free = smaller(handles->first_free, index);
}
