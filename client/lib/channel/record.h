/* What writing and reading a record share. A peer can write to the annex, so an entry is copied and checked. */
#pragma once

#include "client/lib/channel/cells.h"
#include "proto/channel_record.h"

struct record {
    const gpupool_cell *cell;
    struct party *party;
    char *entries; /* NULL if the board has no annex */
    size_t room, length;
    unsigned count;
};

/* Checks that the user has the cell. `argument` is one more that must not be NULL. */
int record_open(struct record *out, const gpupool_cell *cell, const void *argument, const char *call);

/* Describes the entry at *at, and moves that on to the next. */
int record_next(const struct record *record, size_t *at, gpupool_field *out);

/* Sets out->name to NULL if there is none. Else its entry lies from *at to *end. */
int record_find(const struct record *record, const char *name, gpupool_field *out, size_t *at, size_t *end);

/* Whether there is an array field, and where they all end. */
int record_arrays_end(const struct record *record, bool *has_any, size_t *end);

/* Says whether the cell's meta has a header. */
bool array_header_read(const gpupool_cell *cell, struct array_header *out);

/* False if the type is unknown, or the array is too large or does not fill whole bytes. */
bool array_size(unsigned dtype, unsigned ndim, const uint64_t *shape, uint64_t *out);

/* Where an entry's value begins, or where it ends if it has none. */
static inline size_t entry_value_offset(const struct field_entry *entry)
{
    return sizeof(*entry) + entry->ndim * sizeof(uint64_t) + round_up(entry->name_length + 1U, 8);
}

static inline size_t entry_length(const struct field_entry *entry)
{
    return entry_value_offset(entry) + (entry->kind == GPUPOOL_FIELD_ARRAY ? 0 : round_up(entry->size + 1, 8));
}
