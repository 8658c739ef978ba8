#include "client/ctl/models/modules.h"

#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"

#define ROUTER_CONFIG "router_config.json"

/* `seen` is the set of the prefixes that have been dealt with, since modules may share a folder. */
static int add_module(const struct component *parent, const char *path, const char *type, json_t *seen,
                      struct error *err);

/* A type is "package.Class", and the package differs between releases. */
static bool is_one_of(const char *type, const char *const *classes)
{
    const char *dot = strrchr(type, '.');

    while (*classes && strcmp(dot ? dot + 1 : type, *classes) != 0)
        classes++;
    return *classes != NULL;
}

/* Any other module may have no folder at all, since Git keeps no empty ones. */
static bool needs_weights(const char *type)
{
    static const char *const classes[] = {"Transformer",
                                          "MLMTransformer",
                                          "CLIPModel",
                                          "Dense",
                                          "LayerNorm",
                                          "CNN",
                                          "LSTM",
                                          "WordEmbeddings",
                                          "StaticEmbedding",
                                          "SparseAutoEncoder",
                                          "WeightedLayerPooling",
                                          NULL};

    return is_one_of(type, classes);
}

static int read_router_member(struct json_reader *reader, const char *key, void *arg, struct error *err)
{
    json_t **types = arg;

    return strcmp(key, "types") == 0 && !*types ? json_reader_value(reader, types, err) : json_reader_skip(reader, err);
}

/* Its "types" gives the type of each module by subfolder. Older releases call it Asym, and write a config.json. */
static int add_router(const struct component *router, json_t *seen, struct error *err)
{
    bool is_old = !path_has_entry(router->folder, ROUTER_CONFIG) && path_has_entry(router->folder, CONFIG_NAME);
    char *path = path_join(router->folder, is_old ? CONFIG_NAME : ROUTER_CONFIG);
    json_t *types = NULL;

    int rc = path ? model_read_json(router->search->model, path, read_router_member, &types, err) : error_no_heap(err);
    if (rc == 0 && !json_is_object(types))
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: lists no modules: its \"types\" is missing", path);
    for (void *at = json_object_iter(types); rc == 0 && at; at = json_object_iter_next(types, at)) {
        const char *type = json_string_value(json_object_iter_value(at));
        rc = add_module(router, json_object_iter_key(at), type ? type : "", seen, err);
    }
    json_decref(types);
    free(path);
    return rc;
}

static int add_module(const struct component *parent, const char *path, const char *type, json_t *seen,
                      struct error *err)
{
    static const char *const routers[] = {"Router", "Asym", NULL};
    struct component module;
    bool found = false;

    int rc = component_enter(parent, path, path, &module, err);
    if (rc != 0 || json_object_get(seen, module.prefix))
        return rc;
    /* A class derived from Router is known by its file. Beside a Transformer, that file is left from an earlier save.
     */
    if (is_one_of(type, routers) || (!needs_weights(type) && path_has_entry(module.folder, ROUTER_CONFIG)))
        return json_object_set_new_nocheck(seen, module.prefix, json_null()) != 0 ? error_no_heap(err)
                                                                                  : add_router(&module, seen, err);
    if (path_has_entry(parent->folder, path))
        rc = component_add(&module, &found, err);
    if (rc == 0 && !found && needs_weights(type))
        return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: the weights of this module, a %s, are missing; download them",
                         module.folder, type);
    return rc == 0 && found && json_object_set_new_nocheck(seen, module.prefix, json_null()) != 0 ? error_no_heap(err)
                                                                                                  : rc;
}

static int read_list(struct model *model, const char *path, json_t **out, struct error *err)
{
    char *text = NULL;
    size_t size;

    int rc = model_read_text(model, path, &text, &size, err);
    if (rc != 0)
        return rc;
    struct json_reader reader = {text, size, 0};
    if (json_reader_value(&reader, out, err) != 0)
        rc = file_blame(path, err);
    else if (json_array_size(*out) == 0 || json_reader_peek(&reader) != -1)
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: is not a list of modules", path);
    free(text);
    return rc;
}

int modules_add(const struct component *model, struct error *err)
{
    char *path = path_join(model->folder, MODULES_LIST);
    json_t *list = NULL, *seen = json_object();

    int rc = path && seen ? read_list(model->search->model, path, &list, err) : error_no_heap(err);
    for (size_t i = 0; rc == 0 && i < json_array_size(list); i++) {
        const char *subfolder = json_string_value(json_object_get(json_array_get(list, i), "path"));
        const char *type = json_string_value(json_object_get(json_array_get(list, i), "type"));

        rc = subfolder ? add_module(model, subfolder, type ? type : "", seen, err)
                       : error_set(err, GPUPOOL_E_INVALID, "%s: module %zu has no \"path\"", path, i);
    }
    json_decref(seen);
    json_decref(list);
    free(path);
    return rc;
}
