/* A frame is the array that `send` puts in each cell. These are its type and shape, as people type them. */
#pragma once

#include <gpupool/bundle.h>

#include "common/error.h"

struct frame_format {
    gpupool_dtype dtype;
    unsigned ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS];
    uint64_t size; /* in bytes; never 0 */
};

/*
 * The shape is like "720,1280,3", "720x1280x3" or "(720, 1280, 3)". The type has a name of NumPy's or of safetensors'.
 * A mistake is WRONG_USAGE.
 */
int frame_format_parse(const char *shape, const char *dtype, struct frame_format *out, struct error *err);
