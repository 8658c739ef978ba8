#include "client/ctl/models/leftovers.h"

#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/weights.h"
#include "client/ctl/output.h"

#define MAX_LEVEL 5 /* reaches a pipeline's weights from the top of the Hugging Face cache */

struct survey {
    json_t *leftovers;
    size_t root_length;
    bool with_pickles;
    json_t *files;   /* the set of the model's files, by identity() */
    json_t *folders; /* the folders that gave tensors, by path: true if directly, and false if only from below */
};

/* Not the path, which an index may spell in its own way. */
static struct text identity(const struct stat *file)
{
    struct text text;

    snprintf(text.chars, sizeof(text.chars), "%jx:%jx", (uintmax_t)file->st_dev, (uintmax_t)file->st_ino);
    return text;
}

static void mark_loaded(struct survey *survey, const struct model_file *file)
{
    json_object_set_new_nocheck(survey->files, identity(&file->status).chars, json_null());
    if (file->n_blocks == 0)
        return;

    char *path = must(strdup(file->path));
    bool directly = true;
    for (char *slash; (slash = strrchr(path, '/')); directly = false) {
        *slash = '\0';
        if (directly || !json_object_get(survey->folders, path))
            json_object_set_new_nocheck(survey->folders, path, json_boolean(directly));
    }
    free(path);
}

static void add(struct survey *survey, const FTSENT *entry, const char *suffix)
{
    const char *place = entry->fts_path + survey->root_length;
    char *name;

    name = must(asprintf(&name, "%s%s", place + strspn(place, "/"), suffix) < 0 ? NULL : name);
    json_push(survey->leftovers, json_text(name));
    free(name);
}

static void visit_file(struct survey *survey, const FTSENT *entry)
{
    const char *name = entry->fts_name;

    if (!weights_name_is_loadable(name) && !(survey->with_pickles && weights_name_is_pickle(name)))
        return;
    char *folder = must(strndup(entry->fts_path, entry->fts_pathlen - entry->fts_namelen - 1U));
    bool is_other_form = weights_name_is_standard(name) && json_is_true(json_object_get(survey->folders, folder));
    free(folder);
    if (!is_other_form && !json_object_get(survey->files, identity(entry->fts_statp).chars))
        add(survey, entry, "");
}

/* fts_number is how many leftovers there were when the walk entered the folder. */
static void leave_folder(struct survey *survey, const FTSENT *entry)
{
    size_t before = (size_t)entry->fts_number;

    if (json_array_size(survey->leftovers) == before || json_object_get(survey->folders, entry->fts_path))
        return;
    while (json_array_size(survey->leftovers) > before)
        json_array_remove(survey->leftovers, json_array_size(survey->leftovers) - 1);
    add(survey, entry, "/");
}

static int by_name(const FTSENT **left, const FTSENT **right)
{
    return strverscmp((*left)->fts_name, (*right)->fts_name);
}

/* What cannot be read is passed over, since nothing is loaded from it. */
json_t *leftovers_find(const struct model *model, const char *folder, bool with_pickles)
{
    struct survey survey = {must(json_array()), strlen(folder), with_pickles, must(json_object()), must(json_object())};
    FTS *walk = fts_open((char *[]){(char *)folder, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);

    for (size_t i = 0; i < model->n_files; i++)
        mark_loaded(&survey, &model->files[i]);
    for (FTSENT *entry; walk && (entry = fts_read(walk));) {
        if (entry->fts_level == FTS_ROOTLEVEL)
            continue;
        if (entry->fts_info == FTS_D) {
            entry->fts_number = (long)json_array_size(survey.leftovers);
            if (entry->fts_name[0] == '.' || entry->fts_level == MAX_LEVEL)
                fts_set(walk, entry, FTS_SKIP);
        } else if (entry->fts_info == FTS_DP) {
            leave_folder(&survey, entry);
        } else if (entry->fts_info == FTS_F && entry->fts_name[0] != '.') {
            visit_file(&survey, entry);
        }
    }
    if (walk)
        fts_close(walk);
    json_decref(survey.files);
    json_decref(survey.folders);
    return survey.leftovers;
}

const char *leftovers_text(const json_t *leftovers, char *out, size_t size)
{
    static const size_t room_for_count = 32;
    size_t used = 0;

    out[0] = '\0';
    for (size_t i = 0; i < json_array_size(leftovers); i++) {
        const char *name = json_string_value(json_array_get(leftovers, i));

        if (used + strlen(name) + room_for_count > size) {
            snprintf(out + used, size - used, " and %zu more", json_array_size(leftovers) - i);
            break;
        }
        used += (size_t)snprintf(out + used, size - used, "%s%s", i ? " " : "", name);
    }
    return out;
}
