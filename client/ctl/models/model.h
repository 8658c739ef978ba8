/*
 * A model is what a path holds, as the plan of a bundle: its blocks, its metadata, and where each block's bytes lie.
 * Reading one checks every header and reads no tensor. It keeps no file open, so that the open-file limit does not
 * bound the number of shards. Every message names the file at fault.
 */
#pragma once

#include <gpupool/bundle.h>
#include <jansson.h>
#include <sys/stat.h>

#include "common/base.h"
#include "common/error.h"

#define MODEL_RAW_TAG "data"

struct model_file {
    char *path;
    struct stat status; /* when its header was read */
    size_t first_block;
    size_t n_blocks; /* 0 for an index */
};

struct model_range {
    uint64_t offset; /* in the file */
    uint64_t size;
};

/* All zero is empty. */
struct model {
    char *folder; /* if it was found by searching one */
    struct model_file *files;
    size_t n_files;
    gpupool_block_spec *specs; /* file by file, in the order of their bytes */
    struct model_range *ranges;
    size_t n_blocks;
    uint64_t size;    /* of all the ranges */
    json_t *metadata; /* an object of strings */
    json_t *notes;    /* an array of sentences about what was left out */

    json_t *tags; /* the index of each block's file, by tag; it owns the specs' tags */
    size_t file_capacity, block_capacity;
};

struct model_options {
    const char *variant; /* such as "fp16", or NULL; concerns only folders */
    bool raw;            /* take the file's bytes as they are, whatever they look like */
};

int model_read(const char *path, const struct model_options *options, struct model *out, struct error *err);
void model_clear(struct model *model);

/* What gpupool_source_key() gives for its folder, or else for its files: so a program can derive the same key. */
int model_source_key(const struct model *model, char out[GPUPOOL_SOURCE_KEY_SIZE], struct error *err);

/* ---- For the readers of each layout. `prefix` goes before every tag. ---- */

/* Whether a tensor of the file belongs to the model. */
typedef bool (*model_filter_fn)(const char *name, void *arg);

int model_add_safetensors(struct model *model, const char *path, const char *prefix, model_filter_fn filter, void *arg,
                          struct error *err);

/* Counts a file that has no tensors, such as an index, among the model's sources. */
int model_add_source(struct model *model, const char *path, struct error *err);
