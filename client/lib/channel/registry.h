/* A context's parties, for the background thread and for disconnecting, and their cells, for gpupool_find(). */
#pragma once

#include "client/lib/channel/party.h"
#include "client/lib/mapping/mapping.h"
#include "client/lib/session/background.h"

/* Where one producer's cells lie. */
struct cell_layout {
    char *base;
    uint64_t size, stride; /* of one */
    unsigned count;
    int ordinal;
    struct mapping *mapping;
    struct list link;
};

extern const struct listener channel_listener;

int channels_new(gpupool *pool, struct error *err);
void channels_free(gpupool *pool); /* closes the parties that are left; accepts a context without any */
bool channels_find(gpupool *pool, const void *inside, gpupool_range *out);

void channels_add_party(struct party *party);
void channels_remove_party(struct party *party); /* harmless if it was never added */

/* Has the background thread tend the party soon. */
void channels_schedule(struct party *party);

void channels_add_cells(gpupool *pool, struct cell_layout *cells);
void channels_remove_cells(gpupool *pool, struct cell_layout *cells);
