/*
 * A model is what a path holds, as the plan of a bundle: its blocks, its metadata, and where each block's bytes lie.
 * Reading one checks every header, and reads a tensor only to compare two copies of it. It keeps no file open, so that
 * the open-file limit does not bound the number of shards. Every message names the file at fault.
 */
#pragma once

#include <gpupool/bundle.h>
#include <jansson.h>
#include <sys/stat.h>

#include "client/ctl/models/json_reader.h"
#include "common/base.h"
#include "common/error.h"

#define MODEL_RAW_TAG "data"

struct model_file {
    char *path;
    struct stat status; /* when its header was read */
    size_t first_block;
    size_t n_blocks; /* 0 for an index or another JSON file */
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

    json_t *tags; /* the index of each block, by tag; it owns the specs' tags */
    size_t file_capacity, block_capacity;
};

struct model_options {
    const char *variant; /* such as "fp16", or NULL; concerns only folders */
    bool raw;            /* take the file's bytes as they are, whatever they look like */
};

int model_read(const char *path, const struct model_options *options, struct model *out, struct error *err);
void model_clear(struct model *model);

/* What gpupool_source_key() gives for the path that it was read from, so that a program can derive the same key. */
int model_source_key(const struct model *model, char out[GPUPOOL_SOURCE_KEY_SIZE], struct error *err);

/* ---- For the readers of each layout. `prefix` goes before every tag. ---- */

enum model_claim {
    MODEL_TAKE,
    MODEL_SKIP,
    MODEL_COMPARE, /* the model has this tensor from an earlier file, and the two copies must be equal */
};

/* What to do with a tensor of the file. Without a filter, all are taken. */
typedef enum model_claim (*model_filter_fn)(const char *name, void *arg);

int model_add_safetensors(struct model *model, const char *path, const char *prefix, model_filter_fn filter, void *arg,
                          struct error *err);

/* These read a file that says where the tensors are. It joins the model's files, so a change during the load is seen.
 */
int model_read_text(struct model *model, const char *path, char **out, size_t *size, struct error *err);
int model_read_json(struct model *model, const char *path, json_member_fn member, void *arg, struct error *err);

/* Adds a sentence to the notes. */
__attribute__((format(printf, 2, 3))) void model_note(struct model *model, const char *format, ...);
