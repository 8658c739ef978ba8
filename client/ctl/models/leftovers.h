/* The files under a folder that look like weights but are no part of the model: to report them, or to offer them. */
#pragma once

#include "client/ctl/models/model.h"

/*
 * Gives an array of their paths within the folder, which the caller owns. "SUBFOLDER/" stands for one from which
 * nothing was loaded, and an index for its shards. Other variants and formats of weights that were loaded do not count.
 */
json_t *leftovers_find(const struct model *model, const char *folder, bool with_pickles);

/* "a b c", or "a b c and 7 more". */
const char *leftovers_text(const json_t *leftovers, char *out, size_t size);
