/*
 * A component is a folder that holds one model: the folder that the user gave, a part of a diffusers pipeline, or a
 * module of a sentence-transformers model. Its weights are one file or index, and perhaps a PEFT adapter.
 */
#pragma once

#include "client/ctl/models/config.h"

/* What all the components of one load share, and what they have turned out to have. */
struct search {
    struct model *model;
    bool has_weights;
    bool has_variant;
    bool is_guess; /* some weights were taken from a folder that no library would load, as the only file in it */
};

struct component {
    struct search *search;
    char folder[PATH_MAX];
    char prefix[GPUPOOL_MAX_NAME + 1]; /* of its tags: empty, or "SUBFOLDER/" */
    const char *variant;               /* or NULL. A component without it gives its plain weights, as in diffusers. */
    enum library library;              /* if a pipeline says so; otherwise its config.json does */
    unsigned depth;
};

/* `subfolder` is relative to the parent's folder, and `name` to its prefix. Either may be empty. */
int component_enter(const struct component *parent, const char *subfolder, const char *name, struct component *out,
                    struct error *err);

/* Adds its weights to the model. It is no failure if it has none. */
int component_add(const struct component *component, bool *found, struct error *err);
