/*
 * How a cell says what it holds. Its own array is described at the start of its `meta`. Its fields are entries, one
 * after another, in its part of the board's annex. All is in native byte order.
 */
#pragma once

#include <gpupool/record.h>

#include "common/base.h"

#define ARRAY_MAGIC "GPA1"

struct array_header {
    char magic[4];
    uint8_t dtype; /* GPUPOOL_DTYPE_RAW: no array is described, and the header is there for `user` alone */
    uint8_t ndim;
    uint16_t user_size;
    uint64_t shape[GPUPOOL_MAX_DIMS];
    unsigned char user[GPUPOOL_MAX_USER_META];
};

/* After it come `ndim` extents, the name, and a value's bytes. Those two each end in a NUL, and are padded to 8. */
struct field_entry {
    uint8_t kind, dtype, ndim, name_length;
    uint32_t length; /* of the entry, with all that follows it */
    uint64_t offset; /* of an array in the cell */
    uint64_t size;   /* of the array or the value */
};

_Static_assert(sizeof(struct array_header) == GPUPOOL_CELL_META_SIZE && sizeof(struct field_entry) == 24,
               "the layouts are shared with other releases");

/* One word goes with each send, and says how many entries there are and how many bytes they take. */
static inline uint64_t record_word(unsigned count, size_t length)
{
    return (uint64_t)count << 32 | length;
}

static inline unsigned record_count(uint64_t word)
{
    return (unsigned)(word >> 32);
}

static inline size_t record_length(uint64_t word)
{
    return (uint32_t)word;
}

/* Each cell's part of the annex. */
static inline size_t record_room(unsigned n_cells)
{
    return min_u64(GPUPOOL_RECORD_ROOM, UINT64_C(64) * GPUPOOL_RECORD_ROOM / n_cells / 4096 * 4096);
}

static inline size_t board_annex_size(unsigned n_cells)
{
    return n_cells * record_room(n_cells);
}
