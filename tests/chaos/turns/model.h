/* A *model* is a spillable bundle of one node, whose bytes follow from the stamp in its metadata. */
#pragma once

#include "tests/chaos/board.h"

#define MODEL_NODE (2 * MIB)

enum {
    MODELS = 4,
    MODEL_BLOCKS = 8,
    BLOCK_SIZE = 8 << 10,
};

/* An open one. */
struct model {
    gpupool_bundle *bundle;
    uint64_t stamp;
    void *addresses[MODEL_BLOCKS]; /* as of the open */
};

const char *model_name(unsigned index);
gpupool_status model_publish(gpupool *pool, unsigned index, uint64_t stamp);
gpupool_status model_open(gpupool *pool, unsigned index, uint32_t flags, struct model *out);

/*
 * These take the blocks from the addresses that they had at the open. They end the process if a block has moved, or a
 * byte is wrong or away: the first at once, and the second when its kernel runs.
 */
void model_check(const struct model *model, unsigned block);
void model_queue_check(const struct model *model, unsigned block, void *stream, atomic_uint *checks_done);

void model_load_kernel(void); /* once, with a current context */
