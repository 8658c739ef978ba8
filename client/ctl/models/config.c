#include "client/ctl/models/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"

struct reading {
    struct config *config;
    bool has_key_of[LIBRARY_PEFT + 1];
};

static enum library library_of_key(const char *key)
{
    static const struct {
        const char *key;
        enum library library;
    } keys[] = {
        {"model_type", LIBRARY_TRANSFORMERS},           {"architectures", LIBRARY_TRANSFORMERS},
        {"transformers_version", LIBRARY_TRANSFORMERS}, {"_class_name", LIBRARY_DIFFUSERS},
        {"_diffusers_version", LIBRARY_DIFFUSERS},      {"pretrained_cfg", LIBRARY_TIMM},
    };

    for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
        if (strcmp(key, keys[i].key) == 0)
            return keys[i].library;
    return LIBRARY_UNKNOWN;
}

/* A string from diffusers, and a list from Transformers. */
static int read_class_name(struct config *config, struct json_reader *reader, struct error *err)
{
    json_t *value = NULL;

    int rc = json_reader_value(reader, &value, err);
    const char *name = json_string_value(json_is_array(value) ? json_array_get(value, 0) : value);
    if (name)
        snprintf(config->class_name, sizeof(config->class_name), "%s", name);
    json_decref(value);
    return rc;
}

static int read_weights_name(struct config *config, struct json_reader *reader, struct error *err)
{
    json_t *value = NULL;

    int rc = json_reader_value(reader, &value, err);
    const char *name = json_string_value(value);
    if (rc == 0 && !json_is_null(value) && (!name || !*name || strlen(name) >= sizeof(config->weights)))
        rc = error_set(err, GPUPOOL_E_INVALID, "its transformers_weights is not the name of a file");
    else if (name && path_leaves_folder(name))
        rc = error_set(err, GPUPOOL_E_INVALID, "its transformers_weights points outside the folder, to %s", name);
    else
        snprintf(config->weights, sizeof(config->weights), "%s", name ? name : "");
    json_decref(value);
    return rc;
}

static int read_member(struct json_reader *reader, const char *key, void *arg, struct error *err)
{
    struct reading *reading = arg;

    reading->has_key_of[library_of_key(key)] = true;
    if (strcmp(key, "_class_name") == 0 || strcmp(key, "architectures") == 0)
        return read_class_name(reading->config, reader, err);
    if (strcmp(key, "transformers_weights") == 0)
        return read_weights_name(reading->config, reader, err);
    return json_reader_skip(reader, err);
}

/* Where the keys of both Transformers and diffusers appear, the names of the files must tell. */
static enum library library_of(const struct reading *reading)
{
    const bool *has = reading->has_key_of;

    if (has[LIBRARY_TRANSFORMERS] != has[LIBRARY_DIFFUSERS])
        return has[LIBRARY_TRANSFORMERS] ? LIBRARY_TRANSFORMERS : LIBRARY_DIFFUSERS;
    return has[LIBRARY_TIMM] ? LIBRARY_TIMM : LIBRARY_UNKNOWN;
}

int config_read(struct model *model, const char *folder, struct config *out, struct error *err)
{
    struct reading reading = {.config = out};

    *out = (struct config){.exists = path_has_entry(folder, CONFIG_NAME)};
    if (!out->exists)
        return 0;
    char *path = path_join(folder, CONFIG_NAME);
    int rc = path ? model_read_json(model, path, read_member, &reading, err) : error_no_heap(err);
    if (rc != 0)
        error_append(err, "; mend it, or give the path of the weights");
    out->library = library_of(&reading);
    free(path);
    return rc;
}
