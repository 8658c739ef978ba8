/* One picture of `top`. */
#pragma once

#include <stdio.h>

#include "client/ctl/snapshot.h"

struct frame_style {
    unsigned width, height; /* 0 for no limit */
    bool colour;
};

/* The snapshot includes bundles and channels. Lists are cut to the height; lines may still be too wide. */
void frame_print(FILE *out, const struct snapshot *snapshot, struct frame_style style);
