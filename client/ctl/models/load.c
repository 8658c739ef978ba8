/* There is no handler for Ctrl-C: a draft ends with its creator, so dying publishes nothing and keeps nothing. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/ctl/commands.h"
#include "client/ctl/models/file.h"
#include "client/ctl/models/model.h"
#include "client/ctl/models/progress.h"
#include "client/ctl/output.h"
#include "client/lib/bundle/request.h"
#include "client/lib/session/name.h"
#include "common/units.h"

#define GPU_OPTIONS_ADVICE "--spillable and --ready are for a GPU: add --device, such as --device 0"

struct load {
    const char *path;
    const char *name;
    const char *device_as_typed;
    int device;
    bool if_changed;
    struct model_options reading;
    gpupool_bundle_options options;
    char source_key[GPUPOOL_MAX_NAME + 1];

    struct model model;
    gpupool_bundle *bundle;
    struct progress progress;
    uint64_t done; /* by the files before the one being read */
};

static int parse_ttl(const char *typed, int64_t *out, struct error *err)
{
    uint64_t ms;

    *out = -1;
    if (strcmp(typed, "never") == 0)
        return 0;
    if (parse_time_ms(typed, &ms, err) != 0)
        return WRONG_USAGE;
    if (ms == 0)
        return usage_error(err, "--ttl must be longer than 0; give --ttl never to keep the bundle for good");
    *out = (int64_t)ms;
    return 0;
}

static int read_options(const struct invocation *ctl, struct load *load, struct error *err)
{
    const char *mode = option_value(ctl, "mode"), *ttl = option_value(ctl, "ttl");
    const char *device = option_value(ctl, "device");
    bool may_replace = option_given(ctl, "replace") || option_given(ctl, "if-changed");

    *load = (struct load){
        .path = ctl->args[0],
        .name = option_value(ctl, "name"),
        .device_as_typed = device ? device : "host",
        .if_changed = option_given(ctl, "if-changed"),
        .reading = {option_value(ctl, "variant"), option_given(ctl, "raw")},
        .options = {.struct_size = sizeof(load->options),
                    .group = option_value(ctl, "group"),
                    .source_key = option_value(ctl, "source-key")},
    };
    load->options.flags = GPUPOOL_BUNDLE_MAY_SLEEP | (option_given(ctl, "replace") ? GPUPOOL_BUNDLE_REPLACE : 0) |
                          (option_given(ctl, "spillable") ? GPUPOOL_BUNDLE_SPILLABLE : 0) |
                          (option_given(ctl, "no-spillable") ? GPUPOOL_BUNDLE_NOT_SPILLABLE : 0) |
                          (may_replace && !device ? GPUPOOL_BUNDLE_KEEP_DEVICE : 0) |
                          (option_given(ctl, "ready") ? GPUPOOL_BUNDLE_COMMIT_READY : 0);
    if (!load->name)
        return usage_error(err, "load needs --name NAME");
    if (refuse_empty_values(ctl, err) != 0)
        return WRONG_USAGE;
    if (!device && !may_replace && load->options.flags & (GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_COMMIT_READY))
        return usage_error(err, GPU_OPTIONS_ADVICE);

    int rc = mode ? parse_mode(mode, &load->options.mode, err) : 0;
    return rc == 0 && ttl ? parse_ttl(ttl, &load->options.ttl_ms, err) : rc;
}

/* For --group without --mode: under a private mode, the default or the old version's, a group would mean nothing. */
static int let_group_read(gpupool *pool, struct load *load, struct error *err)
{
    gpupool_bundle_listing *listing;

    int rc = library_result(gpupool_bundle_list(pool, load->name, &listing), err);
    if (rc != 0)
        return rc;
    const gpupool_bundle_info *current = bundle_listing_current(listing);
    load->options.mode = current ? current->mode | S_IRGRP : 0640;
    gpupool_bundle_listing_free(listing);
    return 0;
}

/* The same files give another bundle when they are read another way. */
static int derive_source_key(struct load *load, struct error *err)
{
    const char *way = load->reading.raw ? "raw" : load->reading.variant;
    char key[GPUPOOL_SOURCE_KEY_SIZE];

    int rc = model_source_key(&load->model, key, err);
    if (rc != 0)
        return error_append(err, "; to load it all the same, give --source-key");
    snprintf(load->source_key, sizeof(load->source_key), "%s%s%s", key, way ? ":" : "", way ? way : "");
    load->options.source_key = load->source_key;
    return 0;
}

/* Leaves load->bundle a draft, or else, for --if-changed, the bundle that is up to date. */
static int begin_bundle(gpupool *pool, struct load *load, int *must_load, struct error *err)
{
    const struct model *model = &load->model;
    gpupool_status status;

    if (load->if_changed) {
        load->options.flags |= GPUPOOL_BUNDLE_NO_LOAD;
        status =
            gpupool_bundle_open_or_create(pool, load->name, load->device, &load->options, -1, &load->bundle, must_load);
        if (status == GPUPOOL_OK && *must_load)
            status = gpupool_bundle_define(load->bundle, model->specs, model->n_blocks);
    } else {
        *must_load = 1;
        status = gpupool_bundle_create(pool, load->name, load->device, model->specs, model->n_blocks, &load->options,
                                       &load->bundle);
    }
    if (status == GPUPOOL_E_NO_MEMORY || status == GPUPOOL_E_QUOTA)
        return error_set(err, status, "%s: its %s do not fit: %s", load->path, size_text(model->size).chars,
                         gpupool_last_error());
    if (status == GPUPOOL_E_EXISTS && !load->if_changed)
        return error_set(err, status, "the name \"%s\" is taken; give --replace, --if-changed or another --name",
                         load->name);
    return library_result(status, err);
}

static int copy_metadata(struct load *load, struct error *err)
{
    json_t *metadata = load->model.metadata;

    for (void *at = json_object_iter(metadata); at; at = json_object_iter_next(metadata, at)) {
        const char *value = json_string_value(json_object_iter_value(at));
        if (library_result(gpupool_bundle_set_metadata(load->bundle, json_object_iter_key(at), value), err) != 0)
            return file_blame(load->path, err);
    }
    return 0;
}

static int on_progress(uint64_t done, uint64_t total, void *arg)
{
    struct load *load = arg;

    (void)total;
    progress_show(&load->progress, load->done + done);
    return 0;
}

static int fill_from(struct load *load, const struct model_file *file, int fd, struct error *err)
{
    gpupool_fill_options options = {.struct_size = sizeof(options), .progress = on_progress, .progress_arg = load};
    gpupool_fill *fills = must(calloc(file->n_blocks, sizeof(*fills)));
    uint64_t bytes = 0;

    for (size_t i = 0; i < file->n_blocks; i++) {
        const struct model_range *range = &load->model.ranges[file->first_block + i];
        fills[i] = (gpupool_fill){.block = file->first_block + i,
                                  .size = range->size,
                                  .fd = fd,
                                  .file_offset = range->offset,
                                  .file_name = file->path};
        bytes += range->size;
    }
    int rc = library_result(gpupool_bundle_fill(load->bundle, fills, file->n_blocks, &options), err);
    load->done += bytes;
    free(fills);
    return rc;
}

static int copy_file(struct load *load, const struct model_file *file, struct error *err)
{
    struct stat status;
    int fd;

    int rc = file_open(file->path, &fd, &status, err);
    if (rc != 0)
        return rc;
    if (file->n_blocks > 0)
        rc = fill_from(load, file, fd, err);
    /* Afterwards, so that it covers every moment since the header was read. */
    if (rc == 0)
        rc = file_check_unchanged(fd, file->path, &file->status, err);
    close(fd);
    return rc;
}

static int fill_and_commit(struct load *load, struct error *err)
{
    int rc = copy_metadata(load, err);

    load->progress = progress_begin(load->model.size);
    for (size_t i = 0; rc == 0 && i < load->model.n_files; i++)
        rc = copy_file(load, &load->model.files[i], err);
    if (rc == 0)
        rc = library_result(gpupool_bundle_commit(load->bundle, NULL), err);
    progress_end(&load->progress);
    return rc;
}

/* The device may be that of the bundle which had the name, so this is known only now. */
static int check_gpu_options(const struct load *load, struct error *err)
{
    if (load->options.flags & (GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_COMMIT_READY) &&
        load->options.flags & GPUPOOL_BUNDLE_KEEP_DEVICE &&
        gpupool_bundle_describe(load->bundle)->device == GPUPOOL_HOST)
        return usage_error(err, GPU_OPTIONS_ADVICE);
    return 0;
}

static bool has_other_settings(gpupool *pool, const struct load *load, const gpupool_bundle_info *info)
{
    const gpupool_bundle_options *asked = &load->options;
    uint32_t unwanted =
        info->flags & GPUPOOL_BUNDLE_SPILLABLE ? GPUPOOL_BUNDLE_NOT_SPILLABLE : GPUPOOL_BUNDLE_SPILLABLE;
    uint32_t group = info->group;
    struct error ignored;

    if (asked->group)
        group_parse(pool, asked->group, &group, &ignored);
    return group != info->group || (asked->mode != 0 && asked->mode != info->mode) || (asked->flags & unwanted) ||
           (asked->ttl_ms != 0 && (asked->ttl_ms < 0 ? 0 : asked->ttl_ms) != info->ttl_ms);
}

static void report(gpupool *pool, const struct load *load, bool loaded)
{
    const gpupool_bundle_info *info = gpupool_bundle_describe(load->bundle);

    for (size_t i = 0; loaded && i < json_array_size(load->model.notes); i++)
        print_line(stderr, "gpupoolctl: note: %s", json_string_value(json_array_get(load->model.notes, i)));
    if (!loaded && has_other_settings(pool, load, info))
        print_line(stderr, "gpupoolctl: note: the bundle keeps its earlier settings; to change them, give --replace");
    print_line(stdout, "%s %s: version %" PRIu64 ", %" PRIu64 " block%s, %s %s %s", loaded ? "loaded" : "unchanged",
               load->name, info->version, info->n_blocks, plural(info->n_blocks), size_text(info->size).chars,
               info->state == GPUPOOL_BUNDLE_READY ? "READY for" : "on", info->device_name);
}

static int run_load(struct invocation *ctl, struct error *err)
{
    struct load load;
    int must_load = 0;

    int rc = read_options(ctl, &load, err);
    if (rc == 0)
        rc = ctl_device_ordinal(ctl, load.device_as_typed, &load.device, err);
    if (rc == 0 && load.options.group && load.options.mode == 0)
        rc = let_group_read(ctl->pool, &load, err);
    if (rc == 0)
        rc = model_read(load.path, &load.reading, &load.model, err);
    if (rc == 0 && !load.options.source_key)
        rc = derive_source_key(&load, err);
    if (rc == 0)
        rc = begin_bundle(ctl->pool, &load, &must_load, err);
    if (rc == 0)
        rc = check_gpu_options(&load, err);
    if (rc == 0 && must_load)
        rc = fill_and_commit(&load, err);
    if (rc == 0)
        report(ctl->pool, &load, must_load);
    gpupool_bundle_close(load.bundle);
    model_clear(&load.model);
    return rc;
}

const struct command load_command = {
    .name = "load",
    .arguments = "PATH",
    .min_args = 1,
    .max_args = 1,
    .summary = "load a model's files into a bundle",
    .details = "Loads a .safetensors file, a sharded index, or a model's folder. A folder gives\n"
               "the files that Transformers, diffusers, sentence-transformers, PEFT or timm\n"
               "would load, and tags from a subfolder become SUBFOLDER/TENSOR. Any other file\n"
               "becomes one block with the tag \"" MODEL_RAW_TAG "\". Nothing is published unless all of it\n"
               "loads. A new version keeps the device, group, mode, time to live and spillability\n"
               "of the old one, unless you give others.\n",
    .options =
        {
            {"name", "NAME", "what to call the bundle (required)"},
            {"device", "DEVICE", "host (the default), cuda:N, N or a GPU's UUID"},
            {"variant", "VARIANT", "prefer a folder's files such as model.fp16.safetensors"},
            {"raw", NULL, "load the file as one block, whatever it holds"},
            {"replace", NULL, "replace a bundle of that name; its readers keep the old one"},
            {"if-changed", NULL, "load or replace it, unless it came from these very files"},
            {"source-key", "KEY", "identify the source by KEY rather than by its files"},
            {"group", "GROUP", "let this group open it"},
            {"mode", "MODE", "octal, as for a file; default 600, or 640 with --group"},
            {"spillable", NULL, "let it leave a full GPU while it is unused or asleep"},
            {"no-spillable", NULL, "do not, even if the bundle that it replaces may"},
            {"ready", NULL, "keep it in host memory until it is first opened"},
            {"ttl", "TIME", "remove it once unused for this long, such as 30min or never"},
        },
    .run = run_load,
};
