#include "client/lib/ticket/share.h"

#include <stdlib.h>

#include "client/lib/pool/free.h"
#include "client/lib/session/ticket_page.h"

struct shares {
    pthread_mutex_t making; /* one at a time, so that a range gets one ticket and the count of shares holds */
    pthread_mutex_t lock;   /* for the rest */
    struct map by_address;  /* those that their owner holds */
    struct map by_id;       /* those that it has freed */
};

struct share {
    struct map_link link;
    uint64_t id;
    uint64_t generation;
    gpupool_ticket ticket;
    struct allocator *allocator;
    struct pending_free *pending; /* once it has been freed */
};

int shares_new(gpupool *pool, struct error *err)
{
    struct shares *shares = pool->shares = calloc(1, sizeof(*shares));

    if (!shares)
        return error_no_heap(err);
    pthread_mutex_init(&shares->making, NULL);
    pthread_mutex_init(&shares->lock, NULL);
    return 0;
}

void shares_free(gpupool *pool)
{
    if (!pool->shares)
        return;
    map_clear(&pool->shares->by_address);
    map_clear(&pool->shares->by_id);
    free(pool->shares);
}

/* ---- Coming back ---- */

/* With the lock held. Nobody else holds the range. */
static void finish(struct shares *shares, struct share *share)
{
    map_remove(&shares->by_id, &share->link);
    pending_free_release(share->pending);
    free(share);
}

/* With the lock held, so that a thread which finds the page empty also finds the ranges free. Says if more wait. */
static bool take_returns(gpupool *pool)
{
    struct returns returns;

    ticket_page_take_returns(pool, &returns);
    for (size_t i = 0; i < returns.count; i++) {
        struct share *share = map_get(&pool->shares->by_id, returns.ids[i], struct share, link);

        if (share)
            finish(pool->shares, share);
    }
    return returns.has_more;
}

int shares_collect(gpupool *pool, bool ask, struct error *err)
{
    struct shares *shares = pool->shares;
    struct error failure;

    for (;; ask = false) {
        pthread_mutex_lock(&shares->lock);
        bool again = (take_returns(pool) || ask) && shares->by_id.count > 0;
        pthread_mutex_unlock(&shares->lock);

        int rc = again ? rpc_ping(pool, &failure) : 0;
        if (rc == GPUPOOL_E_INTERRUPTED)
            return error_set(err, GPUPOOL_E_INTERRUPTED, "%s", failure.text);
        if (!again || rc != 0)
            return 0;
    }
}

void shares_lose(gpupool *pool, uint64_t generation)
{
    struct shares *shares = pool->shares;

    pthread_mutex_lock(&shares->lock);
    map_for_each(struct share, share, &shares->by_id, link)
        if (share->generation <= generation)
            finish(shares, share);
    pthread_mutex_unlock(&shares->lock);
}

void shares_forget(struct allocator *allocator)
{
    struct shares *shares = allocator->pool->shares;

    pthread_mutex_lock(&shares->lock);
    map_for_each(struct share, share, &shares->by_address, link) {
        if (share->allocator != allocator)
            continue;
        rpc_release(allocator->pool, share->id, 0);
        map_remove(&shares->by_address, &share->link);
        free(share);
    }
    map_for_each(struct share, share, &shares->by_id, link)
        if (share->allocator == allocator)
            finish(shares, share);
    pthread_mutex_unlock(&shares->lock);
}

/* ---- Making and freeing ---- */

int shares_check_generation(gpupool *pool, uint64_t generation, struct error *err)
{
    if (rpc_session(pool).generation == generation)
        return 0;
    /* If no daemon is there at all, that is the better reason. */
    int rc = rpc_ping(pool, err);
    if (rc != 0)
        return rc;
    return error_set(err, GPUPOOL_E_NOT_FOUND,
                     "the daemon has restarted since this memory was leased, so it cannot be shared; copy it into a "
                     "new allocation, and share that");
}

/* Sets share->id. A share within the free count is sure to be accepted, so it needs no reply. */
static int announce(gpupool *pool, struct share *share, Wire__Share *body, struct error *err)
{
    struct call call = {CALL_INIT, .once = true};

    call.request.body_case = WIRE__REQUEST__BODY_SHARE;
    call.request.share = body;

    /* A ticket must not leave this process before its Share is where the daemon can read it. */
    uint64_t session = rpc_session(pool).id;
    bool sent = !body->confirm && rpc_post(pool, &call.request, share->generation);
    int rc = sent ? 0 : shares_check_generation(pool, share->generation, err);
    if (!sent && rc == 0)
        rc = body->confirm ? rpc_call(pool, &call, err) : rpc_ping(pool, err);
    if (!sent && rc == 0) {
        call_end(&call);
        rc = shares_check_generation(pool, share->generation, err);
    }
    if (rc != 0) {
        rpc_release(pool, call.request.id, 0);
        return rc;
    }
    share->id = call.request.id;
    share->ticket = ticket_make(session, share->id);
    return 0;
}

/* Fails if the program has freed the range meanwhile. */
static bool enter(gpupool *pool, struct share *share, uint64_t address)
{
    struct locked_range locked;

    pthread_mutex_lock(&pool->shares->lock);
    bool held = range_lock_start(&pool->allocators->directory, address, RANGE_PLAIN, &locked);
    if (held) {
        range_set_state(&locked.range, RANGE_SHARED);
        range_unlock(&locked);
        map_insert(&pool->shares->by_address, &share->link, address);
    }
    pthread_mutex_unlock(&pool->shares->lock);
    return held;
}

static int share_new(gpupool *pool, uint64_t address, bool confirm, gpupool_ticket *out, struct error *err)
{
    Wire__Share body = WIRE__SHARE__INIT;
    struct locked_range locked;

    if (!range_lock_start(&pool->allocators->directory, address, RANGE_PLAIN, &locked))
        return GPUPOOL_E_INVALID;
    struct share fresh = {.generation = locked.lease->grant.generation, .allocator = locked.arena->allocator};
    body.lease = locked.lease->grant.id;
    body.offset = address - locked.lease->span.base;
    body.size = locked.range.size;
    body.confirm = confirm;
    range_unlock(&locked);

    struct share *share = malloc(sizeof(*share));
    if (!share)
        return error_no_heap(err);
    int rc = announce(pool, &fresh, &body, err);
    *share = fresh;
    if (rc == 0 && !enter(pool, share, address)) {
        rpc_release(pool, fresh.id, 0);
        rc = GPUPOOL_E_INVALID;
    }
    if (rc != 0)
        free(share);
    else
        *out = fresh.ticket; // NOLINT(clang-analyzer-unix.Malloc): by_address holds the share, through its link
    return rc;
}

int shares_ticket(gpupool *pool, uint64_t address, gpupool_ticket *out, struct error *err)
{
    struct shares *shares = pool->shares;
    uint64_t generation = 0;

    pthread_mutex_lock(&shares->making);
    pthread_mutex_lock(&shares->lock);
    struct share *known = map_get(&shares->by_address, address, struct share, link);
    if (known) {
        *out = known->ticket;
        generation = known->generation;
    }
    if (shares->by_address.count + shares->by_id.count >= PROTOCOL_FREE_SHARES)
        take_returns(pool);
    bool confirm = shares->by_address.count + shares->by_id.count >= PROTOCOL_FREE_SHARES;
    pthread_mutex_unlock(&shares->lock);
    int rc = known ? shares_check_generation(pool, generation, err) : share_new(pool, address, confirm, out, err);
    pthread_mutex_unlock(&shares->making);
    return rc;
}

int shares_end(gpupool *pool, uint64_t address, const struct order *order, struct error *err)
{
    struct shares *shares = pool->shares;
    struct pending_free *pending = NULL;
    struct locked_range locked;
    int rc = GPUPOOL_E_INVALID;

    pthread_mutex_lock(&shares->lock);
    /* A program that hands on one buffer after another then finds the last one free, and needs no refill. */
    take_returns(pool);
    struct share *share = map_get(&shares->by_address, address, struct share, link);
    if (share && range_lock_start(&pool->allocators->directory, address, RANGE_SHARED, &locked)) {
        bool lost = span_is_closed(&locked.lease->span);

        pending = share->pending = pending_free_new(&locked, true);
        rc = pending ? 0 : error_no_heap(err);
        if (pending) {
            map_remove(&shares->by_address, &share->link);
            map_insert(&shares->by_id, &share->link, share->id);
            if (lost)
                finish(shares, share);
            else
                rpc_release(pool, share->id, 0);
        }
    }
    pthread_mutex_unlock(&shares->lock);
    if (pending)
        pending_free_start(pending, order);
    return rc;
}
