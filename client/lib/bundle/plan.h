/* A plan is the ranges of one fill, checked, and joined where they touch. It hands them out in batches. */
#pragma once

#include "client/lib/bundle/handle.h"

struct extent {
    char *to; /* in the bundle's mapping */
    uint64_t size;
    const char *memory; /* if NULL, the bytes come from the file */
    int fd;
    uint64_t file_offset;
    const char *file_name;
};

/* `size` bytes, beginning `skip` bytes into `first` and going on through the extents after it. */
struct batch {
    const struct extent *first;
    uint64_t skip, size;
};

struct plan {
    struct extent *extents; /* none is empty */
    size_t n_extents;
    uint64_t size;
    bool has_files;
    struct batch rest; /* not handed out yet */
};

int plan_make(struct plan *out, const gpupool_bundle *bundle, const gpupool_fill *fills, size_t n, struct error *err);
void plan_free(struct plan *plan);

/* Up to `size` of the next bytes; none once all have been handed out. */
struct batch plan_take(struct plan *plan, uint64_t size);

/* Takes the first extent's part out of a batch that is not empty. */
struct extent batch_shift(struct batch *batch);

/* Copies the extent's source to host memory. */
int extent_read(const struct extent *extent, char *to, struct error *err);
