/*
 * A library that looks up names from where it stands. It is built several times:
 *   NAMESAKE  it has a function of its own with the name of one of the driver's
 *   EARLY     its constructor calls the driver
 */
#include "tests/preload/helper.h"

VISIBLE void library_find(void *handle, const char *name, void **found);
VISIBLE int cudnnCreate(void);
VISIBLE int cuMemAlloc_v2_extended(void);

/* The store keeps this from being a tail call, which would look from the caller's place. */
void library_find(void *handle, const char *name, void **found)
{
    *found = dlsym(handle, name);
}

int cudnnCreate(void)
{
    return 1;
}

int cuMemAlloc_v2_extended(void)
{
    return 2;
}

#ifdef NAMESAKE
int cuDeviceTotalMem_v2(size_t *total, int device)
{
    *total = (size_t)device;
    return 3;
}
#endif

#ifdef EARLY
__attribute__((constructor)) static void call_early(void)
{
    size_t total;
    void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemAlloc_v2");

    printf("early %s %d\n", file_of(found), cuDeviceTotalMem_v2(&total, 0));
}
#endif
