#include "tests/fakecuda/pool.h"

#include <stdlib.h>

#include "tests/fakecuda/machine.h"

static struct pool *pools;

static uint64_t in_chunks(uint64_t size)
{
    return round_up(size, setting(FAKECUDA_POOL_CHUNK));
}

struct pool *pool_new(struct location location, bool is_managed)
{
    struct pool *pool = zalloc(sizeof(*pool));
    *pool = (struct pool){.location = location, .is_managed = is_managed, .reuse = {1, 1, 1}, .next = pools};
    pool->stock.gpu = location.gpu;
    for (int gpu = 0; gpu < FAKECUDA_GPUS; gpu++) {
        if (gpu == location.gpu || is_managed)
            pool->access[gpu] = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
    return pools = pool;
}

struct pool *pool_of_graphs(int gpu)
{
    static struct pool *by_gpu[FAKECUDA_GPUS];
    if (!by_gpu[gpu]) {
        by_gpu[gpu] = pool_new(location_of_gpu(gpu), false);
        by_gpu[gpu]->threshold = UINT64_MAX;
    }
    return by_gpu[gpu];
}

static void wind_down(struct pool *pool)
{
    pool->freed = 0;
    pool_trim(pool, 0);
    if (pool->used + pool->freeing > 0)
        return;
    struct pool **link = &pools;
    while (*link != pool)
        link = &(*link)->next;
    *link = pool->next;
    free(pool);
}

void pool_destroy(struct pool *pool)
{
    pool->is_destroyed = true;
    pool->handle = 0;
    wind_down(pool);
}

CUresult pool_make_room(struct pool *pool, uint64_t size)
{
    uint64_t needed = in_chunks(pool->used + size);
    if (needed <= pool->stock.size)
        return CUDA_SUCCESS;
    REQUIRE(pool->max_size == 0 || needed <= in_chunks(pool->max_size), CUDA_ERROR_OUT_OF_MEMORY);
    TRY(stock_resize(&pool->stock, needed));
    pool->reserved_high = larger(pool->reserved_high, needed);
    return CUDA_SUCCESS;
}

void pool_take(struct pool *pool, uint64_t size)
{
    pool->used += size;
    pool->freed -= smaller(pool->freed, size);
    pool->used_high = larger(pool->used_high, pool->used);
}

void pool_begin_free(struct pool *pool, uint64_t size)
{
    pool->used -= size;
    pool->freeing += size;
}

void pool_end_free(struct pool *pool, uint64_t size)
{
    pool->freeing -= size;
    pool->freed += size;
    if (pool->is_destroyed)
        wind_down(pool);
}

void pool_trim(struct pool *pool, uint64_t keep)
{
    keep = larger(keep, pool->used + pool->freeing + pool->freed);
    if (keep < pool->stock.size)
        (void)stock_resize(&pool->stock, smaller(in_chunks(keep), pool->stock.size));
}

void pools_synchronised(void)
{
    for (struct pool *pool = pools; pool; pool = pool->next) {
        pool->freed = 0;
        pool_trim(pool, pool->threshold);
    }
}
