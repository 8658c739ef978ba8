#include "client/ctl/models/folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/leftovers.h"
#include "client/ctl/models/modules.h"
#include "client/ctl/models/pipeline.h"

#define NAMES_SIZE 640 /* leaves room in an error for its path and sentence */

/* A Trainer's output folder has one for each time that the run was saved. */
static bool is_checkpoint(const char *name)
{
    return fnmatch("checkpoint-*", name, 0) == 0;
}

static bool is_folder(const char *path)
{
    struct stat status;

    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Goes on to name the weights under the folder, if there are any. */
static int append_candidates(const char *folder, const char *lead, struct error *err)
{
    json_t *candidates = leftovers_find(&(struct model){0}, folder, false);
    char names[NAMES_SIZE];

    if (json_array_size(candidates) > 0)
        error_append(err, "; %s: %s", lead, leftovers_text(candidates, names, sizeof(names)));
    json_decref(candidates);
    return error_with_status(err, err->status);
}

static int refuse(const char *folder, gpupool_status status, const char *cause, struct error *err)
{
    error_format(err, "%s: %s", folder, cause);
    error_with_status(err, status);
    return append_candidates(folder, "give the path of one of these", err);
}

static bool lists_components(const char *folder)
{
    return pipeline_is_in(folder) || path_has_entry(folder, MODULES_LIST);
}

static int add_as_its_library_would(const struct component *component, struct error *err)
{
    bool found;

    if (pipeline_is_in(component->folder))
        return pipeline_add(component, err);
    if (path_has_entry(component->folder, MODULES_LIST))
        return modules_add(component, err);
    return component_add(component, &found, err);
}

static int add_subfolder(const struct component *root, const char *name, struct error *err)
{
    struct component component;

    char *path = path_join(root->folder, name);
    if (!path)
        return error_no_heap(err);
    bool wanted = name[0] != '.' && is_folder(path);
    free(path);
    if (!wanted)
        return 0;
    if (is_checkpoint(name))
        return refuse(root->folder, GPUPOOL_E_INVALID, "has the checkpoints of a training run, but no final model",
                      err);
    int rc = component_enter(root, name, name, &component, err);
    return rc != 0 ? rc : add_as_its_library_would(&component, err);
}

static int add_subfolders(const struct component *root, struct error *err)
{
    struct dirent **entries;
    int rc = 0;

    int count = scandir(root->folder, &entries, NULL, versionsort);
    if (count < 0)
        return error_errno(err, "%s: cannot list", root->folder);
    for (int i = 0; i < count; i++) {
        if (rc == 0)
            rc = add_subfolder(root, entries[i]->d_name, err);
        free(entries[i]);
    }
    free(entries);
    return rc;
}

/* A file that no library vouches for may be the model, or just one part of it beside those in the subfolders. */
static int check_guess(const struct component *root, struct error *err)
{
    json_t *others = leftovers_find(root->search->model, root->folder, false);
    bool has_rival = false;

    for (size_t i = 0; i < json_array_size(others); i++) {
        const char *name = json_string_value(json_array_get(others, i));
        has_rival |= name_ends_with(name, "/") && !is_checkpoint(name);
    }
    json_decref(others);
    return has_rival ? refuse(root->folder, GPUPOOL_E_INVALID,
                              "has weights both here and in subfolders, and nothing says which are the model's", err)
                     : 0;
}

/* A model's own code may load further files, which nothing in the folder lists. */
static void note_leftovers(struct model *model)
{
    json_t *leftovers = leftovers_find(model, model->folder, true);
    char names[4 * NAMES_SIZE];

    if (json_array_size(leftovers) > 0)
        model_note(model, "other weights in the folder are left out: %s",
                   leftovers_text(leftovers, names, sizeof(names)));
    json_decref(leftovers);
}

static int add_folder(const struct component *root, struct error *err)
{
    const struct search *search = root->search;

    int rc = add_as_its_library_would(root, err);
    if (rc == 0 && !lists_components(root->folder)) {
        if (!search->has_weights)
            rc = add_subfolders(root, err);
        else if (search->is_guess)
            rc = check_guess(root, err);
    }
    if (rc != 0)
        return rc;
    if (!search->has_weights)
        return refuse(root->folder, GPUPOOL_E_NOT_FOUND,
                      lists_components(root->folder) ? "none of the components that it lists has weights"
                                                     : "has no .safetensors file or index, nor have its subfolders",
                      err);
    if (root->variant && !search->has_variant)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: has no weights of the variant %s, such as model.%s.safetensors",
                         root->folder, root->variant, root->variant);
    note_leftovers(search->model);
    return 0;
}

/* models--OWNER--NAME/refs/main names the current folder of snapshots/. gpupool_source_key() must agree. */
static int enter_snapshot(char folder[PATH_MAX], struct error *err)
{
    char *ref = path_join(folder, "refs/main"), *snapshots = path_join(folder, "snapshots");
    char *revision = NULL;
    size_t size;

    int rc = ref && snapshots ? file_read_text(ref, &revision, &size, err) : error_no_heap(err);
    if (rc == 0) {
        int length = (int)strcspn(revision, " \t\r\n/");

        if (length == 0 || snprintf(folder, PATH_MAX, "%s/%.*s", snapshots, length, revision) >= PATH_MAX ||
            !is_folder(folder))
            rc = error_set(err, GPUPOOL_E_NOT_FOUND, "%s: names the snapshot \"%.*s\", which is missing", ref,
                           (int)min_u64((uint64_t)length, NAME_MAX), revision);
    }
    if (rc == GPUPOOL_E_NOT_FOUND)
        append_candidates(snapshots, "give one of the folders in snapshots/", err);
    free(revision);
    free(snapshots);
    free(ref);
    return rc;
}

int folder_read(struct model *model, const char *path, const char *variant, struct error *err)
{
    struct search search = {.model = model};
    struct component root = {.search = &search, .variant = variant};
    size_t length = strlen(path);

    while (length > 1 && path[length - 1] == '/')
        length--;
    snprintf(root.folder, sizeof(root.folder), "%.*s", (int)length, path);

    bool is_repository =
        path_has_entry(path, "snapshots") && (path_has_entry(path, "blobs") || path_has_entry(path, "refs"));
    int rc = is_repository ? enter_snapshot(root.folder, err) : 0;
    if (rc != 0)
        return rc;
    model->folder = strdup(root.folder);
    return model->folder ? add_folder(&root, err) : error_no_heap(err);
}
