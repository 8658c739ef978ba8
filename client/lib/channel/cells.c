#include "client/lib/channel/cells.h"

#include "client/lib/channel/pin.h"
#include "proto/channel_record.h"

static int map_node(struct cells *cells, struct party *party, const struct call *call, bool read_only,
                    struct error *err)
{
    const Wire__ChannelCells *wire = call->reply->channel->cells;
    unsigned flags = MAP_NODE_NO_FORK | (read_only ? MAP_NODE_READ_ONLY : MAP_NODE_POPULATE);
    struct device *device;

    int rc = mapping_get(party->pool, wire->memory, call, flags, &cells->layout.mapping, &device, err);
    if (rc != 0)
        return rc;
    cells->layout.base = cells->layout.mapping->view.base;
    cells->layout.size = wire->cell_size;
    cells->layout.stride = cell_stride(wire->cell_size);
    cells->layout.count = wire->cells;
    cells->producer = wire->producer;
    cells->layout.ordinal = device->ordinal;
    cells->gpu = device->gpu;

    /* Where the GPU cannot pin a read-only mapping, the driver stages copies from it, as from any pageable memory. */
    if (!cells->gpu && party->pinning && (!read_only || party->pinning->pins_read_only)) {
        rc = pin_get(party->pinning, cells->layout.base, cells->layout.stride * wire->cells, read_only, err);
        cells->pinned = rc == 0;
    }
    return rc;
}

/* Nothing can fail after a step that takes a barrier to undo, as the background thread comes here too. */
int cells_map(struct cells *cells, struct party *party, const struct call *call, bool read_only, struct error *err)
{
    const Wire__ChannelCells *wire = call->reply->channel->cells;

    if (!wire || !wire->memory || !wire->memory->node ||
        !cells_fit(wire->cell_size, wire->cells, wire->memory->node->size))
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's description of a producer's cells makes no sense");
    int rc = shared_map(&cells->shared, call, wire->board_fd_index, board_size(wire->cells),
                        board_annex_size(wire->cells), err);
    if (rc == 0)
        rc = map_node(cells, party, call, read_only, err);
    if (rc != 0)
        return rc;

    cells->board = board_at(cells->shared.base, wire->cells, wire->queue);
    cells->board.data = cells->gpu ? NULL : cells->layout.base;
    cells->board.stride = cells->layout.stride;
    if (cells->gpu || party->pinning)
        party->uses_gpu = true;
    channels_add_cells(party->pool, &cells->layout);
    return 0;
}

void cells_unmap(struct cells *cells, struct party *party)
{
    if (cells->board.head)
        channels_remove_cells(party->pool, &cells->layout);
    shared_unmap(&cells->shared);
    if (cells->pinned)
        pin_put(cells->layout.base);
    if (cells->layout.mapping)
        mapping_put(cells->layout.mapping);
}
