/* One producer's cells and their board, mapped into this process: by the producer itself, or by a consumer. */
#pragma once

#include "client/lib/channel/party.h"
#include "client/lib/mapping.h"
#include "proto/channel_board.h"

/* All zero is none. */
struct cells {
    struct board board;
    char *base;
    uint64_t size, stride; /* of one */
    uint64_t producer;
    int ordinal;
    struct gpu *gpu; /* NULL on the host */

    struct mapping *mapping;
    bool pinned;
    struct list link; /* in the part */
};

/* Maps what the reply describes. After a failure too, call cells_unmap(). */
int cells_map(struct cells *cells, struct party *party, const struct call *call, bool read_only, struct error *err);

/* The caller has waited for the GPU work that uses them. */
void cells_unmap(struct cells *cells, struct party *party);

bool cells_find(const struct cells *cells, const void *inside, gpupool_range *out);

/* Fills in what is the same at every use of the cell. */
static inline void cells_locate(const struct cells *cells, unsigned index, gpupool_cell *out)
{
    out->data = cells->base + index * cells->stride;
    out->capacity = cells->size;
    out->device = cells->ordinal;
    out->index = index;
    out->producer_id = cells->producer;
}

/* Before a plain send or release. */
static inline int cells_await_default_stream(const struct cells *cells)
{
    return cells->gpu ? cells->gpu->ops->stream_sync(cells->gpu, NULL, thread_error()) : 0;
}
