/* A diffusers pipeline: model_index.json names its components, and each has a subfolder. Tags are "COMPONENT/NAME". */
#pragma once

#include "client/ctl/models/component.h"

#define PIPELINE_INDEX "model_index.json"

bool pipeline_is_in(const char *folder);
int pipeline_add(const struct component *pipeline, struct error *err);
