/*
 * Picks the file that stands for the weights of one model in one folder. Each library tries a few standard names in a
 * fixed order, such as model[.VARIANT].safetensors and then model.safetensors.index[.VARIANT].json. A folder that has
 * none of them may have its weights under a custom name.
 */
#pragma once

#include <limits.h>

#include "client/ctl/models/config.h"

struct weights_query {
    const char *folder;
    const char *variant;  /* or NULL */
    enum library library; /* if the folder has none of its names, those of Transformers and diffusers are tried */
    bool has_config;      /* so a library would load it, and a pickle under a standard name would be its choice */
    bool standard_only;   /* other files are no concern, and no reason to fail */
};

struct weights {
    char name[NAME_MAX + 1];        /* of a safetensors file or an index; empty if the folder has no weights */
    char passed_over[NAME_MAX + 1]; /* another of those, which comes later in the library's order; or empty */
    bool is_variant;                /* false if the folder lacks the variant, and the plain weights stand in */
    bool is_custom;
};

/* Fails if the folder has weights, but none that can be loaded, or several to choose from. */
int weights_choose(const struct weights_query *query, struct weights *out, struct error *err);

/* Whether it is a safetensors file that is not a shard, or an index of such shards; of any variant. */
bool weights_name_is_loadable(const char *name);

/* The same for pickles. Those that hold the state of a training run do not count. */
bool weights_name_is_pickle(const char *name);

/* Whether it starts as a name of Transformers or diffusers does, whatever its variant and format. */
bool weights_name_is_standard(const char *name);
