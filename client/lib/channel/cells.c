#include "client/lib/channel/cells.h"

#include <sys/mman.h>

#include "client/lib/channel/part.h"
#include "client/lib/channel/pin.h"

static int map_node(struct cells *cells, struct party *party, const struct call *call, bool read_only,
                    struct error *err)
{
    const Wire__ChannelCells *wire = call->reply->channel->cells;
    unsigned flags = MAP_NODE_NO_FORK | (read_only ? MAP_NODE_READ_ONLY : MAP_NODE_POPULATE);
    struct device *device;

    if (!wire || !wire->memory || !wire->memory->node ||
        !cells_fit(wire->cell_size, wire->cells, wire->memory->node->size))
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's description of a producer's cells makes no sense");
    int rc = mapping_get(party->pool, wire->memory, call, flags, &cells->mapping, &device, err);
    if (rc != 0)
        return rc;
    cells->base = cells->mapping->view.base;
    cells->size = wire->cell_size;
    cells->stride = cell_stride(wire->cell_size);
    cells->producer = wire->producer;
    cells->ordinal = device->ordinal;
    cells->gpu = device->gpu;
    return 0;
}

int cells_map(struct cells *cells, struct party *party, const struct call *call, bool read_only, struct error *err)
{
    const Wire__ChannelCells *wire = call->reply->channel->cells;

    int rc = map_node(cells, party, call, read_only, err);
    if (rc != 0)
        return rc;
    if (!cells->gpu && party->pinning) {
        rc = pin_get(party->pinning, cells->base, cells->stride * wire->cells, read_only, err);
        if (rc != 0)
            return rc;
        cells->pinned = true;
    }
    void *board = shared_map(call, wire->board_fd_index, board_size(wire->cells), err);
    if (!board)
        return error_with_status(err, err->status);

    cells->board = board_at(board, wire->cells, wire->queue);
    cells->board.data = cells->gpu ? NULL : cells->base;
    cells->board.stride = cells->stride;
    if (cells->gpu || cells->pinned)
        party_uses_gpu(party, cells->gpu ? cells->gpu : party->pinning);
    part_add_cells(party->pool, cells);
    return 0;
}

void cells_unmap(struct cells *cells, struct party *party)
{
    if (cells->board.head) {
        part_remove_cells(party->pool, cells);
        munmap(cells->board.head, board_size(cells->board.n_cells));
    }
    if (cells->pinned)
        pin_put(cells->base);
    if (cells->mapping)
        mapping_put(cells->mapping);
}

bool cells_find(const struct cells *cells, const void *inside, gpupool_range *out)
{
    uint64_t offset = (uintptr_t)inside - (uintptr_t)cells->base;
    uint64_t index = offset / cells->stride;

    if (index >= cells->board.n_cells || offset % cells->stride >= cells->size)
        return false;
    *out = (gpupool_range){.base = cells->base + index * cells->stride, .size = cells->size, .device = cells->ordinal};
    return true;
}
