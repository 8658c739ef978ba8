/* Options structs, and a context's own copy of its options. */
#pragma once

#include "client/lib/session/session.h"

/* Copies a caller's options struct, of whatever release, into ours; what it lacks is zero. `given` may be NULL. */
int options_read(void *out, size_t size, const void *given, struct error *err);

/* Checks them and fills in the defaults. *out starts as zero, and needs context_options_free() after a failure too. */
int context_options_copy(gpupool_options *out, const gpupool_options *given, struct error *err);
void context_options_free(gpupool_options *options);
