/* A model's folder: as transformers saves it, as diffusers does, or as the Hugging Face cache keeps either. */
#pragma once

#include "client/ctl/models/model.h"

#define FOLDER_PIPELINE_INDEX "model_index.json"

/* A pipeline's tags are "SUBFOLDER/NAME". A component without the variant gives its plain weights, as in diffusers. */
int folder_read(struct model *model, const char *path, const char *variant, struct error *err);
