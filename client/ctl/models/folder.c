#include "client/ctl/models/folder.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/index.h"
#include "client/ctl/models/json_reader.h"
#include "client/ctl/models/weights.h"
#include "common/text.h"

struct search {
    struct model *model;
    const char *root;
    const char *variant;
    bool has_weights;
    bool has_variant;
    json_t *components; /* the set that the pipeline's index names; empty without one */
};

/* A link to nothing counts, so that opening it says what is wrong. */
static bool has_entry(const char *folder, const char *name)
{
    char *path = path_join(folder, name);
    struct stat status;

    bool found = path && lstat(path, &status) == 0;
    free(path);
    return found;
}

static int add_weights(struct search *search, const char *folder, const char *prefix, bool *found, struct error *err)
{
    struct weights weights;

    int rc = weights_choose(folder, search->variant, &weights, err);
    *found = rc == 0 && weights.name[0] != '\0';
    if (!*found)
        return rc;
    search->has_weights = true;
    search->has_variant |= weights.is_variant;

    char *path = path_join(folder, weights.name);
    if (!path)
        return error_no_heap(err);
    rc = index_has_name(path) ? index_read(search->model, path, prefix, err)
                              : model_add_safetensors(search->model, path, prefix, NULL, NULL, err);
    free(path);
    return rc;
}

/* A component is "name": ["library", "class"]. One that the pipeline does without has nulls there. */
static int read_component(struct json_reader *reader, const char *key, void *components, struct error *err)
{
    json_t *value = NULL;

    int rc = json_reader_value(reader, &value, err);
    if (rc == 0 && key[0] != '_' && json_is_string(json_array_get(value, 1)) &&
        json_object_set_new(components, key, json_null()) != 0)
        rc = error_no_heap(err);
    json_decref(value);
    return rc;
}

static int read_pipeline_index(struct search *search, struct error *err)
{
    char *path = path_join(search->root, FOLDER_PIPELINE_INDEX);
    char *text = NULL;
    size_t size;

    int rc = path ? file_read_text(path, &text, &size, err) : error_no_heap(err);
    if (rc == 0 && json_read_document(text, size, read_component, search->components, err) != 0)
        rc = file_blame(path, err);
    free(text);
    free(path);
    return rc;
}

static int add_subfolder(struct search *search, const char *name, struct error *err)
{
    bool listed = json_object_get(search->components, name) != NULL;
    char prefix[NAME_MAX + 2];
    struct stat status;
    bool found = false;
    int rc = 0;

    if (name[0] == '.' || (!listed && json_object_size(search->components) > 0))
        return 0;
    char *path = path_join(search->root, name);
    if (!path)
        return error_no_heap(err);
    snprintf(prefix, sizeof(prefix), "%s/", name);
    if (stat(path, &status) != 0 ? listed : S_ISDIR(status.st_mode))
        rc = add_weights(search, path, prefix, &found, err);
    if (rc == 0 && found && !text_is_utf8(name))
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: its name is not UTF-8, so it cannot start a tag", path);
    /* Schedulers and tokenizers name their configuration otherwise. */
    if (rc == 0 && listed && !found && has_entry(path, "config.json") && !strstr(name, "tokenizer"))
        rc = error_set(err, GPUPOOL_E_NOT_FOUND, "%s: has a config.json, but its weights are missing; download them",
                       path);
    free(path);
    return rc;
}

/* People leave components out on purpose, such as the safety checker, so this is not an error. */
static void note_absent_components(const struct search *search)
{
    json_t *components = search->components;

    for (void *at = json_object_iter(components); at; at = json_object_iter_next(components, at))
        if (!has_entry(search->root, json_object_iter_key(at)))
            json_array_append_new(search->model->notes,
                                  json_sprintf(FOLDER_PIPELINE_INDEX " names the component %s, which has no folder",
                                               json_object_iter_key(at)));
}

static int add_subfolders(struct search *search, struct error *err)
{
    struct dirent **entries;
    int rc = 0;

    int count = scandir(search->root, &entries, NULL, versionsort);
    if (count < 0)
        return error_errno(err, "%s: cannot list", search->root);
    for (int i = 0; i < count; i++) {
        if (rc == 0)
            rc = add_subfolder(search, entries[i]->d_name, err);
        free(entries[i]);
    }
    free(entries);
    note_absent_components(search);
    return rc;
}

static int add_folder(struct search *search, struct error *err)
{
    bool found = false;

    /* The files beside a pipeline's index hold the same weights again, in another layout. */
    int rc = has_entry(search->root, FOLDER_PIPELINE_INDEX) ? read_pipeline_index(search, err)
                                                            : add_weights(search, search->root, "", &found, err);
    if (rc == 0 && !found)
        rc = add_subfolders(search, err);
    if (rc == 0 && !search->has_weights)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: has no .safetensors file or index, nor have its subfolders",
                         search->root);
    if (rc == 0 && search->variant && !search->has_variant)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: has no weights of the variant %s, such as model.%s.safetensors",
                         search->root, search->variant, search->variant);
    return rc;
}

/* In the Hugging Face cache, models--OWNER--NAME/refs/main names the current folder of snapshots/. */
static int find_snapshot(const char *repository, char **out, struct error *err)
{
    char *ref = path_join(repository, "refs/main");
    char *revision = NULL;
    size_t size;

    int rc = ref ? file_read_text(ref, &revision, &size, err) : error_no_heap(err);
    if (rc == GPUPOOL_E_NOT_FOUND)
        error_append(err, "; give one of the folders in snapshots/");
    if (rc == 0 && asprintf(out, "%s/snapshots/%.*s", repository, (int)strcspn(revision, " \t\r\n/"), revision) < 0) {
        *out = NULL;
        rc = error_no_heap(err);
    }
    free(revision);
    free(ref);
    return rc;
}

int folder_read(struct model *model, const char *path, const char *variant, struct error *err)
{
    char *snapshot = NULL;

    int rc = has_entry(path, "snapshots") && has_entry(path, "blobs") ? find_snapshot(path, &snapshot, err) : 0;
    if (rc != 0)
        return rc;
    model->folder = snapshot ? snapshot : strdup(path);
    if (!model->folder)
        return error_no_heap(err);
    struct search search = {model, model->folder, variant, .components = json_object()};
    rc = add_folder(&search, err);
    json_decref(search.components);
    return rc;
}
