/* The context's part: its parties, for the keeper and for disconnecting, and their cells, for gpupool_find(). */
#pragma once

#include "client/lib/channel/cells.h"

void part_add(struct party *party);
void part_remove(struct party *party); /* harmless if it was never added */

/* Has the keeper tend the party soon. */
void part_schedule(struct party *party);

void part_add_cells(gpupool *pool, struct cells *cells);
void part_remove_cells(gpupool *pool, struct cells *cells);
