/*
 * Allocations that begin and end in stream order: those of pools, and those of graphs.
 *
 * A range has a *life* from an allocation until its free has run. A graph's range has one for each launch, and keeps
 * its addresses between them for as long as a node names it. Work that touches it then faults.
 */
#ifndef FAKECUDA_ORDERED_H
#define FAKECUDA_ORDERED_H

#include "tests/fakecuda/range.h"
#include "tests/fakecuda/stream.h"

CUresult ordered_new(struct pool *pool, uint64_t size, bool for_graph, struct range **out); /* without a life */
uint64_t ordered_charge(const struct range *range); /* what a life takes from the pool */
void ordered_begin_life(struct range *range);       /* the pool must have room */
void ordered_free_if_unused(struct range *range);

/* These two also take what cuMemAlloc gave. */
void ordered_queue_free(struct range *range, struct stream *stream);
void ordered_run_free(uint64_t address);

void ordered_free_now(struct range *range);

#endif
