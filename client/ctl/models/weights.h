/*
 * Picks the file that stands for a folder's weights, by the names that transformers and diffusers give them:
 * STEM[.VARIANT].safetensors, or STEM.safetensors.index[.VARIANT].json for shards.
 */
#pragma once

#include <limits.h>

#include "common/base.h"
#include "common/error.h"

struct weights {
    char name[NAME_MAX + 1]; /* of a safetensors file or an index; empty if the folder has no weights of any kind */
    bool is_variant;         /* false if the folder lacks the variant, and the plain weights stand in */
};

/* Fails if the folder has weights, but none that can be loaded, or several to choose from. `variant` may be NULL. */
int weights_choose(const char *folder, const char *variant, struct weights *out, struct error *err);
