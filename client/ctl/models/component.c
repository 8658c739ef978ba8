#include "client/ctl/models/component.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/index.h"
#include "client/ctl/models/weights.h"
#include "common/text.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define MAX_DEPTH 16 /* ends a loop of links */

/* Appends "before PART after" for each part of the path but "" and ".". Returns whether all of them fit. */
static bool append_parts(char *to, size_t size, const char *before, const char *path, const char *after)
{
    for (size_t length; *(path += strspn(path, "/")); path += length) {
        size_t used = strlen(to);

        length = strcspn(path, "/");
        if (strncmp(path, ".", length) != 0 &&
            (size_t)snprintf(to + used, size - used, "%s%.*s%s", before, (int)length, path, after) >= size - used)
            return false;
    }
    return true;
}

int component_enter(const struct component *parent, const char *subfolder, const char *name, struct component *out,
                    struct error *err)
{
    *out = *parent;
    out->library = LIBRARY_UNKNOWN;
    if (path_leaves_folder(subfolder))
        return error_set(err, GPUPOOL_E_INVALID, "%s: lists the component %s, which is outside the folder",
                         parent->folder, subfolder);
    if (++out->depth > MAX_DEPTH)
        return error_set(err, GPUPOOL_E_LIMIT, "%s: its components are nested deeper than the limit of %d",
                         parent->folder, MAX_DEPTH);
    if (!append_parts(out->folder, sizeof(out->folder), "/", subfolder, "") ||
        !append_parts(out->prefix, sizeof(out->prefix), "", name, "/"))
        return error_set(err, GPUPOOL_E_LIMIT,
                         "%s: the path of the component %.300s is too long: the limit for a tag is %d bytes",
                         parent->folder, subfolder, GPUPOOL_MAX_NAME);
    return 0;
}

static int add_file(const struct component *component, const char *name, bool is_variant, struct error *err)
{
    struct search *search = component->search;

    if (!text_is_utf8(component->prefix))
        return error_set(err, GPUPOOL_E_INVALID, "%s: its name is not UTF-8, so it cannot start a tag",
                         component->folder);
    search->has_weights = true;
    search->has_variant |= is_variant;

    char *path = path_join(component->folder, name);
    if (!path)
        return error_no_heap(err);
    int rc = index_has_name(path) ? index_read(search->model, path, component->prefix, err)
                                  : model_add_safetensors(search->model, path, component->prefix, NULL, NULL, err);
    free(path);
    return rc;
}

static int add_base(const struct component *component, const struct config *config, bool has_adapter, bool *found,
                    struct error *err)
{
    struct weights_query query = {
        .folder = component->folder,
        .variant = component->variant,
        .library = component->library != LIBRARY_UNKNOWN ? component->library : config->library,
        .has_config = config->exists || component->library != LIBRARY_UNKNOWN,
        .standard_only = has_adapter,
    };
    struct weights weights;

    /* Transformers takes this file whatever the variant. */
    if (config->weights[0] && query.library != LIBRARY_DIFFUSERS) {
        *found = true;
        int rc = add_file(component, config->weights, true, err);
        return rc == GPUPOOL_E_NOT_FOUND ? error_append(err, "; " CONFIG_NAME " names it in transformers_weights") : rc;
    }
    int rc = weights_choose(&query, &weights, err);
    *found = rc == 0 && weights.name[0];
    if (!*found)
        return rc;
    component->search->is_guess |= weights.is_custom && !config->exists;
    if (weights.passed_over[0])
        model_note(component->search->model, "%s%s is left out, as the model's library prefers %s", component->prefix,
                   weights.passed_over, weights.name);
    return add_file(component, weights.name, weights.is_variant, err);
}

/* Leaves the name empty if there is no adapter. Only Transformers and PEFT look for one, and they know no variants. */
static int choose_adapter(const struct component *component, struct weights *out, struct error *err)
{
    struct weights_query query = {component->folder, NULL, LIBRARY_PEFT, .has_config = true, .standard_only = true};

    *out = (struct weights){0};
    if (component->library == LIBRARY_DIFFUSERS || !path_has_entry(component->folder, ADAPTER_CONFIG))
        return 0;
    return weights_choose(&query, out, err);
}

int component_add(const struct component *component, bool *found, struct error *err)
{
    struct weights adapter;
    struct config config;

    *found = false;
    int rc = config_read(component->search->model, component->folder, &config, err);
    if (rc == 0)
        rc = choose_adapter(component, &adapter, err);
    if (rc != 0)
        return rc;
    if (!adapter.name[0])
        return add_base(component, &config, false, found, err);

    /* Without a config.json here, Transformers takes the base model from where the adapter's configuration says. */
    rc = config.exists ? add_base(component, &config, true, found, err) : 0;
    if (rc != 0)
        return rc;
    if (!*found)
        model_note(component->search->model,
                   "%s%s is a PEFT adapter; the base model that " ADAPTER_CONFIG " names is not part of the bundle",
                   component->prefix, adapter.name);
    *found = true;
    return add_file(component, adapter.name, false, err);
}
