/*
 * A sentence-transformers model: modules.json gives the folder of each module, and the first is usually the model's own
 * folder. A Router module lists further modules inside its folder. Tags are "PATH/NAME", or "NAME" in the model's own.
 */
#pragma once

#include "client/ctl/models/component.h"

#define MODULES_LIST "modules.json"

int modules_add(const struct component *model, struct error *err);
