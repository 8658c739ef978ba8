/*
 * A buffer is what one cuMemAlloc or cuIpcOpenMemHandle has given the program from the pool. The table finds it by any
 * address in it. A buffer that has been taken out belongs to the caller, who puts it back or frees it with free().
 */
#pragma once

#include "client/lib/pool/allocator.h"
#include "client/preload/hooks.h"

struct buffer {
    uint64_t address, size; /* the size is what the program asked for */
    uint64_t id;            /* the table sets it; never reused, and never one of the driver's */
    struct allocator *allocator;
    CUcontext context;   /* that it was made in */
    CUcontext mapped_in; /* the primary context that its node is open in, if that travels as an IPC handle */
    bool is_opened;
    bool retains_primary; /* of its GPU, since it was opened from another */
    bool syncs_memops;

    struct buffer *earlier; /* another open of the same memory */
    struct list link;       /* the caller's, while it is out of the table */
};

/* Enters a copy. False for lack of heap. */
bool buffer_enter(const struct buffer *buffer);

/* Copies the one that holds the address. Of several opens, that is the oldest, so its id stays the same. */
bool buffer_find(uint64_t address, struct buffer *out);

void buffer_set_syncs_memops(uint64_t address, bool value);

/* Takes the allocation or the open that starts at the address. Of several opens, it prefers this context's. */
struct buffer *buffer_take(uint64_t address, bool is_opened, CUcontext context);
void buffer_put_back(struct buffer *buffer);

uint64_t buffers_last_id(void);

/* Takes those up to this id that end with the context, and appends them to `out`. */
void buffers_take_all(CUcontext context, uint64_t last_id, struct list *out);

static inline bool buffer_ends_with(const struct buffer *buffer, CUcontext context, uint64_t last_id)
{
    return buffer->id <= last_id && (buffer->context == context || buffer->mapped_in == context);
}
