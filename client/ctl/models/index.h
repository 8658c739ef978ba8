/* A sharded model: model.safetensors.index.json, whose weight_map gives the file of each tensor. */
#pragma once

#include "client/ctl/models/model.h"

/* Whether it is named as an index is: NAME.index.json, or NAME.index.VARIANT.json. gpupool_source_key() must agree. */
bool index_has_name(const char *path);

/* Adds the shards in the order of their names. The index's total_size is often wrong, and is ignored. */
int index_read(struct model *model, const char *path, const char *prefix, struct error *err);
