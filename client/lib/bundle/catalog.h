/*
 * A catalog says where a bundle's blocks lie in its node, and holds its metadata. The creator builds one on the heap
 * and saves it to a sealed memfd, which readers map: opening costs the same however many blocks there are. An entry is
 * checked when it is used, as it may be another user's. docs/contributing/formats.md gives the format.
 */
#pragma once

#include <gpupool/bundle.h>

#include "client/lib/bundle/dictionary.h"

/* All zero is an empty one that is being built. */
struct catalog {
    uint64_t size; /* of the blocks, with the padding between them */
    struct dictionary blocks;
    struct dictionary metadata;
    uint64_t metadata_bytes;

    void *mapped; /* NULL unless it came from catalog_map() */
    size_t mapped_size;
    uint32_t author; /* the owner of the memfd that was mapped */
};

/* Checks the specs and places the blocks, instead of any earlier ones. After a failure it has none. */
int catalog_lay_out(struct catalog *catalog, const gpupool_block_spec *specs, size_t n, struct error *err);
void catalog_forget_blocks(struct catalog *catalog);

int catalog_set_metadata(struct catalog *catalog, const char *key, const char *value, struct error *err);

/* Makes a tracked descriptor: see fork.h. */
int catalog_save(const struct catalog *catalog, int *out, struct error *err);

/* Borrows the descriptor. No block will reach beyond `node_size`. */
int catalog_map(struct catalog *out, int fd, uint64_t node_size, struct error *err);

void catalog_free(struct catalog *catalog);

/* `index` is below the count. `base` may be NULL. Leaves `device` and `read_only` zero. */
int catalog_block(const struct catalog *catalog, uint32_t index, char *base, gpupool_block *out, struct error *err);
int catalog_metadata(const struct catalog *catalog, uint32_t index, const char **key, const char **value,
                     struct error *err);

/* The only block that can hold the byte at this offset, though it may end before it; or NO_ENTRY. */
uint32_t catalog_block_near(const struct catalog *catalog, uint64_t offset);
