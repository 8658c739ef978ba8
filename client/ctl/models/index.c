#include "client/ctl/models/index.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"

struct index {
    const char *path;
    json_t *shard_of;  /* by tensor, the name of its shard */
    json_t *expected;  /* by shard, the set of its tensors that have not been seen yet */
    const char *shard; /* the one being read */
};

static int assign(struct index *index, const char *tensor, json_t *value, struct error *err)
{
    const char *shard = json_string_value(value);

    if (!shard || !*shard)
        return error_set(err, GPUPOOL_E_INVALID, "gives no file name for tensor \"%.255s\"", tensor);
    if (path_leaves_folder(shard))
        return error_set(err, GPUPOOL_E_INVALID, "points outside its folder: tensor \"%.255s\" is said to be in %s",
                         tensor, shard);
    if (json_object_get(index->shard_of, tensor))
        return error_set(err, GPUPOOL_E_INVALID, "lists tensor \"%.255s\" twice", tensor);
    if (json_object_size(index->shard_of) == GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "lists more tensors than the limit of %d", GPUPOOL_MAX_BLOCKS);
    if ((!json_object_get(index->expected, shard) && json_object_set_new(index->expected, shard, json_object()) != 0) ||
        json_object_set_new(json_object_get(index->expected, shard), tensor, json_null()) != 0 ||
        json_object_set(index->shard_of, tensor, value) != 0)
        return error_no_heap(err);
    return 0;
}

static int read_assignment(struct json_reader *reader, const char *tensor, void *index, struct error *err)
{
    json_t *value = NULL;

    int rc = json_reader_value(reader, &value, err);
    if (rc == 0)
        rc = assign(index, tensor, value, err);
    json_decref(value);
    return rc;
}

static int read_member(struct json_reader *reader, const char *key, void *index, struct error *err)
{
    return strcmp(key, "weight_map") == 0 ? json_reader_object(reader, read_assignment, index, err)
                                          : json_reader_skip(reader, err);
}

/*
 * The libraries read every tensor of every shard, whatever the index says of it, and keep the last copy. So a copy
 * before the one that the index names is harmless, but with a copy after it the index and the libraries may disagree.
 */
static enum model_claim claim(const char *tensor, void *arg)
{
    struct index *index = arg;
    const char *named = json_string_value(json_object_get(index->shard_of, tensor));

    if (json_object_del(json_object_get(index->expected, index->shard), tensor) == 0 || !named)
        return MODEL_TAKE;
    return strcmp(index->shard, named) < 0 ? MODEL_SKIP : MODEL_COMPARE;
}

static int add_shard(struct model *model, struct index *index, const char *prefix, struct error *err)
{
    char *path;

    if (asprintf(&path, "%.*s%s", (int)(basename(index->path) - index->path), index->path, index->shard) < 0)
        return error_no_heap(err);
    int rc = model_add_safetensors(model, path, prefix, claim, index, err);
    void *unseen = json_object_iter(json_object_get(index->expected, index->shard));
    if (rc == GPUPOOL_E_NOT_FOUND)
        error_append(err, "; %s lists it as a shard", basename(index->path));
    else if (rc == 0 && unseen)
        rc = error_set(err, GPUPOOL_E_INVALID,
                       "%s: has no tensor \"%.255s\", though %s says so; are they from the same revision?", path,
                       json_object_iter_key(unseen), basename(index->path));
    free(path);
    return rc;
}

static int by_name(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static int add_shards(struct model *model, struct index *index, const char *prefix, struct error *err)
{
    const char **shards = calloc(json_object_size(index->expected), sizeof(*shards));
    size_t n = 0;
    int rc = 0;

    if (!shards)
        return error_no_heap(err);
    for (void *at = json_object_iter(index->expected); at; at = json_object_iter_next(index->expected, at))
        shards[n++] = json_object_iter_key(at);
    qsort(shards, n, sizeof(*shards), by_name);
    for (size_t i = 0; rc == 0 && i < n; i++) {
        index->shard = shards[i];
        rc = add_shard(model, index, prefix, err);
    }
    free(shards);
    return rc;
}

int index_read(struct model *model, const char *path, const char *prefix, struct error *err)
{
    struct index index = {.path = path, .shard_of = json_object(), .expected = json_object()};

    int rc = model_read_json(model, path, read_member, &index, err);
    if (rc == 0 && json_object_size(index.expected) == 0)
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: lists no shards: its weight_map is missing or empty", path);
    if (rc == 0)
        rc = add_shards(model, &index, prefix, err);
    json_decref(index.shard_of);
    json_decref(index.expected);
    return rc;
}
