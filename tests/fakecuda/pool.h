/*
 * The driver's own pools, behind stream-ordered and graph allocations. They belong to no context.
 *
 * A pool is only an account: it takes memory in chunks, and each allocation has an uncharged block of its own. So a
 * pool never fragments. Freed bytes serve a new allocation at once, but can leave the pool only after the free has run
 * and a synchronisation has followed.
 */
#ifndef FAKECUDA_POOL_H
#define FAKECUDA_POOL_H

#include "tests/fakecuda/stock.h"

enum {
    POOL_REUSE_POLICIES = 3
};

struct pool {
    struct stock stock;
    struct location location;
    uint64_t handle; /* 0 once it is destroyed, and for the pools of graphs */
    bool is_managed, is_default, is_destroyed;
    uint64_t threshold, max_size;
    uint64_t used;    /* allocated, and not yet passed to a free */
    uint64_t freeing; /* passed to a free that is still queued */
    uint64_t freed;   /* since the last synchronisation */
    uint64_t used_high, reserved_high;
    int reuse[POOL_REUSE_POLICIES]; /* only remembered */
    CUmemAccess_flags access[FAKECUDA_GPUS];
    struct pool *next;
};

static inline bool pool_is_open_to_cpu(const struct pool *pool)
{
    return pool->is_managed || pool->location.gpu == NO_GPU;
}

struct pool *pool_new(struct location location, bool is_managed);
struct pool *pool_of_graphs(int gpu);
void pool_destroy(struct pool *pool); /* it lasts until its last allocation is gone */

CUresult pool_make_room(struct pool *pool, uint64_t size); /* for that much beside what is used */
void pool_take(struct pool *pool, uint64_t size);          /* after making room */
void pool_begin_free(struct pool *pool, uint64_t size);
void pool_end_free(struct pool *pool, uint64_t size); /* may end a destroyed pool */
void pool_trim(struct pool *pool, uint64_t keep);
void pools_synchronised(void); /* every pool goes down to its threshold */

/* From pool_calls.c, which keeps the handles. */
CUresult pool_find(CUmemoryPool handle, struct pool **out);
struct pool *pool_current(int gpu);

#endif
