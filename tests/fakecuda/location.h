/* Where memory lies: on a GPU, or on the host. */
#ifndef FAKECUDA_LOCATION_H
#define FAKECUDA_LOCATION_H

#include "tests/fakecuda/call.h"

#define NO_GPU (-1)

/* The values of CUmemLocationType and CUmemAllocationType, most of which the headers of 12.0 lack. */
enum location_type {
    LOCATION_NONE,
    LOCATION_DEVICE,
    LOCATION_HOST,
    LOCATION_HOST_NUMA,
    LOCATION_TYPES
};
enum {
    ALLOCATION_PINNED = 1,
    ALLOCATION_MANAGED = 2
};

struct location {
    enum location_type type;
    int gpu; /* NO_GPU unless the type is LOCATION_DEVICE */
};

static inline struct location location_of_gpu(int gpu)
{
    return (struct location){LOCATION_DEVICE, gpu};
}

/* Refuses LOCATION_NONE. The machine has one NUMA node. */
CUresult location_read(const CUmemLocation *given, struct location *out);
/* Whether a GPU may be given that access to memory on `owner`, which may be NO_GPU. The CPU's cannot be set. */
CUresult location_check_access(int owner, const CUmemAccessDesc *wanted);

#endif
