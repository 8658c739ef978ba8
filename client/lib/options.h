/* A context's own copy of its options. */
#pragma once

#include "client/lib/context.h"

/* Checks them and fills in the defaults. *out starts as zero, and needs context_options_free() after a failure too. */
int context_options_copy(gpupool_options *out, const gpupool_options *given, struct error *err);
void context_options_free(gpupool_options *options);
