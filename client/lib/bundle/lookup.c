/* What a handle can answer without the daemon. */
#include <gpupool/binding.h>
#include <inttypes.h>

#include "client/lib/bundle/handle.h"
#include "common/text.h"

int bundle_handle_check(const gpupool_bundle *bundle, const char *function, struct error *err)
{
    if (!bundle)
        return error_set(err, GPUPOOL_E_INVALID, "%s() was given a NULL bundle", function);
    return context_check(bundle->pool, err);
}

int bundle_handle_check_stage(const gpupool_bundle *bundle, enum stage stage, const char *function, struct error *err)
{
    static const char *const states[] = {
        [STAGE_UNDEFINED] = "has no blocks yet; call gpupool_bundle_define() first",
        [STAGE_FILLING] = "has its blocks already",
        [STAGE_FAILED] = "could not be committed; close it and create it again",
        [STAGE_OPEN] = "is committed, and so read-only; create a new version to replace it",
    };
    int rc = bundle_handle_check(bundle, function, err);

    if (rc == 0 && bundle->stage != stage)
        rc = error_set(err, GPUPOOL_E_INVALID, "%s(): bundle '%s' %s", function, bundle->info->name,
                       states[bundle->stage]);
    return rc;
}

static int check_arguments(const gpupool_bundle *bundle, bool given, const char *function)
{
    int rc = bundle_handle_check(bundle, function, thread_error());

    return rc != 0 || given ? rc
                            : error_set(thread_error(), GPUPOOL_E_INVALID, "%s() was given a NULL pointer", function);
}

static int lacks(const gpupool_bundle *bundle, const char *what, const char *text)
{
    char printable[GPUPOOL_MAX_NAME + 1];

    return error_set(thread_error(), GPUPOOL_E_NOT_FOUND, "bundle '%s' has no %s '%s'", bundle->info->name, what,
                     text_printable(printable, sizeof(printable), text));
}

int bundle_handle_block(const gpupool_bundle *bundle, size_t index, gpupool_block *out, struct error *err)
{
    if (index >= gpupool_bundle_block_count(bundle))
        return error_set(err, GPUPOOL_E_NOT_FOUND, "bundle '%s' has %zu blocks, so none has the index %zu",
                         bundle->info->name, gpupool_bundle_block_count(bundle), index);

    const struct mapping *mapping = bundle->mapping;
    int rc = mapping ? mapping_check(mapping, "bundle", bundle->info->name, err) : 0;
    if (rc == 0)
        rc = catalog_block(&bundle->catalog, (uint32_t)index, mapping ? mapping->view.base : NULL, out, err);
    if (rc == 0) {
        out->device = mapping ? bundle->device->ordinal : bundle->info->device;
        out->read_only = bundle->stage != STAGE_FILLING;
    }
    return rc;
}

int bundle_handle_range(const gpupool_bundle *bundle, size_t index, uint64_t offset, uint64_t size, char **out,
                        struct error *err)
{
    char printable[GPUPOOL_MAX_NAME + 1];
    gpupool_block block;

    int rc = bundle_handle_block(bundle, index, &block, err);
    if (rc != 0)
        return rc;
    if (!bundle->mapping)
        return error_set(err, GPUPOOL_E_INVALID, "only the catalog of bundle '%s' was opened, and none of its bytes",
                         bundle->info->name);
    if (offset > block.size || size > block.size - offset)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%" PRIu64 " bytes at offset %" PRIu64 " reach beyond block '%s', which has %zu", size, offset,
                         text_printable(printable, sizeof(printable), block.tag), block.size);
    *out = size ? (char *)block.data + offset : NULL;
    return 0;
}

size_t gpupool_bundle_block_count(const gpupool_bundle *bundle)
{
    return bundle ? bundle->catalog.blocks.header.count : 0;
}

gpupool_status gpupool_bundle_block(gpupool_bundle *bundle, size_t index, gpupool_block *out)
{
    int rc = check_arguments(bundle, out, __func__);

    return rc != 0 ? rc : bundle_handle_block(bundle, index, out, thread_error());
}

gpupool_status gpupool_bundle_find(gpupool_bundle *bundle, const char *tag, gpupool_block *out)
{
    int rc = check_arguments(bundle, tag && out, __func__);
    if (rc != 0)
        return rc;

    uint32_t index = dictionary_find(&bundle->catalog.blocks, tag);
    return index == NO_ENTRY ? lacks(bundle, "block", tag) : bundle_handle_block(bundle, index, out, thread_error());
}

size_t gpupool_bundle_metadata_count(const gpupool_bundle *bundle)
{
    return bundle ? bundle->catalog.metadata.header.count : 0;
}

gpupool_status gpupool_bundle_metadata(gpupool_bundle *bundle, const char *key, const char **value)
{
    int rc = check_arguments(bundle, key && value, __func__);
    if (rc != 0)
        return rc;

    uint32_t index = dictionary_find(&bundle->catalog.metadata, key);
    return index == NO_ENTRY ? lacks(bundle, "metadata key", key)
                             : catalog_metadata(&bundle->catalog, index, &key, value, thread_error());
}

gpupool_status gpupool_bundle_metadata_at(gpupool_bundle *bundle, size_t index, const char **key, const char **value)
{
    int rc = check_arguments(bundle, key && value, __func__);
    if (rc != 0)
        return rc;
    if (index >= gpupool_bundle_metadata_count(bundle))
        return error_set(thread_error(), GPUPOOL_E_NOT_FOUND,
                         "bundle '%s' has %zu metadata entries, so none has the index %zu", bundle->info->name,
                         gpupool_bundle_metadata_count(bundle), index);
    return catalog_metadata(&bundle->catalog, (uint32_t)index, key, value, thread_error());
}

/* On a stream of its own, so that it waits for none of the application's work. */
static int download(struct gpu *gpu, void *to, const void *from, size_t size, struct error *err)
{
    struct gpu_context context;
    struct gpu_stream stream;

    int rc = gpu->ops->working_context(gpu, &context, err);
    if (rc == 0)
        rc = gpu->ops->stream_create(&context, &stream, err);
    if (rc != 0)
        return rc;
    rc = gpu->ops->copy_to_host(&stream, to, from, size, err);
    if (rc == 0)
        rc = gpu->ops->stream_sync(&stream, err);
    gpu->ops->stream_destroy(&stream);
    return rc;
}

gpupool_status gpupool_bundle_read(gpupool_bundle *bundle, size_t block, uint64_t offset, void *to, size_t size)
{
    char *from = NULL;
    int rc = check_arguments(bundle, to || size == 0, __func__);

    if (rc == 0)
        rc = bundle_handle_range(bundle, block, offset, size, &from, thread_error());
    if (rc == 0)
        rc = gpupool_bundle_begin_copy(bundle);
    if (rc != 0)
        return rc;
    if (from && bundle->device->gpu)
        rc = download(bundle->device->gpu, to, from, size, thread_error());
    else if (from)
        memcpy(to, from, size);
    gpupool_bundle_end_copy(bundle);
    return rc;
}

int gpupool_bundle_is_current(const gpupool_bundle *bundle)
{
    return bundle && atomic_load(&bundle->current);
}

const gpupool_bundle_info *gpupool_bundle_describe(const gpupool_bundle *bundle)
{
    return bundle ? bundle->info : NULL;
}
