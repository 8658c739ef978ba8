/* The sections and keys of the config file. */
#pragma once

#include <stdio.h>

#include "daemon/config/config.h"

/* Applies the file to a config that holds the defaults. After a failure the config is only good for config_free(). */
int config_apply_file(struct config *config, FILE *file, const char *path, struct error *err);
