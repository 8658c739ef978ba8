#include "client/ctl/models/model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/folder.h"
#include "client/ctl/models/impostor.h"
#include "client/ctl/models/index.h"
#include "client/ctl/models/pipeline.h"
#include "client/ctl/models/safetensors.h"
#include "client/ctl/output.h"

/* A file that has just joined the model, and is its last. */
struct opened {
    int fd;
    const char *path;
    uint64_t size;
    unsigned char start[IMPOSTOR_SAMPLE];
    size_t n_start;
};

/* The caller closes out->fd if it is not negative, even after a failure. */
static int add_file(struct model *model, const char *path, struct opened *out, struct error *err)
{
    struct model_file file = {.first_block = model->n_blocks};

    *out = (struct opened){.fd = -1, .path = path};
    if (model->n_files == model->file_capacity) {
        size_t capacity = max_u64(8, 2 * model->file_capacity);
        struct model_file *grown = reallocarray(model->files, capacity, sizeof(*grown));
        if (!grown)
            return error_no_heap(err);
        model->files = grown;
        model->file_capacity = capacity;
    }
    int rc = file_open(path, &out->fd, &file.status, err);
    if (rc != 0)
        return rc;
    file.path = strdup(path);
    if (!file.path)
        return error_no_heap(err);
    model->files[model->n_files++] = file;
    out->size = (uint64_t)file.status.st_size;
    out->n_start = min_u64(out->size, sizeof(out->start));
    return file_read_start(out->fd, path, out->start, out->n_start, err);
}

static int close_file(const struct opened *file, int rc)
{
    if (file->fd >= 0)
        close(file->fd);
    return rc;
}

static bool make_room_for_block(struct model *model)
{
    if (model->n_blocks < model->block_capacity)
        return true;
    size_t capacity = max_u64(64, 2 * model->block_capacity);
    gpupool_block_spec *specs = reallocarray(model->specs, capacity, sizeof(*specs));
    if (!specs)
        return false;
    model->specs = specs;
    struct model_range *ranges = reallocarray(model->ranges, capacity, sizeof(*ranges));
    if (!ranges)
        return false;
    model->ranges = ranges;
    model->block_capacity = capacity;
    return true;
}

static const struct model_file *file_of_block(const struct model *model, size_t block)
{
    const struct model_file *file = model->files;

    while (block >= file->first_block + file->n_blocks)
        file++;
    return file;
}

static int add_block(struct model *model, const char *prefix, const struct tensor *tensor, struct error *err)
{
    struct model_file *file = &model->files[model->n_files - 1];
    char tag[GPUPOOL_MAX_NAME + 1];

    if (snprintf(tag, sizeof(tag), "%s%s", prefix, tensor->name) > GPUPOOL_MAX_NAME)
        return error_set(err, GPUPOOL_E_LIMIT, "%s: the tag \"%s%s\" is longer than the limit of %d bytes", file->path,
                         prefix, tensor->name, GPUPOOL_MAX_NAME);
    if (model->n_blocks == GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "%s: takes the model past the limit of %d tensors", file->path,
                         GPUPOOL_MAX_BLOCKS);
    const json_t *other = json_object_get(model->tags, tag);
    if (other)
        return error_set(err, GPUPOOL_E_INVALID, "%s: tensor \"%s\" is also in %s", file->path, tensor->name,
                         file_of_block(model, (size_t)json_integer_value(other))->path);
    if (!make_room_for_block(model) ||
        json_object_set_new_nocheck(model->tags, tag, json_integer((json_int_t)model->n_blocks)) != 0)
        return error_no_heap(err);

    gpupool_block_spec *spec = &model->specs[model->n_blocks];
    *spec = (gpupool_block_spec){
        .tag = json_object_iter_key(json_object_iter_at(model->tags, tag)),
        .dtype = tensor->dtype,
        .ndim = tensor->ndim,
    };
    memcpy(spec->shape, tensor->shape, sizeof(spec->shape));
    model->ranges[model->n_blocks++] = (struct model_range){tensor->offset, tensor->size};
    model->size += tensor->size;
    file->n_blocks++;
    return 0;
}

static int compare_copy(const struct model *model, const char *prefix, const struct opened *file,
                        const struct tensor *copy, struct error *err)
{
    char tag[2 * GPUPOOL_MAX_NAME + 2];

    snprintf(tag, sizeof(tag), "%s%s", prefix, copy->name);
    size_t block = (size_t)json_integer_value(json_object_get(model->tags, tag));
    const gpupool_block_spec *spec = &model->specs[block];
    const char *first = file_of_block(model, block)->path;
    bool equal = spec->dtype == copy->dtype && spec->ndim == copy->ndim &&
                 memcmp(spec->shape, copy->shape, sizeof(spec->shape)) == 0;

    int rc =
        equal ? file_compare(first, model->ranges[block].offset, file->path, copy->offset, copy->size, &equal, err) : 0;
    if (rc == 0 && !equal)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%s: tensor \"%s\" differs from its copy in %s; the index names that copy, but Transformers "
                         "and diffusers would load this one, so remove the one that is stale",
                         file->path, copy->name, first);
    return rc;
}

/* Where a file disagrees with an earlier one, both values are kept: the later under a key that names its file. */
static int merge_metadata(struct model *model, json_t *metadata, const char *prefix, const char *path,
                          struct error *err)
{
    for (void *entry = json_object_iter(metadata); entry; entry = json_object_iter_next(metadata, entry)) {
        const char *key = json_object_iter_key(entry);
        json_t *value = json_object_iter_value(entry);
        const json_t *earlier = json_object_get(model->metadata, key);
        char *qualified = NULL;

        if (earlier && !json_equal(earlier, value) && asprintf(&qualified, "%s%s/%s", prefix, basename(path), key) < 0)
            return error_no_heap(err);
        int failed = json_object_set_nocheck(model->metadata, qualified ? qualified : key, value);
        free(qualified);
        if (failed)
            return error_no_heap(err);
    }
    return 0;
}

/* A length below 4 GiB and then an opening brace, which no impostor has. */
static bool starts_like_safetensors(const struct opened *file)
{
    return file->n_start > SAFETENSORS_PREFIX && memcmp(file->start + 4, "\0\0\0\0{", 5) == 0;
}

static int read_header(const struct opened *file, struct safetensors *out, struct error *err)
{
    size_t end = 0;

    if ((!starts_like_safetensors(file) && impostor_check(file->path, file->start, file->n_start, err) != 0) ||
        safetensors_header_end(file->start, file->n_start, file->size, &end, err) != 0)
        return file_blame(file->path, err);
    char *header = malloc(end);
    if (!header)
        return error_no_heap(err);
    int rc = file_read_start(file->fd, file->path, header, end, err);
    if (rc == 0 && safetensors_parse(header, end, file->size, out, err) != 0)
        rc = file_blame(file->path, err);
    free(header);
    return rc;
}

static int add_tensors(struct model *model, const struct opened *file, const char *prefix, model_filter_fn filter,
                       void *arg, struct error *err)
{
    struct safetensors header = {0};

    int rc = read_header(file, &header, err);
    for (size_t i = 0; rc == 0 && i < header.n_tensors; i++) {
        enum model_claim claim = filter ? filter(header.tensors[i].name, arg) : MODEL_TAKE;

        if (claim == MODEL_TAKE)
            rc = add_block(model, prefix, &header.tensors[i], err);
        else if (claim == MODEL_COMPARE)
            rc = compare_copy(model, prefix, file, &header.tensors[i], err);
    }
    if (rc == 0)
        rc = merge_metadata(model, header.metadata, prefix, file->path, err);
    safetensors_clear(&header);
    return rc;
}

int model_add_safetensors(struct model *model, const char *path, const char *prefix, model_filter_fn filter, void *arg,
                          struct error *err)
{
    struct opened file;

    int rc = add_file(model, path, &file, err);
    return close_file(&file, rc != 0 ? rc : add_tensors(model, &file, prefix, filter, arg, err));
}

int model_read_text(struct model *model, const char *path, char **out, size_t *size, struct error *err)
{
    struct opened file;

    int rc = close_file(&file, add_file(model, path, &file, err));
    return rc != 0 ? rc : file_read_text(path, out, size, err);
}

int model_read_json(struct model *model, const char *path, json_member_fn member, void *arg, struct error *err)
{
    char *text = NULL;
    size_t size;

    int rc = model_read_text(model, path, &text, &size, err);
    if (rc == 0 && json_read_document(text, size, member, arg, err) != 0)
        rc = file_blame(path, err);
    free(text);
    return rc;
}

void model_note(struct model *model, const char *format, ...)
{
    va_list arguments;
    char *note;

    va_start(arguments, format);
    note = must(vasprintf(&note, format, arguments) < 0 ? NULL : note);
    va_end(arguments);
    json_push(model->notes, json_text(note));
    free(note);
}

static int add_by_contents(struct model *model, const struct opened *file, bool raw, struct error *err)
{
    if (!raw && (name_ends_with(file->path, ".safetensors") || starts_like_safetensors(file)))
        return add_tensors(model, file, "", NULL, NULL, err);
    if (!raw && impostor_check(file->path, file->start, file->n_start, err) != 0) {
        error_append(err, ", or give --raw to load its bytes as they are");
        return file_blame(file->path, err);
    }
    struct tensor bytes = {
        .name = MODEL_RAW_TAG, .dtype = GPUPOOL_DTYPE_U8, .ndim = 1, .shape = {file->size}, .size = file->size};
    return add_block(model, "", &bytes, err);
}

static int add_path(struct model *model, const char *path, const struct model_options *options, struct error *err)
{
    struct opened file;
    struct stat status;

    if (!options->raw && stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return folder_read(model, path, options->variant, err);
    if (options->variant)
        return error_set(err, GPUPOOL_E_INVALID, "%s: is not a folder, so --variant has nothing to choose from", path);
    if (!options->raw && strcasecmp(basename(path), PIPELINE_INDEX) == 0)
        return error_set(err, GPUPOOL_E_INVALID, "%s: only lists a pipeline's components; give its folder", path);
    if (!options->raw && index_has_name(path))
        return index_read(model, path, "", err);
    int rc = add_file(model, path, &file, err);
    return close_file(&file, rc != 0 ? rc : add_by_contents(model, &file, options->raw, err));
}

int model_read(const char *path, const struct model_options *options, struct model *out, struct error *err)
{
    struct model model = {.metadata = json_object(), .notes = json_array(), .tags = json_object()};

    int rc = model.metadata && model.notes && model.tags ? add_path(&model, path, options, err) : error_no_heap(err);
    if (rc == 0)
        *out = model;
    else
        model_clear(&model);
    return rc;
}

void model_clear(struct model *model)
{
    for (size_t i = 0; i < model->n_files; i++)
        free(model->files[i].path);
    free(model->folder);
    free(model->files);
    free(model->specs);
    free(model->ranges);
    json_decref(model->metadata);
    json_decref(model->notes);
    json_decref(model->tags);
    *model = (struct model){0};
}

/* Whether a part of the path, from its start or from a slash on, is hidden. A lone dot only names the folder. */
static bool is_hidden(const char *path)
{
    for (const char *dot = path; (dot = strchr(dot, '.')); dot++)
        if ((dot == path || dot[-1] == '/') && dot[1] != '/')
            return true;
    return false;
}

int model_source_key(const struct model *model, char out[GPUPOOL_SOURCE_KEY_SIZE], struct error *err)
{
    const char *path = model->folder ? model->folder : model->files[0].path;

    for (size_t i = 0; model->folder && i < model->n_files; i++)
        if (is_hidden(model->files[i].path + strlen(model->folder)))
            return error_set(err, GPUPOOL_E_INVALID, "%s: is hidden, so the folder's source key would miss its changes",
                             model->files[i].path);
    gpupool_status status = gpupool_source_key(&path, 1, out);
    return status == GPUPOOL_OK ? 0 : error_set(err, status, "%s", gpupool_last_error());
}
