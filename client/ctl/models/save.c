#include <endian.h>
#include <stdlib.h>

#include "client/ctl/commands.h"
#include "client/ctl/models/atomic_file.h"
#include "client/ctl/models/export.h"
#include "client/ctl/models/listing.h"
#include "client/ctl/models/safetensors.h"
#include "client/ctl/output.h"

struct save {
    gpupool_bundle *bundle;
    size_t *order; /* of the blocks in the file */
    size_t n_blocks;
    uint64_t size; /* of all the blocks */
    char *header;
    size_t header_size;
    size_t n_retyped;
};

/* A block whose type safetensors lacks is saved as parts of its elements, which make one more dimension. */
static gpupool_dtype saved_dtype(const gpupool_block *block)
{
    return block->dtype == GPUPOOL_DTYPE_RAW    ? GPUPOOL_DTYPE_U8
           : block->dtype == GPUPOOL_DTYPE_C128 ? GPUPOOL_DTYPE_F64
                                                : block->dtype;
}

static unsigned saved_element_bytes(const gpupool_block *block)
{
    return (unsigned)max_u64(1, gpupool_dtype_bits(saved_dtype(block)) / 8);
}

/* The format allows no padding. With the widest elements first, each tensor is still aligned in a mapped file. */
static void choose_order(struct save *save)
{
    size_t placed = 0;

    save->order = must(calloc(save->n_blocks + 1, sizeof(*save->order)));
    for (unsigned width = 8; width > 0; width /= 2) {
        for (size_t i = 0; i < save->n_blocks; i++) {
            gpupool_block block = export_block_at(save->bundle, i);
            if (saved_element_bytes(&block) == width)
                save->order[placed++] = i;
        }
    }
}

static json_t *describe_block(const gpupool_block *block, uint64_t offset)
{
    json_t *entry = must(json_object());
    uint64_t end = offset + block->size;

    json_set_text(entry, "dtype", gpupool_dtype_name(saved_dtype(block)));
    json_t *shape = json_set_array(entry, "shape");
    for (uint32_t i = 0; i < block->ndim; i++)
        json_push(shape, json_integer((json_int_t)block->shape[i]));
    if (block->element_size > saved_element_bytes(block))
        json_push(shape, json_integer((json_int_t)(block->element_size / saved_element_bytes(block))));
    json_set(entry, "data_offsets", json_pack("[II]", (json_int_t)offset, (json_int_t)end));
    return entry;
}

/* One member at a time, as a tree of a million would take a gigabyte. Takes over the value. */
static void write_member(FILE *header, const char *key, json_t *value)
{
    json_t *member = must(json_object());

    json_set(member, key, value);
    if (ftell(header) > 1)
        fputc(',', header);
    json_dumpf(member, header, JSON_COMPACT | JSON_EMBED);
    json_decref(member);
}

static int write_members(struct save *save, FILE *header, struct error *err)
{
    if (gpupool_bundle_metadata_count(save->bundle) > 0)
        write_member(header, SAFETENSORS_METADATA_KEY, metadata_json(save->bundle));
    for (size_t i = 0; i < save->n_blocks && ftell(header) <= SAFETENSORS_MAX_HEADER; i++) {
        gpupool_block block = export_block_at(save->bundle, save->order[i]);
        if (strcmp(block.tag, SAFETENSORS_METADATA_KEY) == 0)
            return error_set(err, GPUPOOL_E_INVALID, "safetensors reserves the name of the block \"%s\"; use cat",
                             block.tag);
        write_member(header, block.tag, describe_block(&block, save->size));
        save->size += block.size;
        save->n_retyped += saved_dtype(&block) != block.dtype;
    }
    return 0;
}

static int make_header(struct save *save, struct error *err)
{
    FILE *header = must(open_memstream(&save->header, &save->header_size));

    fputc('{', header);
    int rc = write_members(save, header, err);
    fputc('}', header);
    fprintf(header, "%*s", (int)(-ftell(header) & 7), "");
    bool failed = ferror(header);
    if (fclose(header) != 0 || failed)
        return error_no_heap(err);
    if (rc == 0 && save->header_size > SAFETENSORS_MAX_HEADER)
        return error_set(err, GPUPOOL_E_LIMIT, "the tags and metadata need more than a safetensors header's %d bytes",
                         SAFETENSORS_MAX_HEADER);
    return rc;
}

static int write_all(const struct save *save, struct sink *sink, struct error *err)
{
    uint64_t length = htole64(save->header_size);

    int rc = sink_write(sink, &length, sizeof(length), err);
    if (rc == 0)
        rc = sink_write(sink, save->header, save->header_size, err);
    for (size_t i = 0; rc == 0 && i < save->n_blocks; i++) {
        gpupool_block block = export_block_at(save->bundle, save->order[i]);
        rc = export_block(save->bundle, &block, sink, err);
    }
    return rc;
}

static int write_file(const struct save *save, const char *path, struct error *err)
{
    struct progress progress = progress_begin(save->size);
    struct sink sink = {.name = path, .progress = &progress};

    int rc = atomic_file_begin(path, &sink.stream, err);
    if (rc != 0)
        return rc;
    rc = write_all(save, &sink, err);
    if (rc == 0)
        rc = atomic_file_commit(sink.stream, path, err);
    else
        atomic_file_abandon(sink.stream);
    progress_end(&progress);
    if (rc == 0)
        print_line(stdout, "saved %s: %zu tensor%s, %s", path, save->n_blocks, plural(save->n_blocks),
                   size_text(save->size).chars);
    return rc;
}

static int run_save(struct invocation *ctl, struct error *err)
{
    const char *path = ctl->args[1];
    struct sink standard_output = {0};
    struct save save = {0};

    int rc = strcmp(path, "-") == 0 ? sink_open_stdout(&standard_output, err) : 0;
    if (rc == 0)
        rc = export_open(ctl, ctl->args[0], &save.bundle, err);
    if (rc != 0)
        return rc;
    save.n_blocks = gpupool_bundle_block_count(save.bundle);
    choose_order(&save);
    rc = make_header(&save, err);
    if (rc == 0)
        rc = standard_output.stream ? write_all(&save, &standard_output, err) : write_file(&save, path, err);
    if (rc == 0 && save.n_retyped > 0)
        print_line(stderr, "gpupoolctl: note: safetensors has no RAW or C128; blocks saved as U8 or F64 instead: %zu",
                   save.n_retyped);
    free(save.header);
    free(save.order);
    gpupool_bundle_close(save.bundle);
    return rc;
}

const struct command save_command = {
    .name = "save",
    .arguments = "NAME FILE",
    .min_args = 2,
    .max_args = 2,
    .summary = "write a bundle to a safetensors file",
    .details = "Writes a bundle and its metadata to a safetensors file, which appears, or is\n"
               "replaced, only once it is complete. A FILE of - is standard output.\n",
    .run = run_save,
};
