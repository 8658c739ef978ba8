/* What gpupoolctl and gpupool_source_key() must agree on about the index of a sharded model. */
#pragma once

#include <string.h>

#include "common/base.h"

#define MAX_INDEX_SIZE (256 * MIB) /* an index of a million long names */

/* Whether it is named as an index is: NAME.index.json, NAME.index.VARIANT.json or index.json. */
static inline bool index_has_name(const char *path)
{
    const char *name = basename(path), *suffix = strrchr(name, '.');

    return suffix && strcasecmp(suffix, ".json") == 0 &&
           (strcasestr(name, ".index.") || strcasecmp(name, "index.json") == 0);
}
