/*
 * The store program, `gpupoold --serve-store`, is a descriptor store for a daemon that does not run under systemd. It
 * holds what one daemon at a time hands it, and gives that to the next. It never looks into a descriptor.
 */
#pragma once

#include "common/error.h"

/* Serves until SIGTERM or SIGINT. */
int store_program_run(const char *path, struct error *err);
