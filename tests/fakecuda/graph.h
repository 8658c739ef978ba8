/* A graph is a list of operations. It runs them in the order in which they were added, which meets every dependency. */
#ifndef FAKECUDA_GRAPH_H
#define FAKECUDA_GRAPH_H

#include "tests/fakecuda/stream.h"

struct graph {
    struct operation *first, *last;
    uint64_t handle;           /* executable graphs have their own kind */
    bool frees_on_launch;      /* what its last launch left allocated */
    struct graph_hold *holds;  /* on user objects */
    struct queue *launched_on; /* last, and referenced; or NULL */
    uint64_t launch_count;     /* of that queue's operations, up to the end of the launch */
};

struct graph *graph_new(void);
void graph_free(struct graph *graph);
CUresult graph_find(CUgraph handle, struct graph **out);
void graph_add(struct graph *graph, struct operation *operation); /* takes it */

/* From graph_memory.c. */
CUresult graph_add_allocation(struct graph *graph, int gpu, uint64_t size, CUdeviceptr *out);
CUresult graph_add_free(struct graph *graph, uint64_t address);
struct range *graph_range_of(const struct operation *node); /* NULL unless it allocates or frees */
CUresult graph_make_room(const struct graph *graph);        /* for the most that one launch holds at a time */
CUresult graph_prepare_launch(const struct graph *graph, struct stream *stream);

#endif
