/* One producer's cells and their board, mapped into this process: by the producer itself, or by a consumer. */
#pragma once

#include "client/lib/channel/registry.h"
#include "proto/channel_board.h"

/* All zero is none. */
struct cells {
    struct board board;
    struct shared shared; /* the board and its annex */
    struct cell_layout layout;
    uint64_t producer;
    struct gpu *gpu; /* NULL on the host */
    bool pinned;
};

/* Maps what the reply describes. After a failure too, call cells_unmap(). */
int cells_map(struct cells *cells, struct party *party, const struct call *call, bool read_only, struct error *err);

/* The caller has waited for the GPU work that uses them. */
void cells_unmap(struct cells *cells, struct party *party);

/* Whether unmapping them waits for the whole CUDA context, which only a call of the program's may do. */
static inline bool cells_unmap_is_barrier(const struct cells *cells)
{
    return cells->pinned || cells->layout.mapping->kind == NODE_IPC;
}

/* Before a cell is handed out. */
static inline int cells_check_mapped(const struct cells *cells, const struct party *party)
{
    return cells->gpu ? mapping_check(cells->layout.mapping, "channel", party->name, thread_error()) : 0;
}

/* Fills in what is the same at every use of the cell. */
static inline void cells_locate(const struct cells *cells, unsigned index, gpupool_cell *out)
{
    out->data = cells->layout.base + index * cells->layout.stride;
    out->capacity = cells->layout.size;
    out->device = cells->layout.ordinal;
    out->index = index;
    out->producer_id = cells->producer;
}

/* Before a plain send or release. */
static inline int cells_await_default_stream(const struct cells *cells)
{
    return cells->gpu ? default_stream_wait(cells->gpu, thread_error()) : 0;
}
