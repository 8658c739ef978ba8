/* What a model's config.json says about where its weights are. */
#pragma once

#include <limits.h>

#include "client/ctl/models/model.h"

#define CONFIG_NAME "config.json"

enum library {
    LIBRARY_UNKNOWN,
    LIBRARY_TRANSFORMERS,
    LIBRARY_DIFFUSERS,
    LIBRARY_TIMM,
    LIBRARY_PEFT,
};

struct config {
    bool exists;
    enum library library;          /* that wrote it */
    char class_name[NAME_MAX + 1]; /* of the model, or empty */
    char weights[PATH_MAX];        /* "transformers_weights": a file inside the folder, or empty */
};

/* A folder without one gives all zeros. */
int config_read(struct model *model, const char *folder, struct config *out, struct error *err);
