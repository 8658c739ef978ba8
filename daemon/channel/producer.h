/*
 * A producer is a node of cells and their board. Its hold waits for the node and then takes a port. The producer
 * outlasts that hold for as long as consumers have its cells mapped, or could still take one.
 */
#pragma once

#include "daemon/channel/channel.h"

struct producer {
    struct hold hold; /* only while `held` */
    bool held;
    struct channel *channel; /* NULL until it has a port */
    unsigned port;
    uint64_t id;
    uint64_t cell_size;
    unsigned n_cells;
    char label[SESSION_TEXT_SIZE];
    uint32_t pid;

    struct node *node;
    struct shared shared;
    ledger_slot slot;
    struct charge object, descriptor;

    /* While it waits for its node. */
    struct channels *channels;
    struct terms terms;
    struct claim *claim;
};

int producer_handle(struct channels *channels, struct request *request, const Wire__ChannelProduce *produce,
                    struct error *err);

static inline struct board producer_board(const struct producer *producer)
{
    return board_at(producer->shared.base, producer->n_cells, producer->channel->delivery == GPUPOOL_DELIVERY_QUEUE);
}

static inline bool producer_is_joined(const struct producer *producer)
{
    return producer->channel->tally.joined & port_bit(producer->port);
}

struct producer *producer_find(const struct channel *channel, uint64_t id);

/* Counts a joined producer as finished or as a vacancy. Its process writes no more. Call channel_settle() next. */
void producer_leave(struct producer *producer);

bool producer_is_wanted(const struct producer *producer);
void producer_free(struct producer *producer);

/* Adds the node and the board to the reply. The result borrows from *memory. */
Wire__ChannelCells producer_describe(const struct producer *producer, struct reply *reply,
                                     struct described_memory *memory);

bool producer_restore(struct server *server, struct channel *channel, const Wire__ChannelProducerRecord *record,
                      ledger_slot slot);
bool producer_restore_hold(struct channel *channel, uint64_t id, struct session *session, uint64_t hold,
                           ledger_slot slot);
