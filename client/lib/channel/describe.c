/* Saying what an acquired cell holds. */
#include <inttypes.h>

#include "client/lib/channel/producer.h"
#include "client/lib/channel/record.h"
#include "common/text.h"

static int open_acquired(struct record *out, const gpupool_cell *cell, const void *argument, const char *call)
{
    int rc = record_open(out, cell, argument, call);
    if (rc == 0 && out->party->type != &producer_type)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "%s() was given a received cell, which is read-only", call);
    return rc;
}

/* Sets *size, if the array fits in the cell from `offset` on. `name` is NULL for the cell's own. */
static int check_array(const gpupool_cell *cell, const char *name, gpupool_dtype dtype, unsigned ndim,
                       const uint64_t *shape, size_t offset, uint64_t *size)
{
    struct error *err = thread_error();
    char printable[64];

    if (gpupool_dtype_bits(dtype) == 0)
        return error_set(err, GPUPOOL_E_INVALID, "%d is no element type for an array in a cell", (int)dtype);
    if (ndim > GPUPOOL_MAX_DIMS)
        return error_set(err, GPUPOOL_E_INVALID, "the shape has %u dimensions; the limit is %d", ndim,
                         GPUPOOL_MAX_DIMS);
    if (!array_size(dtype, ndim, shape, size))
        return error_set(err, GPUPOOL_E_INVALID, "the array is too large for any memory, or does not fill whole bytes");
    if (*size <= excess(cell->capacity, offset))
        return 0;
    if (name)
        error_format(err, "field '%s' needs %" PRIu64 " bytes from byte %zu on",
                     text_printable(printable, sizeof(printable), name), *size, offset);
    else
        error_format(err, "the array needs %" PRIu64 " bytes", *size);
    error_append(err, ", and does not fit in this producer's cells of %zu bytes", cell->capacity);
    return error_with_status(err, GPUPOOL_E_INVALID);
}

/* ---- The cell's own array ---- */

/* Makes the cell's meta a header, unless it is one. */
static void begin_header(gpupool_cell *cell, struct array_header *out)
{
    if (array_header_read(cell, out))
        return;
    meta_clear(cell->meta);
    memcpy(cell->meta, ARRAY_MAGIC, sizeof(out->magic));
    array_header_read(cell, out);
}

gpupool_status gpupool_cell_set_array(gpupool_cell *cell, gpupool_dtype dtype, unsigned ndim, const uint64_t *shape)
{
    struct array_header header;
    struct record record;
    bool has_arrays;
    uint64_t size;
    size_t end;

    int rc = open_acquired(&record, cell, ndim > 0 ? (const void *)shape : cell, __func__);
    if (rc == 0)
        rc = check_array(cell, NULL, dtype, ndim, shape, 0, &size);
    if (rc == 0)
        rc = record_arrays_end(&record, &has_arrays, &end);
    if (rc != 0)
        return rc;
    if (has_arrays)
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "a cell's own array must be set before any array field is added, since those follow it");

    begin_header(cell, &header);
    header.dtype = (uint8_t)dtype;
    header.ndim = (uint8_t)ndim;
    for (unsigned i = 0; i < GPUPOOL_MAX_DIMS; i++)
        header.shape[i] = i < ndim ? shape[i] : 0;
    memcpy(cell->meta, &header, offsetof(struct array_header, user));
    cell->size = size;
    return GPUPOOL_OK;
}

gpupool_status gpupool_cell_set_meta(gpupool_cell *cell, const void *bytes, size_t size)
{
    unsigned char user[GPUPOOL_MAX_USER_META] = {0};
    struct array_header header;
    struct record record;

    int rc = open_acquired(&record, cell, size > 0 ? bytes : cell, __func__);
    if (rc != 0)
        return rc;
    if (size > sizeof(user))
        return error_set(thread_error(), GPUPOOL_E_LIMIT, "a cell's meta has %zu bytes; the limit is %zu", size,
                         sizeof(user));
    if (size > 0)
        memcpy(user, bytes, size); /* they may lie in the meta themselves */
    begin_header(cell, &header);
    header.user_size = (uint16_t)size;
    memcpy(header.user, user, sizeof(user));
    memcpy(cell->meta, &header, sizeof(header));
    return GPUPOOL_OK;
}

/* ---- Fields ---- */

/* A field that is about to be written. The entry that it replaces lies from `old_at` to `old_end`. */
struct addition {
    struct record record;
    struct field_entry entry;
    const char *name;
    size_t old_at, old_end;
};

static int begin_field(struct addition *out, const gpupool_cell *cell, const char *name, gpupool_field_kind kind,
                       const void *argument, const char *call)
{
    char printable[64];
    gpupool_field old;

    int rc = open_acquired(&out->record, cell, name ? argument : NULL, call);
    if (rc != 0)
        return rc;
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): record_open() has refused NULL
    size_t length = strlen(name);
    if (length == 0 || length > GPUPOOL_MAX_NAME || !text_is_utf8(name))
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "a field's name is 1 to %d bytes of UTF-8, which '%s' is not", GPUPOOL_MAX_NAME,
                         text_printable(printable, sizeof(printable), name));
    rc = record_find(&out->record, name, &old, &out->old_at, &out->old_end);
    if (rc != 0)
        return rc;
    if (!old.name)
        out->old_at = out->old_end = 0;
    else if (kind == GPUPOOL_FIELD_ARRAY || old.kind == GPUPOOL_FIELD_ARRAY)
        return error_set(thread_error(), GPUPOOL_E_EXISTS,
                         "the cell has a field '%s' already, and only a value can replace a value",
                         text_printable(printable, sizeof(printable), name));
    out->name = name;
    out->entry = (struct field_entry){.kind = (uint8_t)kind, .name_length = (uint8_t)length};
    return 0;
}

/* For the new entry, beside the one that it replaces. */
static int make_room(const struct addition *addition)
{
    const struct record *record = &addition->record;
    struct own_cell *own = &producer_of(record->party)->own[record->cell->index];
    size_t needed = record->length + entry_length(&addition->entry);
    struct error *err = thread_error();
    char printable[64];

    if (!record->entries)
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "the daemon that this producer joined is too old for records; restart it and the producer");
    if (record->count == GPUPOOL_MAX_FIELDS && addition->old_end == 0)
        return error_set(err, GPUPOOL_E_LIMIT, "a record may have %d fields", GPUPOOL_MAX_FIELDS);
    if (needed > record->room || (addition->entry.kind != GPUPOOL_FIELD_ARRAY && addition->entry.size > record->room))
        return error_set(err, GPUPOOL_E_LIMIT,
                         "with field '%s', the record's names, shapes and values would take more than the %s that "
                         "each of this producer's cells has for them; send long text or bytes as an array of uint8",
                         text_printable(printable, sizeof(printable), addition->name), size_text(record->room).chars);
    if (needed > own->backed) {
        needed = round_up(needed, 4096);
        if (!shared_back(record->entries + own->backed, needed - own->backed))
            return error_errno(err, "cannot get memory for a record of %zu bytes", needed);
        own->backed = (uint32_t)needed;
    }
    return 0;
}

static char *put_terminated(char *at, const void *bytes, size_t size)
{
    size_t padded = round_up(size + 1, 8);

    memset(at + padded - 8, 0, 8);
    if (size > 0)
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): record_open() has refused NULL
        memcpy(at, bytes, size);
    return at + padded;
}

/* The old entry goes last, since the caller's name or value may lie in it. */
static int add_field(struct addition *addition, gpupool_cell *cell, const uint64_t *shape, const void *value)
{
    struct record *record = &addition->record;
    struct field_entry *entry = &addition->entry;

    int rc = make_room(addition);
    if (rc != 0)
        return rc;
    entry->length = (uint32_t)entry_length(entry);
    char *at = mempcpy(record->entries + record->length, entry, sizeof(*entry));
    if (entry->ndim > 0)
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): record_open() has refused NULL
        at = mempcpy(at, shape, entry->ndim * sizeof(*shape));
    at = put_terminated(at, addition->name, entry->name_length);
    if (entry->kind != GPUPOOL_FIELD_ARRAY)
        put_terminated(at, value, entry->size);

    size_t length = record->length + entry->length, removed = addition->old_end - addition->old_at;
    if (removed > 0)
        memmove(record->entries + addition->old_at, record->entries + addition->old_end, length - addition->old_end);
    cell->reserved[CELL_RECORD] = record_word(record->count + (removed == 0), length - removed);
    return 0;
}

/* Where the next array goes. */
static int find_offset(const struct record *record, size_t *out)
{
    struct array_header header;
    gpupool_field own = {.size = 0};
    bool has_arrays;
    size_t end;

    int rc = record_arrays_end(record, &has_arrays, &end);
    if (rc == 0 && array_header_read(record->cell, &header) && header.dtype != GPUPOOL_DTYPE_RAW)
        rc = gpupool_cell_get_array(record->cell, &own);
    if (rc == 0)
        *out = round_up(max_u64(end, own.size), GPUPOOL_FIELD_ALIGNMENT);
    return rc;
}

gpupool_status gpupool_field_add_array(gpupool_cell *cell, const char *name, gpupool_dtype dtype, unsigned ndim,
                                       const uint64_t *shape, void **data)
{
    struct addition addition;
    struct field_entry *entry = &addition.entry;
    size_t offset;

    int rc =
        begin_field(&addition, cell, name, GPUPOOL_FIELD_ARRAY, shape || ndim == 0 ? (void *)data : NULL, __func__);
    if (rc == 0)
        rc = find_offset(&addition.record, &offset);
    if (rc == 0)
        rc = check_array(cell, name, dtype, ndim, shape, offset, &entry->size);
    if (rc != 0)
        return rc;
    entry->dtype = (uint8_t)dtype;
    entry->ndim = (uint8_t)ndim;
    entry->offset = entry->size > 0 ? offset : 0;
    rc = add_field(&addition, cell, shape, NULL);
    if (rc != 0)
        return rc;
    cell->size = min_u64(offset + entry->size, cell->capacity);
    *data = (char *)cell->data + entry->offset;
    return GPUPOOL_OK;
}

static int check_value(gpupool_field_kind kind, gpupool_dtype dtype, size_t size)
{
    uint64_t element;

    if (kind < GPUPOOL_FIELD_SCALAR || kind > GPUPOOL_FIELD_NONE)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "%d is no kind of value", (int)kind);
    if (kind == GPUPOOL_FIELD_SCALAR && (!array_size(dtype, 0, NULL, &element) || element != size))
        return error_set(thread_error(), GPUPOOL_E_INVALID, "a scalar of element type %d cannot have %zu bytes",
                         (int)dtype, size);
    if (kind == GPUPOOL_FIELD_NONE && size > 0)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "a field that is none cannot have %zu bytes", size);
    return 0;
}

static int set_value(gpupool_cell *cell, const char *name, gpupool_field_kind kind, gpupool_dtype dtype,
                     const void *value, size_t size, const char *call)
{
    struct addition addition;

    int rc = check_value(kind, dtype, size);
    if (rc == 0)
        rc = begin_field(&addition, cell, name, kind, size > 0 ? value : cell, call);
    if (rc != 0)
        return rc;
    addition.entry.dtype = (uint8_t)(kind == GPUPOOL_FIELD_SCALAR ? dtype : GPUPOOL_DTYPE_U8);
    addition.entry.size = size;
    return add_field(&addition, cell, NULL, value);
}

gpupool_status gpupool_field_set_value(gpupool_cell *cell, const char *name, gpupool_field_kind kind,
                                       gpupool_dtype dtype, const void *value, size_t size)
{
    return set_value(cell, name, kind, dtype, value, size, __func__);
}

gpupool_status gpupool_field_set_int(gpupool_cell *cell, const char *name, int64_t value)
{
    return set_value(cell, name, GPUPOOL_FIELD_SCALAR, GPUPOOL_DTYPE_I64, &value, sizeof(value), __func__);
}

gpupool_status gpupool_field_set_float(gpupool_cell *cell, const char *name, double value)
{
    return set_value(cell, name, GPUPOOL_FIELD_SCALAR, GPUPOOL_DTYPE_F64, &value, sizeof(value), __func__);
}

gpupool_status gpupool_field_set_text(gpupool_cell *cell, const char *name, const char *text)
{
    return set_value(cell, name, GPUPOOL_FIELD_TEXT, GPUPOOL_DTYPE_U8, text, text ? strlen(text) : 1, __func__);
}
