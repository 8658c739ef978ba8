/* A progress bar on standard error, if that is a terminal. */
#pragma once

#include "common/base.h"

struct progress {
    uint64_t total;
    uint64_t started_ns, drawn_ns;
    bool on_terminal;
};

struct progress progress_begin(uint64_t total_bytes);
void progress_show(struct progress *progress, uint64_t done_bytes);
void progress_end(struct progress *progress); /* erases it */
