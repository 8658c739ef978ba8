/*
 * A model's folder gives the files that its own library would load. It is a pipeline (pipeline.h), a list of modules
 * (modules.h), a single model (component.h), or else a folder whose subfolders are such. In the Hugging Face cache, a
 * repository stands for its current snapshot.
 */
#pragma once

#include "client/ctl/models/model.h"

int folder_read(struct model *model, const char *path, const char *variant, struct error *err);
