#include "client/preload/cache.h"

#include <stdlib.h>

#include "client/preload/capture_mode.h"

#define POLL_NS (250 * NS_PER_MS)

struct cache {
    struct list link;
    struct account *account;
    enum {
        CACHE_OF_GRAPHS,
        CACHE_OF_POOL,
        CACHE_OF_DESTROYED_POOL
    } kind;
    CUmemoryPool pool;

    uint64_t counted;   /* in the account */
    uint64_t live;      /* the sizes of the allocations that have not been freed */
    uint64_t under_way; /* the sizes of those that are being made */
    uint64_t refused;   /* of a pool: what it has grown by for allocations that were then refused */
    uint64_t expected;  /* of graphs: the most that `live` has been */
};

static struct {
    pthread_mutex_t lock; /* for every cache; held across the driver's queries and trims, which wait for no GPU work */
    struct list caches;
    atomic_bool is_in_use; /* until then no query takes the lock, so a forked child that counts finds it free */
    bool is_exiting;
    uint64_t poll_at;
} all = {.lock = PTHREAD_MUTEX_INITIALIZER, .caches = {&all.caches, &all.caches}};

#define for_each_cache(name) list_for_each_safe(struct cache, name, &all.caches, link)

/* ---- With the lock held ---- */

static bool ask_size(const struct cache *cache, cuuint64_t *out)
{
    CUstreamCaptureMode mode = capture_mode_relax();
    CUresult result =
        cache->kind == CACHE_OF_POOL
            ? REAL(cuMemPoolGetAttribute)(cache->pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, out)
            : REAL(cuDeviceGetGraphMemAttribute)(cache->account->device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, out);

    capture_mode_restore(mode);
    return result == CUDA_SUCCESS;
}

static void trim_pool(const struct cache *cache, uint64_t kept)
{
    CUstreamCaptureMode mode = capture_mode_relax();

    REAL(cuMemPoolTrimTo)(cache->pool, kept);
    capture_mode_restore(mode);
}

static uint64_t size_by_driver(const struct cache *cache)
{
    cuuint64_t size = 0;

    if (cache->kind == CACHE_OF_GRAPHS)
        return max_u64(ask_size(cache, &size) ? size : 0, cache->expected);
    if (cache->kind == CACHE_OF_POOL && ask_size(cache, &size))
        return size;
    /* A destroyed pool cannot be asked, and may keep all that it had for as long as one allocation is left. */
    return cache->live > 0 ? max_u64(cache->counted, cache->live) : 0;
}

/*
 * A pool keeps the memory of a refused allocation until its stream has been synchronised, and it is trimmed then. If
 * that memory were counted meanwhile, the next try would find room in the pool, and all else would be refused.
 */
static uint64_t size_to_count(struct cache *cache)
{
    uint64_t size = size_by_driver(cache);

    cache->refused = min_u64(cache->refused, excess(size, cache->counted));
    return size - cache->refused;
}

/* While an allocation is under way, the cache's growth is for that one to count, since it can still be refused. */
static void recount(struct cache *cache, uint64_t size)
{
    if (size > cache->counted && cache->under_way > 0)
        return;
    if (size > cache->counted)
        account_force(cache->account, size - cache->counted);
    else if (size < cache->counted)
        account_give_back(cache->account, cache->counted - size);
    cache->counted = size;
}

static void refresh(struct cache *cache)
{
    recount(cache, size_to_count(cache));
    if (cache->kind == CACHE_OF_DESTROYED_POOL && cache->live == 0 && cache->under_way == 0) {
        list_remove(&cache->link);
        free(cache);
    }
}

static uint64_t shortfall(const struct cache *cache, uint64_t size)
{
    return excess(size, excess(cache->counted, cache->live));
}

static struct cache *find(const struct account *account, CUmemoryPool pool)
{
    for_each_cache(cache)
        if (pool ? cache->kind == CACHE_OF_POOL && cache->pool == pool
                 : cache->kind == CACHE_OF_GRAPHS && cache->account == account)
            return cache;
    return NULL;
}

/* ---- Finding ---- */

/* The driver's own exit handlers come after this one, and the background thread must be out of it by then. */
static void note_exit(void)
{
    if (!is_counting())
        return;
    pthread_mutex_lock(&all.lock);
    all.is_exiting = true;
    pthread_mutex_unlock(&all.lock);
}

/* Finding a call needs the loader's lock. A library's constructor holds that, and may be waiting for ours. */
static void find_calls(void)
{
    real_call(CALL_cuThreadExchangeStreamCaptureMode);
    real_call(CALL_cuMemPoolGetAttribute);
    real_call(CALL_cuMemPoolTrimTo);
    real_call(CALL_cuDeviceGetGraphMemAttribute);
}

static struct cache *get(struct account *account, CUmemoryPool pool)
{
    if (!account)
        return NULL;
    if (!all.is_in_use)
        find_calls();
    pthread_mutex_lock(&all.lock);
    struct cache *cache = find(account, pool);
    bool is_new = !cache;
    if (!all.is_in_use)
        all.is_in_use = atexit(note_exit) == 0;
    if (is_new && all.is_in_use && (cache = malloc(sizeof(*cache)))) {
        *cache = (struct cache){.account = account, .kind = pool ? CACHE_OF_POOL : CACHE_OF_GRAPHS, .pool = pool};
        list_append(&all.caches, &cache->link);
    }
    pthread_mutex_unlock(&all.lock);
    if (is_new && job_context())
        session_wake(job_context());
    return cache;
}

struct cache *cache_of_graphs(struct account *account)
{
    return get(account, NULL);
}

struct cache *cache_add_pool(CUmemoryPool pool, struct account *account)
{
    return get(account, pool);
}

struct cache *cache_find_pool(CUmemoryPool pool)
{
    pthread_mutex_lock(&all.lock);
    struct cache *cache = find(NULL, pool);
    pthread_mutex_unlock(&all.lock);
    return cache;
}

struct account *cache_account(const struct cache *cache)
{
    return cache->account;
}

CUresult cache_destroy_pool(CUmemoryPool pool)
{
    /* It is put out of reach first, since another thread may be given the same handle. */
    pthread_mutex_lock(&all.lock);
    struct cache *cache = find(NULL, pool);
    if (cache) {
        recount(cache, size_to_count(cache));
        list_remove(&cache->link);
    }
    pthread_mutex_unlock(&all.lock);

    CUresult result = REAL(cuMemPoolDestroy)(pool);
    if (!cache)
        return result;
    pthread_mutex_lock(&all.lock);
    list_append(&all.caches, &cache->link);
    cache->kind = result == CUDA_SUCCESS ? CACHE_OF_DESTROYED_POOL : CACHE_OF_POOL;
    refresh(cache);
    pthread_mutex_unlock(&all.lock);
    return result;
}

/* ---- Allocating and freeing ---- */

uint64_t cache_shortfall(const struct cache *cache, uint64_t size)
{
    pthread_mutex_lock(&all.lock);
    uint64_t bytes = shortfall(cache, size);
    pthread_mutex_unlock(&all.lock);
    return bytes;
}

struct attempt cache_begin(struct cache *cache, uint64_t size)
{
    struct attempt attempt = {.cache = cache, .size = min_u64(size, MAX_COUNT)};

    if (!cache)
        return attempt;
    pthread_mutex_lock(&all.lock);
    cache->under_way += attempt.size;
    attempt.account = cache->account;
    attempt.bytes = shortfall(cache, attempt.size);
    pthread_mutex_unlock(&all.lock);
    return attempt;
}

/*
 * A pool grows in large steps, and its spare memory may be in pieces, or still in use on another stream. So it can grow
 * by more than was foreseen. Growth that other threads' allocations may have caused is left for them to count.
 */
static bool count_unforeseen_growth(struct cache *cache, const struct attempt *attempt)
{
    for (;;) {
        uint64_t unforeseen = excess(size_to_count(cache), cache->counted + cache->under_way - attempt->size);
        if (unforeseen == 0)
            return true;

        pthread_mutex_unlock(&all.lock);
        bool fits = account_take(cache->account, unforeseen);
        pthread_mutex_lock(&all.lock);
        if (!fits)
            return false;
        cache->counted += unforeseen;
        account_note_peak(cache->account);
    }
}

bool cache_end(struct cache *cache, const struct attempt *attempt)
{
    bool fits = true;

    if (!cache)
        return true;
    pthread_mutex_lock(&all.lock);
    if (attempt->result == CUDA_SUCCESS) {
        cache->counted += attempt->bytes;
        cache->live += attempt->size;
        cache->expected = max_u64(cache->expected, cache->live);
        cache->refused = attempt->bytes > 0 ? 0 : cache->refused;
        fits = cache->kind != CACHE_OF_POOL || count_unforeseen_growth(cache, attempt);
    }
    if (!fits) {
        recount(cache, excess(cache->counted, attempt->bytes));
        cache->refused = excess(size_by_driver(cache), cache->counted);
    }
    cache->under_way -= attempt->size;
    recount(cache, size_to_count(cache));
    pthread_mutex_unlock(&all.lock);
    return fits;
}

void cache_note_free(struct cache *cache, uint64_t size)
{
    pthread_mutex_lock(&all.lock);
    cache->live = excess(cache->live, size);
    if (cache->kind == CACHE_OF_DESTROYED_POOL)
        refresh(cache);
    pthread_mutex_unlock(&all.lock);
}

void cache_note_graph_trim(struct account *account)
{
    pthread_mutex_lock(&all.lock);
    struct cache *cache = find(account, NULL);
    if (cache) {
        /* A graph that was never launched has no free either, and what it would have taken must not count again. */
        cache->expected = 0;
        cache->live = min_u64(cache->live, size_by_driver(cache));
        refresh(cache);
    }
    pthread_mutex_unlock(&all.lock);
}

/* ---- All of them ---- */

/* Returns the bytes that `trimmed`, which may be NULL, has got back. */
static uint64_t refresh_all(const struct account *trimmed)
{
    uint64_t freed = 0;

    if (!is_counting() || !all.is_in_use)
        return 0;
    pthread_mutex_lock(&all.lock);
    if (!all.is_exiting) {
        for_each_cache(cache) {
            if (trimmed && cache->account == trimmed && cache->kind == CACHE_OF_POOL && cache->counted > cache->live) {
                trim_pool(cache, 0);
                freed += excess(cache->counted, size_by_driver(cache));
            } else if (cache->kind == CACHE_OF_POOL && cache->refused > 0) {
                trim_pool(cache, cache->counted);
            }
            refresh(cache);
        }
    }
    pthread_mutex_unlock(&all.lock);
    return freed;
}

void caches_refresh(void)
{
    refresh_all(NULL);
}

bool caches_trim(struct account *account)
{
    return refresh_all(account) > 0;
}

uint64_t caches_poll(uint64_t now)
{
    if (!all.is_in_use)
        return NEVER;
    pthread_mutex_lock(&all.lock);
    bool has_any = !list_is_empty(&all.caches) && !all.is_exiting;
    pthread_mutex_unlock(&all.lock);
    if (has_any && now >= all.poll_at) {
        caches_refresh();
        all.poll_at = now + POLL_NS;
    }
    return has_any ? all.poll_at : NEVER;
}
