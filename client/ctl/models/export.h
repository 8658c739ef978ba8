/* Getting a bundle's bytes out, wherever they are. */
#pragma once

#include <gpupool/bundle.h>
#include <stdio.h>

#include "client/ctl/command.h"
#include "client/ctl/models/progress.h"

/* Connects and opens. A READY bundle stays in host memory, since looking at it should cost its GPU nothing. */
int export_open(struct invocation *ctl, const char *name, gpupool_bundle **out, struct error *err);

gpupool_block export_block_at(gpupool_bundle *bundle, size_t index);

struct sink {
    FILE *stream;
    const char *name;          /* for messages */
    struct progress *progress; /* or NULL */
    uint64_t written;          /* bytes of blocks */
};

/* Standard output, unless that is a terminal. */
int sink_open_stdout(struct sink *out, struct error *err);
int sink_write(struct sink *sink, const void *bytes, size_t size, struct error *err);
int export_block(gpupool_bundle *bundle, const gpupool_block *block, struct sink *sink, struct error *err);
