/* A sharded model: model.safetensors.index.json, whose weight_map gives the file of each tensor. */
#pragma once

#include "client/ctl/models/model.h"
#include "common/model_index.h"

/* Adds the shards in the order of their names. The index's total_size is often wrong, and is ignored. */
int index_read(struct model *model, const char *path, const char *prefix, struct error *err);
