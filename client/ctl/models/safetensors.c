#include "client/ctl/models/safetensors.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/json_reader.h"

struct parser {
    struct safetensors header;
    size_t capacity;
    uint64_t data_start;
    json_t *seen; /* the header's keys so far */
};

int safetensors_header_end(const void *start, size_t size, uint64_t file_size, size_t *out, struct error *err)
{
    uint64_t length;

    if (size < SAFETENSORS_PREFIX)
        return error_set(err, GPUPOOL_E_INVALID, "is %s: it has %zu bytes, too few for a header; download it again",
                         size ? "truncated" : "empty", size);
    memcpy(&length, start, sizeof(length));
    length = le64toh(length);
    if (length > SAFETENSORS_MAX_HEADER)
        return error_set(err, GPUPOOL_E_LIMIT,
                         "is not a safetensors file: it claims a header of %" PRIu64 " bytes, and the limit is %d",
                         length, SAFETENSORS_MAX_HEADER);
    if (length == 0)
        return error_set(err, GPUPOOL_E_INVALID,
                         "starts with zeros instead of a header, as an unfinished download can; download it again");
    if (SAFETENSORS_PREFIX + length > file_size)
        return error_set(err, GPUPOOL_E_INVALID,
                         "is truncated: it has %" PRIu64 " bytes, and its header alone needs %" PRIu64
                         "; download it again",
                         file_size, SAFETENSORS_PREFIX + length);
    *out = SAFETENSORS_PREFIX + length;
    return 0;
}

static bool get_count(const json_t *value, uint64_t *out)
{
    *out = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static int read_dtype(struct tensor *tensor, const json_t *value, struct error *err)
{
    const char *name = json_string_value(value);

    if (!name)
        return error_set(err, GPUPOOL_E_INVALID, "tensor \"%s\" has no dtype", tensor->name);
    if (gpupool_dtype_parse(name, &tensor->dtype) != GPUPOOL_OK || tensor->dtype == GPUPOOL_DTYPE_RAW)
        return error_set(err, GPUPOOL_E_INVALID, "tensor \"%s\" has the unknown dtype \"%.64s\"", tensor->name, name);
    return 0;
}

static int read_shape(struct tensor *tensor, const json_t *shape, struct error *err)
{
    if (!json_is_array(shape))
        return error_set(err, GPUPOOL_E_INVALID, "tensor \"%s\" has no shape", tensor->name);
    if (json_array_size(shape) > GPUPOOL_MAX_DIMS)
        return error_set(err, GPUPOOL_E_LIMIT, "tensor \"%s\" has %zu dimensions, and the limit is %d", tensor->name,
                         json_array_size(shape), GPUPOOL_MAX_DIMS);
    tensor->ndim = (uint32_t)json_array_size(shape);
    for (uint32_t i = 0; i < tensor->ndim; i++)
        if (!get_count(json_array_get(shape, i), &tensor->shape[i]))
            return error_set(err, GPUPOOL_E_INVALID, "the shape of tensor \"%s\" must be whole numbers from 0 up",
                             tensor->name);
    return 0;
}

static int read_offsets(struct tensor *tensor, const json_t *offsets, uint64_t data_start, struct error *err)
{
    uint64_t begin, end;

    if (json_array_size(offsets) != 2 || !get_count(json_array_get(offsets, 0), &begin) ||
        !get_count(json_array_get(offsets, 1), &end) || end < begin)
        return error_set(err, GPUPOOL_E_INVALID,
                         "the data_offsets of tensor \"%s\" must be two whole numbers, in rising order", tensor->name);
    tensor->offset = data_start + begin; /* JSON integers stay below 2^63 */
    tensor->size = end - begin;
    return 0;
}

static int check_size(const struct tensor *tensor, struct error *err)
{
    uint64_t bits = gpupool_dtype_bits(tensor->dtype);

    for (uint32_t i = 0; i < tensor->ndim; i++)
        if (__builtin_mul_overflow(bits, tensor->shape[i], &bits))
            return error_set(err, GPUPOOL_E_INVALID, "the shape of tensor \"%s\" is too large: its size overflows",
                             tensor->name);
    if (bits % 8 != 0)
        return error_set(err, GPUPOOL_E_INVALID, "tensor \"%s\" has %" PRIu64 " bits of %s, not whole bytes",
                         tensor->name, bits, gpupool_dtype_name(tensor->dtype));
    if (bits / 8 != tensor->size)
        return error_set(err, GPUPOOL_E_INVALID,
                         "tensor \"%s\" needs %" PRIu64 " bytes by its shape and dtype, but its offsets span %" PRIu64,
                         tensor->name, bits / 8, tensor->size);
    return 0;
}

static struct tensor *append_tensor(struct parser *parser, const char *name)
{
    struct safetensors *header = &parser->header;

    if (header->n_tensors == parser->capacity) {
        size_t capacity = max_u64(64, 2 * parser->capacity);
        struct tensor *grown = reallocarray(header->tensors, capacity, sizeof(*grown));
        if (!grown)
            return NULL;
        header->tensors = grown;
        parser->capacity = capacity;
    }
    struct tensor *tensor = &header->tensors[header->n_tensors];
    *tensor = (struct tensor){.name = strdup(name), .listed = header->n_tensors};
    header->n_tensors++;
    return tensor->name ? tensor : NULL;
}

static int read_tensor(struct parser *parser, struct json_reader *reader, const char *name, struct error *err)
{
    json_t *entry = NULL;

    if (strlen(name) > GPUPOOL_MAX_NAME)
        return error_set(err, GPUPOOL_E_LIMIT, "the name of tensor \"%.64s...\" has %zu bytes, and the limit is %d",
                         name, strlen(name), GPUPOOL_MAX_NAME);
    if (parser->header.n_tensors == GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "has more tensors than the limit of %d", GPUPOOL_MAX_BLOCKS);
    struct tensor *tensor = append_tensor(parser, name);
    if (!tensor)
        return error_no_heap(err);

    int rc = json_reader_value(reader, &entry, err);
    if (rc == 0)
        rc = read_dtype(tensor, json_object_get(entry, "dtype"), err);
    if (rc == 0)
        rc = read_shape(tensor, json_object_get(entry, "shape"), err);
    if (rc == 0)
        rc = read_offsets(tensor, json_object_get(entry, "data_offsets"), parser->data_start, err);
    if (rc == 0)
        rc = check_size(tensor, err);
    json_decref(entry);
    return rc;
}

static int read_metadata_entry(struct json_reader *reader, const char *key, void *metadata, struct error *err)
{
    json_t *value;

    if (json_reader_peek(reader) != '"')
        return error_set(err, GPUPOOL_E_INVALID, "the value of metadata \"%.255s\" is not a string", key);
    if (json_object_get(metadata, key))
        return error_set(err, GPUPOOL_E_INVALID, "has the metadata \"%.255s\" twice", key);
    if (json_object_size(metadata) == GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "has more metadata entries than the limit of %d", GPUPOOL_MAX_BLOCKS);
    int rc = json_reader_value(reader, &value, err);
    if (rc == 0 && json_object_set_new_nocheck(metadata, key, value) != 0)
        return error_no_heap(err);
    return rc;
}

static int read_metadata(struct safetensors *header, struct json_reader *reader, struct error *err)
{
    if (json_reader_peek(reader) == 'n') { /* null, which some writers give for none */
        json_t *null;
        return json_reader_value(reader, &null, err);
    }
    header->metadata = json_object();
    return header->metadata ? json_reader_object(reader, read_metadata_entry, header->metadata, err)
                            : error_no_heap(err);
}

static int read_entry(struct json_reader *reader, const char *key, void *arg, struct error *err)
{
    struct parser *parser = arg;

    if (json_object_get(parser->seen, key))
        return error_set(err, GPUPOOL_E_INVALID, "has \"%s\" twice in its header", key);
    if (json_object_set_new_nocheck(parser->seen, key, json_null()) != 0)
        return error_no_heap(err);
    return strcmp(key, SAFETENSORS_METADATA_KEY) == 0 ? read_metadata(&parser->header, reader, err)
                                                      : read_tensor(parser, reader, key, err);
}

/* An empty tensor comes before the one that starts at the same offset. */
static int by_offset(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;

    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    return (a->listed > b->listed) - (a->listed < b->listed);
}

static int check_tiling(const struct safetensors *header, uint64_t data_start, uint64_t file_size, struct error *err)
{
    uint64_t end = data_start;

    for (size_t i = 0; i < header->n_tensors; i++) {
        const struct tensor *tensor = &header->tensors[i];
        if (tensor->offset < end)
            return error_set(err, GPUPOOL_E_INVALID,
                             "tensors \"%s\" and \"%s\" overlap: one ends at offset %" PRIu64
                             ", and the next begins at %" PRIu64,
                             tensor[-1].name, tensor->name, end - data_start, tensor->offset - data_start);
        if (tensor->offset > end)
            return error_set(err, GPUPOOL_E_INVALID, "has a gap of %" PRIu64 " bytes before tensor \"%s\"",
                             tensor->offset - end, tensor->name);
        end += tensor->size;
    }
    if (end > file_size)
        return error_set(err, GPUPOOL_E_INVALID,
                         "is truncated: it has %" PRIu64 " bytes, and its header describes %" PRIu64
                         "; download it again",
                         file_size, end);
    if (end < file_size)
        return error_set(err, GPUPOOL_E_INVALID, "has %" PRIu64 " stray bytes after its last tensor", file_size - end);
    return 0;
}

int safetensors_parse(const void *start, size_t size, uint64_t file_size, struct safetensors *out, struct error *err)
{
    size_t end;

    int rc = safetensors_header_end(start, size, min_u64(size, file_size), &end, err);
    if (rc != 0)
        return rc;

    struct parser parser = {.data_start = end, .seen = json_object()};
    rc = json_read_document((const char *)start + SAFETENSORS_PREFIX, end - SAFETENSORS_PREFIX, read_entry, &parser,
                            err);
    json_decref(parser.seen);
    if (rc == 0 && parser.header.tensors)
        qsort(parser.header.tensors, parser.header.n_tensors, sizeof(struct tensor), by_offset);
    if (rc == 0)
        rc = check_tiling(&parser.header, end, file_size, err);
    if (rc == 0)
        *out = parser.header;
    else
        safetensors_clear(&parser.header);
    return rc;
}

void safetensors_clear(struct safetensors *header)
{
    for (size_t i = 0; i < header->n_tensors; i++)
        free(header->tensors[i].name);
    free(header->tensors);
    json_decref(header->metadata);
    *header = (struct safetensors){0};
}
