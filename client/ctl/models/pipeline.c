#include "client/ctl/models/pipeline.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"

#define MODULAR_INDEX "modular_model_index.json"

/* A member of the index: "name": ["library", "class"]. A modular pipeline adds a third item, on how to load it. */
struct entry {
    const char *index; /* the name of the file */
    const char *name;
    const char *library;
    const char *class_name;
    const char *subfolder;
    const char *variant;
};

bool pipeline_is_in(const char *folder)
{
    return path_has_entry(folder, PIPELINE_INDEX) || path_has_entry(folder, MODULAR_INDEX);
}

/* Keeps the lists that start with a string or null. The other members are settings, which may hold NaN. */
static int read_member(struct json_reader *reader, const char *key, void *members, struct error *err)
{
    bool is_list = json_reader_peek(reader) == '[';
    struct json_reader inside = {reader->text, reader->size, reader->at + 1};
    json_t *value = NULL;

    if (key[0] == '_' || !is_list || (json_reader_peek(&inside) != '"' && json_reader_peek(&inside) != 'n'))
        return json_reader_skip(reader, err);
    int rc = json_reader_value(reader, &value, err);
    return rc == 0 && json_object_set_new(members, key, value) != 0 ? error_no_heap(err) : rc;
}

/* Returns false for what is no component, or one that the pipeline does without, which has nulls. */
static bool parse_entry(const char *index, const char *name, const json_t *value, struct entry *out)
{
    const json_t *loading = json_array_get(value, 2), *hint = json_object_get(loading, "type_hint");
    const json_t *type = json_is_array(hint) ? hint : value;
    const char *subfolder = json_string_value(json_object_get(loading, "subfolder"));

    *out = (struct entry){
        .index = index,
        .name = name,
        .library = json_string_value(json_array_get(type, 0)),
        .class_name = json_string_value(json_array_get(type, 1)),
        .subfolder = loading ? subfolder : name,
        .variant = json_string_value(json_object_get(loading, "variant")),
    };
    if (!out->subfolder)
        out->subfolder = "";
    return out->library && out->class_name && (json_array_size(value) == 2 || json_is_object(loading));
}

static bool ends_with_any(const char *name, const char *const *suffixes)
{
    while (*suffixes && !name_ends_with(name, *suffixes))
        suffixes++;
    return *suffixes != NULL;
}

static bool is_weightless(const struct entry *entry)
{
    static const char *const suffixes[] = {"Scheduler", "Guidance",      "Tokenizer",    "TokenizerFast",    "Backend",
                                           "Processor", "ProcessorFast", "ProcessorPil", "FeatureExtractor", NULL};

    /* The tokenizers of diffusers itself are neural networks, for audio. */
    if (strcmp(entry->library, "diffusers") == 0 && name_ends_with(entry->class_name, "Tokenizer"))
        return false;
    return ends_with_any(entry->class_name, suffixes);
}

/* These keep their first model in the folder NAME, and the others in NAME_1, NAME_2 and so on. */
static bool has_several_folders(const char *class_name)
{
    static const char *const names[] = {"MultiControlNetModel", "MultiControlNetUnionModel", "MultiAdapter", NULL};

    return ends_with_any(class_name, names);
}

static int enter(const struct component *pipeline, const struct entry *entry, const char *subfolder, const char *name,
                 struct component *out, struct error *err)
{
    int rc = component_enter(pipeline, subfolder, name, out, err);

    if (strcmp(entry->library, "transformers") == 0)
        out->library = LIBRARY_TRANSFORMERS;
    if (strcmp(entry->library, "diffusers") == 0)
        out->library = LIBRARY_DIFFUSERS;
    if (!out->variant)
        out->variant = entry->variant;
    return rc;
}

static int add_model(const struct component *component, const struct entry *entry, struct error *err)
{
    bool found;

    /* A tokenizer's folder may be a copy of its model's, with weights that nothing loads. */
    if (component->library == LIBRARY_TRANSFORMERS && is_weightless(entry))
        return 0;
    int rc = component_add(component, &found, err);
    if (rc != 0 || found || is_weightless(entry))
        return rc;
    if (path_has_entry(component->folder, CONFIG_NAME))
        return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: has a config.json, but its weights are missing; download them",
                         component->folder);
    model_note(component->search->model, "%s names the component %s, whose folder has no weights", entry->index,
               entry->name);
    return 0;
}

/* diffusers loads a component that has no subfolder from the pipeline's own folder, as the DDPM models need. */
static int add_without_subfolder(const struct component *pipeline, const struct entry *entry, struct error *err)
{
    struct model *model = pipeline->search->model;
    struct component component;
    struct config config;

    if (is_weightless(entry))
        return 0;
    int rc = config_read(model, pipeline->folder, &config, err);
    if (rc != 0)
        return rc;
    if (strcmp(config.class_name, entry->class_name) != 0) {
        /* People leave components out on purpose, such as the safety checker, so this is not an error. */
        model_note(model, "%s names the component %s, which has no folder", entry->index, entry->name);
        return 0;
    }
    rc = enter(pipeline, entry, "", entry->name, &component, err);
    return rc != 0 ? rc : add_model(&component, entry, err);
}

static int add_further_folders(const struct component *pipeline, const struct entry *entry, struct error *err)
{
    char subfolder[PATH_MAX], name[PATH_MAX];
    struct component component;

    for (unsigned number = 1;; number++) {
        if (snprintf(subfolder, sizeof(subfolder), "%s_%u", entry->subfolder, number) >= PATH_MAX ||
            !path_has_entry(pipeline->folder, subfolder))
            return 0;
        snprintf(name, sizeof(name), "%s_%u", entry->name, number);
        int rc = enter(pipeline, entry, subfolder, name, &component, err);
        if (rc == 0)
            rc = add_model(&component, entry, err);
        if (rc != 0)
            return rc;
    }
}

static int add_entry(const struct component *pipeline, const struct entry *entry, struct error *err)
{
    struct component component;

    int rc = enter(pipeline, entry, entry->subfolder, entry->name, &component, err);
    if (rc != 0)
        return rc;
    if (!entry->subfolder[0] || !path_has_entry(pipeline->folder, entry->subfolder))
        return add_without_subfolder(pipeline, entry, err);
    if (name_ends_with(entry->class_name, "Pipeline") && pipeline_is_in(component.folder))
        return pipeline_add(&component, err);
    rc = add_model(&component, entry, err);
    return rc == 0 && has_several_folders(entry->class_name) ? add_further_folders(pipeline, entry, err) : rc;
}

int pipeline_add(const struct component *pipeline, struct error *err)
{
    const char *index = path_has_entry(pipeline->folder, PIPELINE_INDEX) ? PIPELINE_INDEX : MODULAR_INDEX;
    char *path = path_join(pipeline->folder, index);
    json_t *members = json_object();
    struct entry entry;

    int rc = path ? model_read_json(pipeline->search->model, path, read_member, members, err) : error_no_heap(err);
    for (void *at = json_object_iter(members); rc == 0 && at; at = json_object_iter_next(members, at))
        if (parse_entry(index, json_object_iter_key(at), json_object_iter_value(at), &entry))
            rc = add_entry(pipeline, &entry, err);
    json_decref(members);
    free(path);
    return rc;
}
