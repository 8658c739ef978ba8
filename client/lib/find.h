/* From an address to whatever the context handed out there. */
#pragma once

#include "client/lib/ticket/open.h"

/* An allocation or an opened ticket. */
struct holding {
    struct allocator *allocator;
    uint64_t address, size;
    struct grant grant;        /* of its lease or its attachment */
    struct opened_info opened; /* its attachment is NULL for an allocation */
};

/* Finds the one that starts at the address, or else says what is wrong with it. A reset of its GPU is noticed first. */
int holding_find(gpupool *pool, uint64_t address, struct holding *out, struct error *err);

/* Whether the address lies in a lease or an attachment, even if nothing has been handed out there. */
bool is_in_node(gpupool *pool, uint64_t address);

/* Says what is wrong with a pointer that is not the start of any, and returns GPUPOOL_E_INVALID. */
int refuse_pointer(gpupool *pool, uint64_t address, struct error *err);
