/* Reading what a cell holds. */
#include "client/lib/channel/record.h"

#include <gpupool/binding.h>
#include <inttypes.h>

#include "common/text.h"

static int nonsense(const struct record *record)
{
    return error_set(thread_error(), GPUPOOL_E_PROTOCOL,
                     "the fields of cell %" PRIu64 " on channel '%s' make no sense: one of its parties wrote where it "
                     "should not, or changed the cell's size after adding them",
                     record->cell->sequence, record->party->name);
}

int record_open(struct record *out, const gpupool_cell *cell, const void *argument, const char *call)
{
    if (!cell || !argument)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "%s() was given a NULL pointer", call);
    struct party *party = (struct party *)(uintptr_t)cell->reserved[CELL_PARTY]; // NOLINT(performance-no-int-to-ptr)
    int rc = party ? party_check(party, cell, call) : 0;
    if (rc != 0)
        return rc;
    const struct cells *cells = party ? party->type->cells_of(party, cell) : NULL;
    if (!cells)
        return error_set(thread_error(), GPUPOOL_E_INVALID,
                         "%s() was given a cell that was not acquired or received, or that has been sent, discarded "
                         "or released since",
                         call);

    uint64_t word = cell->reserved[CELL_RECORD];
    *out = (struct record){.cell = cell, .party = party, .length = record_length(word), .count = record_count(word)};
    if (cells->shared.annex) {
        out->room = record_room(cells->board.n_cells);
        out->entries = cells->shared.annex + cell->index * out->room;
    }
    return out->length > out->room || out->count > GPUPOOL_MAX_FIELDS ? nonsense(out) : 0;
}

bool array_size(unsigned dtype, unsigned ndim, const uint64_t *shape, uint64_t *out)
{
    uint64_t bits = gpupool_dtype_bits((gpupool_dtype)dtype);
    bool is_empty = false;

    if (bits == 0 || ndim > GPUPOOL_MAX_DIMS)
        return false;
    /* The extents of an empty array still make its strides. */
    for (unsigned i = 0; i < ndim; i++) {
        is_empty |= shape[i] == 0;
        if (__builtin_mul_overflow(bits, max_u64(shape[i], 1), &bits))
            return false;
    }
    *out = is_empty ? 0 : bits / 8;
    return is_empty || bits % 8 == 0;
}

/* ---- Entries ---- */

static bool lies_in_cell(const struct field_entry *array, const gpupool_cell *cell)
{
    return array->offset % GPUPOOL_FIELD_ALIGNMENT == 0 && array->offset <= cell->size &&
           array->size <= cell->size - array->offset;
}

static bool entry_is_sound(const struct field_entry *entry, const gpupool_cell *cell, const uint64_t *shape)
{
    uint64_t size;

    if (entry->kind != GPUPOOL_FIELD_ARRAY && entry->kind != GPUPOOL_FIELD_SCALAR)
        return entry->ndim == 0 && entry->kind != 0;
    if (!array_size(entry->dtype, entry->ndim, shape, &size) || size != entry->size)
        return false;
    return entry->kind == GPUPOOL_FIELD_SCALAR ? entry->ndim == 0 : lies_in_cell(entry, cell);
}

/* Checks only that the entry lies within the record, which is enough to step over it. */
static inline bool copy_entry(const struct record *record, size_t at, struct field_entry *out)
{
    size_t left = record->length - at;

    if (left < sizeof(*out))
        return false;
    memcpy(out, record->entries + at, sizeof(*out));
    /* Without this, the compiler may read the peer's memory again in place of the copy. */
    atomic_signal_fence(memory_order_seq_cst);
    return out->ndim <= GPUPOOL_MAX_DIMS && (out->kind == GPUPOOL_FIELD_ARRAY || out->size <= left) &&
           out->length <= left && out->length == entry_length(out);
}

static const char *name_at(const struct record *record, size_t at, const struct field_entry *entry)
{
    return record->entries + at + sizeof(*entry) + entry->ndim * sizeof(uint64_t);
}

int record_next(const struct record *record, size_t *at, gpupool_field *out)
{
    struct field_entry entry;

    if (!copy_entry(record, *at, &entry))
        return nonsense(record);
    char *start = record->entries + *at;
    bool is_array = entry.kind == GPUPOOL_FIELD_ARRAY;

    out->name = name_at(record, *at, &entry);
    out->size = entry.size;
    out->kind = (gpupool_field_kind)entry.kind;
    out->dtype = entry.kind <= GPUPOOL_FIELD_SCALAR ? (gpupool_dtype)entry.dtype : GPUPOOL_DTYPE_U8;
    out->device = is_array ? record->cell->device : GPUPOOL_HOST;
    out->ndim = entry.ndim;
    memset(out->shape, 0, sizeof(out->shape));
    memset(out->reserved, 0, sizeof(out->reserved));
    memcpy(out->shape, start + sizeof(entry), entry.ndim * sizeof(uint64_t));
    atomic_signal_fence(memory_order_seq_cst);
    if (!entry_is_sound(&entry, record->cell, out->shape) || out->name[entry.name_length] != '\0')
        return nonsense(record);
    out->data = is_array ? (char *)record->cell->data + entry.offset : start + entry_value_offset(&entry);
    if (!is_array && ((const char *)out->data)[entry.size] != '\0')
        return nonsense(record);
    *at += entry.length;
    return 0;
}

int record_find(const struct record *record, const char *name, gpupool_field *out, size_t *at, size_t *end)
{
    size_t length = strlen(name);
    struct field_entry entry;

    *at = *end = 0;
    for (unsigned i = 0; i < record->count; i++, *at = *end += entry.length) {
        if (!copy_entry(record, *at, &entry))
            return nonsense(record);
        if (entry.name_length == length && memcmp(name_at(record, *at, &entry), name, length) == 0)
            return record_next(record, end, out);
    }
    out->name = NULL;
    return 0;
}

int record_arrays_end(const struct record *record, bool *has_any, size_t *end)
{
    struct field_entry entry;
    size_t at = 0;

    *has_any = false;
    *end = 0;
    for (unsigned i = 0; i < record->count; i++, at += entry.length) {
        if (!copy_entry(record, at, &entry))
            return nonsense(record);
        if (entry.kind != GPUPOOL_FIELD_ARRAY)
            continue;
        if (!lies_in_cell(&entry, record->cell))
            return nonsense(record);
        *has_any = true;
        *end = max_u64(*end, entry.offset + entry.size);
    }
    return 0;
}

/* Ends a sentence with the names of the fields. */
static int not_found(const struct record *record, struct error *err)
{
    char printable[64];
    gpupool_field field;
    size_t at = 0;

    error_append(err, record->count > 0 ? "; its fields are" : "; it has no fields");
    for (unsigned i = 0; i < record->count; i++) {
        int rc = record_next(record, &at, &field);
        if (rc != 0)
            return rc;
        error_append(err, "%s '%s'", i > 0 ? "," : "", text_printable(printable, sizeof(printable), field.name));
    }
    return error_with_status(err, GPUPOOL_E_NOT_FOUND);
}

/* ---- The cell's own array ---- */

bool array_header_read(const gpupool_cell *cell, struct array_header *out)
{
    memcpy(out, cell->meta, offsetof(struct array_header, user));
    return memcmp(out->magic, ARRAY_MAGIC, sizeof(out->magic)) == 0;
}

static int describe_as_bytes(const struct record *record, gpupool_field *out)
{
    bool has_arrays;
    size_t end;

    int rc = record_arrays_end(record, &has_arrays, &end);
    if (rc != 0)
        return rc;
    if (has_arrays || (record->count > 0 && record->cell->size == 0))
        out->name = NULL;
    out->dtype = GPUPOOL_DTYPE_U8;
    out->ndim = 1;
    out->size = out->shape[0] = record->cell->size;
    return 0;
}

/* Sets out->name to NULL if there is none. */
static int describe_own(const struct record *record, gpupool_field *out)
{
    const gpupool_cell *cell = record->cell;
    struct array_header header;
    uint64_t size;

    *out = (gpupool_field){.name = "", .data = cell->data, .kind = GPUPOOL_FIELD_ARRAY, .device = cell->device};
    if (!array_header_read(cell, &header) || header.dtype == GPUPOOL_DTYPE_RAW)
        return describe_as_bytes(record, out);
    if (!array_size(header.dtype, header.ndim, header.shape, &size) || size > cell->size)
        return error_set(thread_error(), GPUPOOL_E_PROTOCOL,
                         "a cell of %zu bytes claims to hold an array that is larger, or of no known type or shape: "
                         "element type %u, %u dimensions",
                         cell->size, header.dtype, header.ndim);
    out->size = size;
    out->dtype = (gpupool_dtype)header.dtype;
    out->ndim = header.ndim;
    for (unsigned i = 0; i < header.ndim; i++)
        out->shape[i] = header.shape[i];
    return 0;
}

gpupool_status gpupool_cell_get_array(const gpupool_cell *cell, gpupool_field *out)
{
    struct record record;

    int rc = record_open(&record, cell, out, __func__);
    if (rc == 0)
        rc = describe_own(&record, out);
    if (rc != 0 || out->name)
        return rc;
    error_format(thread_error(), "this cell of channel '%s' is a record, with no array of its own", record.party->name);
    return not_found(&record, thread_error());
}

gpupool_status gpupool_cell_get_meta(const gpupool_cell *cell, const void **bytes, size_t *size)
{
    struct array_header header;

    if (!cell || !bytes || !size)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_cell_get_meta() was given a NULL pointer");
    bool has_header = array_header_read(cell, &header);
    if (has_header && header.user_size > GPUPOOL_MAX_USER_META)
        return error_set(thread_error(), GPUPOOL_E_PROTOCOL, "a cell claims to hold %u bytes of meta; the limit is %d",
                         header.user_size, GPUPOOL_MAX_USER_META);
    *bytes = cell->meta + (has_header ? offsetof(struct array_header, user) : 0);
    *size = has_header ? header.user_size : sizeof(cell->meta);
    return GPUPOOL_OK;
}

/* ---- Fields ---- */

/* A peer wrote the count, and the caller may trust it with an array. The reading calls report one that is too large. */
unsigned gpupool_field_count(const gpupool_cell *cell)
{
    return cell ? (unsigned)min_u64(record_count(cell->reserved[CELL_RECORD]), GPUPOOL_MAX_FIELDS) : 0;
}

gpupool_status gpupool_field_at(const gpupool_cell *cell, unsigned index, gpupool_field *out)
{
    struct field_entry entry;
    struct record record;
    size_t at = 0;

    int rc = record_open(&record, cell, out, __func__);
    if (rc != 0)
        return rc;
    if (index >= record.count)
        return error_set(thread_error(), GPUPOOL_E_NOT_FOUND, "the cell has %u fields, so none has the index %u",
                         record.count, index);
    for (unsigned i = 0; i < index; i++, at += entry.length)
        if (!copy_entry(&record, at, &entry))
            return nonsense(&record);
    return record_next(&record, &at, out);
}

gpupool_status gpupool_cell_visit(const gpupool_cell *cell, gpupool_field *own,
                                  void (*visit)(const gpupool_field *field, void *arg), void *arg)
{
    struct record record;
    gpupool_field field;
    size_t at = 0;

    int rc = record_open(&record, cell, visit ? own : NULL, __func__);
    if (rc == 0)
        rc = describe_own(&record, own);
    for (unsigned i = 0; rc == 0 && i < record.count; i++)
        if ((rc = record_next(&record, &at, &field)) == 0)
            visit(&field, arg); // NOLINT(clang-analyzer-core.CallAndMessage): record_open() has refused NULL
    return rc;
}

/* `wanted` is where the caller's own result goes. */
static int find(const gpupool_cell *cell, const char *name, const void *wanted, const char *call, gpupool_field *out)
{
    struct record record;
    char printable[64];
    size_t at, end;

    int rc = record_open(&record, cell, name ? wanted : NULL, call);
    if (rc == 0)
        rc = record_find(&record, name, out, &at, &end);
    if (rc != 0 || out->name)
        return rc;
    error_format(thread_error(), "this cell of channel '%s' has no field '%s'", record.party->name,
                 text_printable(printable, sizeof(printable), name));
    return not_found(&record, thread_error());
}

gpupool_status gpupool_field_find(const gpupool_cell *cell, const char *name, gpupool_field *out)
{
    return find(cell, name, out, __func__, out);
}

static int refuse_as(const gpupool_field *field, const char *wanted)
{
    static const char *const kinds[] = {[GPUPOOL_FIELD_ARRAY] = "an array of ",
                                        [GPUPOOL_FIELD_SCALAR] = "a scalar ",
                                        [GPUPOOL_FIELD_TEXT] = "text",
                                        [GPUPOOL_FIELD_BYTES] = "bytes",
                                        [GPUPOOL_FIELD_NONE] = "none"};
    char printable[64];

    return error_set(thread_error(), GPUPOOL_E_INVALID, "field '%s' is %s%s, which cannot be read as %s",
                     text_printable(printable, sizeof(printable), field->name),
                     (size_t)field->kind < ARRAY_SIZE(kinds) ? kinds[field->kind] : "of a later release's kind",
                     field->kind <= GPUPOOL_FIELD_SCALAR ? gpupool_dtype_name(field->dtype) : "", wanted);
}

static bool read_int(const gpupool_field *field, int64_t *out)
{
    const void *data = field->data;

    switch (field->kind == GPUPOOL_FIELD_SCALAR ? field->dtype : GPUPOOL_DTYPE_RAW) {
    case GPUPOOL_DTYPE_BOOL:
    case GPUPOOL_DTYPE_U8:
        *out = *(const uint8_t *)data;
        return true;
    case GPUPOOL_DTYPE_I8:
        *out = (int64_t) * (const int8_t *)data;
        return true;
    case GPUPOOL_DTYPE_U16:
        *out = *(const uint16_t *)data;
        return true;
    case GPUPOOL_DTYPE_I16:
        *out = *(const int16_t *)data;
        return true;
    case GPUPOOL_DTYPE_U32:
        *out = *(const uint32_t *)data;
        return true;
    case GPUPOOL_DTYPE_I32:
        *out = *(const int32_t *)data;
        return true;
    case GPUPOOL_DTYPE_U64:
    case GPUPOOL_DTYPE_I64:
        *out = *(const int64_t *)data;
        return *out >= 0 || field->dtype == GPUPOOL_DTYPE_I64;
    default:
        return false;
    }
}

gpupool_status gpupool_field_get_int(const gpupool_cell *cell, const char *name, int64_t *out)
{
    gpupool_field field;
    int64_t value;

    int rc = find(cell, name, out, __func__, &field);
    if (rc != 0)
        return rc;
    if (!read_int(&field, &value))
        return refuse_as(&field, "an int64_t");
    *out = value;
    return GPUPOOL_OK;
}

gpupool_status gpupool_field_get_float(const gpupool_cell *cell, const char *name, double *out)
{
    gpupool_field field;
    int64_t whole;

    int rc = find(cell, name, out, __func__, &field);
    if (rc != 0)
        return rc;
    if (field.kind == GPUPOOL_FIELD_SCALAR && field.dtype == GPUPOOL_DTYPE_F64)
        *out = *(const double *)field.data;
    else if (field.kind == GPUPOOL_FIELD_SCALAR && field.dtype == GPUPOOL_DTYPE_F32)
        *out = *(const float *)field.data;
    else if (read_int(&field, &whole) && (double)whole < 0x1p63 && (int64_t)(double)whole == whole)
        *out = (double)whole;
    else
        return refuse_as(&field, "a double");
    return GPUPOOL_OK;
}

gpupool_status gpupool_field_get_text(const gpupool_cell *cell, const char *name, const char **out)
{
    gpupool_field field;

    int rc = find(cell, name, out, __func__, &field);
    if (rc != 0)
        return rc;
    if (field.kind != GPUPOOL_FIELD_TEXT || strlen(field.data) != field.size)
        return refuse_as(&field, "a string that ends at its first NUL");
    *out = field.data;
    return GPUPOOL_OK;
}
