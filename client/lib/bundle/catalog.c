#include "client/lib/bundle/catalog.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/bundle/file_limit.h"
#include "client/lib/session/fork.h"
#include "common/text.h"
#include "proto/bundle_limits.h"

#define CATALOG_MAGIC UINT32_C(0x74616367) /* "gcat" */
enum {
    CATALOG_FORMAT = 1
};

/* Stored, and followed by the dictionaries of blocks and of metadata. A reader ignores whatever comes after them. */
struct catalog_header {
    uint32_t magic;
    uint32_t format;
    uint64_t size;
};

/* Stored, up to the end of its shape, as the value of its tag. */
struct block_record {
    uint64_t offset; /* never below an earlier block's; of an alias, where it would have lain */
    uint64_t element_size;
    uint32_t alias_of; /* the index of the first block with these bytes, or NO_ENTRY */
    uint16_t dtype;
    uint16_t ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS];
};

static size_t record_size(size_t ndim)
{
    return offsetof(struct block_record, shape) + ndim * sizeof(uint64_t);
}

/* UINT64_MAX if they are more than any bundle can have. */
static uint64_t record_bits(const struct block_record *record)
{
    bool raw = record->dtype == GPUPOOL_DTYPE_RAW;
    uint64_t bits = raw ? 8 : gpupool_dtype_bits((gpupool_dtype)record->dtype);
    bool overflow = raw && __builtin_mul_overflow(bits, record->element_size, &bits);

    for (unsigned i = 0; i < record->ndim; i++) {
        if (record->shape[i] == 0)
            return 0;
        overflow |= __builtin_mul_overflow(bits, record->shape[i], &bits);
    }
    return overflow || bits / 8 > BUNDLE_MAX_SIZE ? UINT64_MAX : bits;
}

static bool read_record(const struct catalog *catalog, uint32_t index, struct block_record *out)
{
    size_t size;
    const char *value = dictionary_value(&catalog->blocks, index, &size);

    if (!value || size < record_size(0))
        return false;
    memcpy(out, value, min_u64(size, sizeof(*out)));
    return out->ndim <= GPUPOOL_MAX_DIMS && size >= record_size(out->ndim);
}

/* ---- Building ---- */

static int check_tag(const struct catalog *catalog, const char *tag, struct error *err)
{
    if (!tag)
        return error_set(err, GPUPOOL_E_INVALID, "its tag is NULL");
    if (strlen(tag) > GPUPOOL_MAX_NAME)
        return error_set(err, GPUPOOL_E_LIMIT, "its tag has %zu bytes, and the limit is %d", strlen(tag),
                         GPUPOOL_MAX_NAME);
    if (!text_is_utf8(tag))
        return error_set(err, GPUPOOL_E_INVALID, "its tag is not UTF-8");

    uint32_t twin = dictionary_find(&catalog->blocks, tag);
    return twin == NO_ENTRY ? 0 : error_set(err, GPUPOOL_E_INVALID, "block %u has the same tag", twin);
}

static int read_spec(const gpupool_block_spec *spec, struct block_record *out, struct error *err)
{
    unsigned bits = gpupool_dtype_bits(spec->dtype);

    if (memcmp(spec->reserved, (gpupool_block_spec){0}.reserved, sizeof(spec->reserved)) != 0)
        return error_set(err, GPUPOOL_E_INVALID, "its reserved fields are not zero");
    if (!gpupool_dtype_name(spec->dtype))
        return error_set(err, GPUPOOL_E_INVALID, "its dtype is %d, which is no gpupool_dtype", (int)spec->dtype);
    if (spec->ndim > GPUPOOL_MAX_DIMS)
        return error_set(err, GPUPOOL_E_LIMIT, "it has %u dimensions, and the limit is %d", spec->ndim,
                         GPUPOOL_MAX_DIMS);
    if (bits != 0 && spec->element_size != 0 && spec->element_size != bits / 8)
        return error_set(err, GPUPOOL_E_INVALID, "its element_size is %" PRIu64 ", but %s has %u bits",
                         spec->element_size, gpupool_dtype_name(spec->dtype), bits);
    *out = (struct block_record){.element_size = bits ? bits / 8 : max_u64(spec->element_size, 1),
                                 .alias_of = NO_ENTRY,
                                 .dtype = (uint16_t)spec->dtype,
                                 .ndim = (uint16_t)spec->ndim};
    memcpy(out->shape, spec->shape, spec->ndim * sizeof(uint64_t));
    return 0;
}

static int resolve_alias(const struct catalog *catalog, const char *tag, struct block_record *record, struct error *err)
{
    char printable[GPUPOOL_MAX_NAME + 1];
    uint32_t index = dictionary_find(&catalog->blocks, tag);
    struct block_record original;

    if (index == NO_ENTRY || !read_record(catalog, index, &original))
        return error_set(err, GPUPOOL_E_INVALID, "it is an alias of '%s', which is no earlier block",
                         text_printable(printable, sizeof(printable), tag));
    if (record_bits(&original) != record_bits(record))
        return error_set(
            err, GPUPOOL_E_INVALID, "it has %" PRIu64 " bytes, but is an alias of '%s', which has %" PRIu64,
            record_bits(record) / 8, text_printable(printable, sizeof(printable), tag), record_bits(&original) / 8);
    record->alias_of = original.alias_of == NO_ENTRY ? index : original.alias_of;
    return 0;
}

static int add_block(struct catalog *catalog, const gpupool_block_spec *spec, struct error *err)
{
    struct block_record record;
    int rc = check_tag(catalog, spec->tag, err);

    if (rc == 0)
        rc = read_spec(spec, &record, err);
    if (rc != 0)
        return rc;

    uint64_t bits = record_bits(&record);
    record.offset = round_up(catalog->size, GPUPOOL_BLOCK_ALIGNMENT);
    if (bits / 8 > BUNDLE_MAX_SIZE - record.offset)
        return error_set(err, GPUPOOL_E_LIMIT, "its shape takes the bundle beyond the limit of %s",
                         size_text(BUNDLE_MAX_SIZE).chars);
    if (bits % 8 != 0)
        return error_set(err, GPUPOOL_E_INVALID, "its %" PRIu64 " bits do not fill whole bytes", bits);
    if (spec->alias_of)
        rc = resolve_alias(catalog, spec->alias_of, &record, err);
    else if (bits > 0)
        catalog->size = record.offset + bits / 8;
    return rc != 0 ? rc : dictionary_put(&catalog->blocks, spec->tag, &record, record_size(record.ndim), err);
}

void catalog_forget_blocks(struct catalog *catalog)
{
    dictionary_free(&catalog->blocks);
    catalog->size = 0;
}

int catalog_lay_out(struct catalog *catalog, const gpupool_block_spec *specs, size_t n, struct error *err)
{
    catalog_forget_blocks(catalog);
    if (n > GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "the bundle has %zu blocks, and the limit is %d", n, GPUPOOL_MAX_BLOCKS);
    if (n > 0 && !specs)
        return error_set(err, GPUPOOL_E_INVALID, "the specs of the bundle's %zu blocks are NULL", n);

    for (size_t i = 0; i < n; i++) {
        char printable[GPUPOOL_MAX_NAME + 1];
        struct error cause;

        if (add_block(catalog, &specs[i], &cause) == 0)
            continue;
        catalog_forget_blocks(catalog);
        return error_set(err, cause.status, "block %zu, '%s': %s", i,
                         text_printable(printable, sizeof(printable), specs[i].tag ? specs[i].tag : ""), cause.text);
    }
    return 0;
}

int catalog_set_metadata(struct catalog *catalog, const char *key, const char *value, struct error *err)
{
    uint32_t index = dictionary_find(&catalog->metadata, key);
    size_t size = strlen(value);
    uint64_t total = catalog->metadata_bytes + size;

    if (index == NO_ENTRY)
        total += strlen(key);
    else
        total -= catalog->metadata.entries[index].value_size;
    if (total > GPUPOOL_MAX_METADATA || (index == NO_ENTRY && catalog->metadata.header.count == GPUPOOL_MAX_BLOCKS))
        return error_set(err, GPUPOOL_E_LIMIT, "a bundle's metadata is limited to %d entries and %s in all",
                         GPUPOOL_MAX_BLOCKS, size_text(GPUPOOL_MAX_METADATA).chars);
    if (!text_is_utf8(key) || !text_is_utf8(value)) {
        char printable[GPUPOOL_MAX_NAME + 1];
        return error_set(err, GPUPOOL_E_INVALID, "the metadata key '%s', or its value, is not UTF-8",
                         text_printable(printable, sizeof(printable), key));
    }

    int rc = dictionary_put(&catalog->metadata, key, value, size, err);
    if (rc == 0)
        catalog->metadata_bytes = total;
    return rc;
}

int catalog_save(const struct catalog *catalog, int *out, struct error *err)
{
    struct catalog_header header = {.magic = CATALOG_MAGIC, .format = CATALOG_FORMAT, .size = catalog->size};
    uint64_t size =
        sizeof(header) + dictionary_stored_size(&catalog->blocks) + dictionary_stored_size(&catalog->metadata);

    if (size > file_size_limit())
        return error_set(err, GPUPOOL_E_LIMIT,
                         "the bundle's catalog takes %s, more than this process may write to a file; raise `ulimit -f`",
                         size_text(size).chars);

    fork_defer();
    int fd = fd_track(memfd_create("gpupool-catalog", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    fork_allow();
    if (fd < 0 || write(fd, &header, sizeof(header)) != sizeof(header) || !dictionary_write(&catalog->blocks, fd) ||
        !dictionary_write(&catalog->metadata, fd) || fcntl(fd, F_ADD_SEALS, CATALOG_SEALS | F_SEAL_SEAL) != 0) {
        int rc = error_errno(err, "cannot write the bundle's catalog");
        fd_close(fd);
        return rc;
    }
    *out = fd;
    return 0;
}

/* ---- Reading ---- */

static int damaged(struct error *err)
{
    return error_set(err, GPUPOOL_E_PROTOCOL, "the bundle's catalog is damaged; its owner must create it again");
}

static int view(struct catalog *catalog, uint64_t node_size, struct error *err)
{
    const struct catalog_header *header = catalog->mapped;
    const char *at = (const char *)(header + 1);
    const char *end = (const char *)catalog->mapped + catalog->mapped_size;

    if (header->magic == CATALOG_MAGIC && header->format > CATALOG_FORMAT)
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "the bundle's catalog has format %u, and gpupool %s knows only %d; upgrade the library",
                         header->format, GPUPOOL_VERSION, CATALOG_FORMAT);
    catalog->size = header->size;
    if (header->magic != CATALOG_MAGIC || header->size > node_size || !dictionary_view(&catalog->blocks, &at, end) ||
        !dictionary_view(&catalog->metadata, &at, end))
        return damaged(err);
    return 0;
}

int catalog_map(struct catalog *out, int fd, uint64_t node_size, struct error *err)
{
    struct stat file;

    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || fstat(fd, &file) != 0)
        return error_errno(err, "cannot examine the bundle's catalog");
    if ((seals & CATALOG_SEALS) != CATALOG_SEALS || (size_t)file.st_size < sizeof(struct catalog_header))
        return damaged(err);

    struct catalog catalog = {.mapped_size = (size_t)file.st_size, .author = file.st_uid};
    catalog.mapped = mmap(NULL, catalog.mapped_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (catalog.mapped == MAP_FAILED)
        return error_errno(err, "cannot map the bundle's catalog");

    int rc = view(&catalog, node_size, err);
    if (rc == 0)
        *out = catalog;
    else
        catalog_free(&catalog);
    return rc;
}

void catalog_free(struct catalog *catalog)
{
    if (catalog->mapped) {
        munmap(catalog->mapped, catalog->mapped_size);
    } else {
        dictionary_free(&catalog->blocks);
        dictionary_free(&catalog->metadata);
    }
}

static const char *read_tag(const struct catalog *catalog, uint32_t index)
{
    const char *tag = dictionary_key(&catalog->blocks, index);

    return tag && strnlen(tag, GPUPOOL_MAX_NAME + 1) <= GPUPOOL_MAX_NAME ? tag : NULL;
}

int catalog_block(const struct catalog *catalog, uint32_t index, char *base, gpupool_block *out, struct error *err)
{
    const char *tag = read_tag(catalog, index), *alias_of = NULL;
    struct block_record record, original;

    if (!tag || !read_record(catalog, index, &record))
        return damaged(err);
    if (!gpupool_dtype_name((gpupool_dtype)record.dtype))
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "block %u has element type %u, which gpupool %s does not know; upgrade the library", index,
                         record.dtype, GPUPOOL_VERSION);
    if (record.alias_of != NO_ENTRY) {
        if (record.alias_of >= index || !read_record(catalog, record.alias_of, &original) ||
            !(alias_of = read_tag(catalog, record.alias_of)))
            return damaged(err);
        record.offset = original.offset;
    }

    uint64_t bits = record_bits(&record);
    if (bits % 8 != 0 || bits / 8 > excess(catalog->size, record.offset) ||
        record.offset % GPUPOOL_BLOCK_ALIGNMENT != 0)
        return damaged(err);

    unsigned element_bits = gpupool_dtype_bits((gpupool_dtype)record.dtype);
    *out = (gpupool_block){.data = bits && base ? base + record.offset : NULL,
                           .size = bits / 8,
                           .dtype = (gpupool_dtype)record.dtype,
                           .ndim = record.ndim,
                           .element_size = element_bits ? element_bits / 8 : record.element_size,
                           .tag = tag,
                           .alias_of = alias_of,
                           .index = index};
    memcpy(out->shape, record.shape, record.ndim * sizeof(uint64_t));
    return 0;
}

int catalog_metadata(const struct catalog *catalog, uint32_t index, const char **key, const char **value,
                     struct error *err)
{
    size_t size;
    const char *its_key = dictionary_key(&catalog->metadata, index);
    const char *its_value = dictionary_value(&catalog->metadata, index, &size);

    if (!its_key || !its_value)
        return damaged(err);
    *key = its_key;
    *value = its_value;
    return 0;
}

uint32_t catalog_block_near(const struct catalog *catalog, uint64_t offset)
{
    uint32_t low = 0, high = catalog->blocks.header.count;

    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        struct block_record record;

        if (read_record(catalog, middle, &record) && record.offset <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return low > 0 ? low - 1 : NO_ENTRY;
}
