/* What a producer's calls wait for, how they wait, and what they say when the time is up. */
#pragma once

#include "client/lib/channel/producer.h"
#include "client/lib/channel/waiting.h"

static inline uint64_t producer_members(const gpupool_producer *producer)
{
    return atomic_load(&producer->cells.board.head->members);
}

static inline bool producer_has_started(gpupool_producer *producer)
{
    if (producer->min_consumers > 0 && count_ports(producer_members(producer)) >= producer->min_consumers)
        producer->min_consumers = 0;
    return producer->min_consumers == 0;
}

static inline bool producer_has_kept_consumers(const gpupool_producer *producer)
{
    return producer->keep_consumers == 0 ||
           count_ports(board_holding_members(producer_members(producer))) >= producer->keep_consumers;
}

static inline int producer_check_health(gpupool_producer *producer)
{
    if (atomic_load_explicit(&producer->party.failure, memory_order_relaxed))
        return party_failure(&producer->party);
    if (atomic_load_explicit(&producer->cells.board.head->stage, memory_order_relaxed) != BOARD_RUNNING)
        return party_damaged(&producer->party);
    return 0;
}

/* As party_wait(). After a timeout, the next news raises the producer's descriptor. */
int producer_wait(gpupool_producer *producer, int (*attempt)(struct party *, void *, bool), void *arg, int timeout_ms);

/* Ends a sentence with where the cells are. */
void producer_name_holders(const gpupool_producer *producer, struct error *err);

/* For an acquire or a finish. Gives GPUPOOL_E_TIMEOUT. */
int producer_explain_timeout(const gpupool_producer *producer, bool finishing);
