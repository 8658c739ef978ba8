#include "client/lib/pool/share.h"

#include <stdlib.h>

#include "client/lib/notes.h"
#include "client/lib/pool/allocator.h"

/* One reply then makes room for this many shares that need none. */
enum {
    COLLECT_BATCH = PROTOCOL_FREE_SHARES / 4
};

struct share {
    struct map_link link;
    uint64_t id;
    uint64_t run;
    gpupool_ticket ticket;
    struct shelf *shelf;
    uint64_t lease;
    uint64_t address;
    uint64_t size;
    struct parked *parked; /* once freed, unless the order of its arena's stream is enough */
};

void shares_init(struct shares *shares)
{
    pthread_mutex_init(&shares->making, NULL);
    pthread_mutex_init(&shares->lock, NULL);
}

void shares_deinit(struct shares *shares)
{
    map_clear(&shares->by_address);
    map_clear(&shares->by_id);
    pthread_mutex_destroy(&shares->making);
    pthread_mutex_destroy(&shares->lock);
}

int shares_check_run(gpupool *pool, uint64_t run, struct error *err)
{
    if (rpc_session(pool).run == run)
        return 0;
    /* If no daemon is there at all, that is the better reason. */
    int rc = rpc_ping(pool, err);
    if (rc != 0)
        return rc;
    return error_set(err, GPUPOOL_E_NOT_FOUND,
                     "the daemon has restarted since this memory was leased, so it cannot be shared; copy it into a "
                     "new allocation, and share that");
}

/* Whether a share is sure to be accepted, so that it needs no reply. */
static bool has_free_share(struct allocator *allocator, bool may_collect)
{
    struct shares *shares = &allocator->shares;

    pthread_mutex_lock(&shares->lock);
    bool room = shares->by_address.count + shares->by_id.count < PROTOCOL_FREE_SHARES;
    bool worth_asking = shares->freed_since_collect >= COLLECT_BATCH;
    pthread_mutex_unlock(&shares->lock);
    return room || (may_collect && worth_asking && (shares_take_returns(allocator) || shares_collect(allocator)) &&
                    has_free_share(allocator, false));
}

static int announce(struct allocator *allocator, struct share *share, uint64_t offset, struct error *err)
{
    struct call call = {CALL_INIT, .once = true};
    Wire__Share body = WIRE__SHARE__INIT;
    gpupool *pool = allocator->pool;
    uint64_t session = rpc_session(pool).id;

    int rc = shares_check_run(pool, share->run, err);
    if (rc != 0)
        return rc;
    body.lease = share->lease;
    body.offset = offset;
    body.size = share->size;
    body.confirm = !has_free_share(allocator, true);
    call.request.body_case = WIRE__REQUEST__BODY_SHARE;
    call.request.share = &body;

    /* A ticket must not leave this process before its Share is where the daemon can read it. */
    bool sent = !body.confirm && rpc_post(pool, &call.request, share->run);
    if (!sent)
        rc = body.confirm ? rpc_call(pool, &call, err) : rpc_ping(pool, err);
    if (!sent && rc == 0) {
        call_end(&call);
        rc = shares_check_run(pool, share->run, err);
    }
    if (rc != 0) {
        rpc_release(pool, call.request.id, 0);
        return rc;
    }
    share->id = call.request.id;
    share->ticket = ticket_make(session, share->id);
    return 0;
}

static bool enter(struct allocator *allocator, struct share *share)
{
    struct place place;

    pthread_mutex_lock(&allocator->shares.lock);
    bool held = place_lock_start(&allocator->directory, share->address, RANGE_PLAIN, &place);
    if (held) {
        range_set_state(&place.range, RANGE_SHARED);
        place_unlock(&place);
        map_insert(&allocator->shares.by_address, &share->link, share->address);
    }
    pthread_mutex_unlock(&allocator->shares.lock);
    return held;
}

static int share_new(struct allocator *allocator, uint64_t address, gpupool_ticket *out, struct error *err)
{
    struct place place;

    if (!place_lock_start(&allocator->directory, address, RANGE_PLAIN, &place))
        return allocator_refuse_pointer(allocator, address, err);
    struct share fresh = {.run = place.lease->grant.run,
                          .shelf = place.arena->shelf,
                          .lease = place.lease->grant.id,
                          .address = address,
                          .size = place.range.size};
    uint64_t offset = address - place.lease->span.base;
    place_unlock(&place);

    struct share *share = malloc(sizeof(*share));
    if (!share)
        return error_no_heap(err);
    int rc = announce(allocator, &fresh, offset, err);
    *share = fresh;
    if (rc == 0 && !enter(allocator, share)) {
        rpc_release(allocator->pool, fresh.id, 0);
        rc = allocator_refuse_pointer(allocator, address, err);
    }
    if (rc != 0)
        free(share);
    else
        *out = fresh.ticket; // NOLINT(clang-analyzer-unix.Malloc): by_address holds the share, through its link
    return rc;
}

int shares_ticket(struct allocator *allocator, uint64_t address, gpupool_ticket *out, struct error *err)
{
    struct shares *shares = &allocator->shares;
    uint64_t run = 0;

    pthread_mutex_lock(&shares->making);
    pthread_mutex_lock(&shares->lock);
    struct share *known = map_get(&shares->by_address, address, struct share, link);
    if (known) {
        *out = known->ticket;
        run = known->run;
    }
    pthread_mutex_unlock(&shares->lock);
    int rc = known ? shares_check_run(allocator->pool, run, err) : share_new(allocator, address, out, err);
    pthread_mutex_unlock(&shares->making);
    return rc;
}

/* With the lock held. Nobody else holds the range, and the share is in no map. */
static void finish(struct share *share)
{
    if (share->parked)
        parked_submit(share->shelf, share->parked);
    else
        unpark_range(share->shelf, share->lease, share->address);
    free(share);
}

int shares_end(struct arena *arena, uint64_t address, struct order order, struct error *err)
{
    struct allocator *allocator = arena->shelf->allocator;
    struct shares *shares = &allocator->shares;
    struct parked *parked = NULL;
    struct place place;

    bool in_order = order.id == ORDER_DEFAULT && arena->stream == ORDER_DEFAULT;
    int rc = in_order ? 0 : parked_new(arena->shelf, order, &parked, err);
    if (rc != 0)
        return rc;

    pthread_mutex_lock(&shares->lock);
    struct share *share = map_get(&shares->by_address, address, struct share, link);
    if (!share || !place_lock_start(&allocator->directory, address, RANGE_SHARED, &place)) {
        pthread_mutex_unlock(&shares->lock);
        parked_discard(arena->shelf, parked);
        return allocator_refuse_pointer(allocator, address, err);
    }
    range_set_state(&place.range, RANGE_PARKED);
    bool lost = place.lease->span.closed;
    place_unlock(&place);

    if (parked) {
        parked->hold = share->lease;
        parked->address = address;
        parked->size = share->size;
    }
    share->parked = parked;
    map_remove(&shares->by_address, &share->link);
    if (lost) {
        finish(share);
    } else {
        map_insert(&shares->by_id, &share->link, share->id);
        shares->freed_since_collect++;
        rpc_release(allocator->pool, share->id, 0);
    }
    pthread_mutex_unlock(&shares->lock);
    return 0;
}

void shares_unshared(struct allocator *allocator, const Wire__Unshared *unshared)
{
    struct shares *shares = &allocator->shares;

    pthread_mutex_lock(&shares->lock);
    for (size_t i = 0; i < unshared->n_shares; i++) {
        struct share *share = map_get(&shares->by_id, unshared->shares[i], struct share, link);

        if (share) {
            map_remove(&shares->by_id, &share->link);
            finish(share);
        }
    }
    pthread_mutex_unlock(&shares->lock);
}

bool shares_take_returns(struct allocator *allocator)
{
    uint64_t ids[RETURNS_PER_PAGE];
    Wire__Unshared unshared = {.shares = ids, .n_shares = notes_take_returns(allocator->pool, ids)};

    shares_unshared(allocator, &unshared);
    return unshared.n_shares > 0;
}

bool shares_collect(struct allocator *allocator)
{
    struct call call = {CALL_INIT, .once = true, .expect = WIRE__REPLY__BODY_UNSHARED};
    Wire__Empty empty = WIRE__EMPTY__INIT;
    struct shares *shares = &allocator->shares;
    struct error ignored;

    pthread_mutex_lock(&shares->lock);
    bool any_out = shares->by_id.count > 0;
    shares->freed_since_collect = 0;
    pthread_mutex_unlock(&shares->lock);

    call.request.body_case = WIRE__REQUEST__BODY_COLLECT;
    call.request.collect = &empty;
    if (!any_out || rpc_call(allocator->pool, &call, &ignored) != 0)
        return false;
    shares_unshared(allocator, call.reply->unshared);
    bool any_came = call.reply->unshared->n_shares > 0;
    call_end(&call);
    return shares_take_returns(allocator) || any_came;
}

void shares_collect_all(struct allocator *allocator)
{
    while (shares_collect(allocator))
        continue;
    pthread_mutex_lock(&allocator->shares.lock);
    bool any_out = allocator->shares.by_id.count > 0;
    pthread_mutex_unlock(&allocator->shares.lock);
    if (any_out)
        allocator_await_keeper(allocator);
}

void shares_lose_run(struct allocator *allocator, uint64_t run)
{
    struct shares *shares = &allocator->shares;

    pthread_mutex_lock(&shares->lock);
    map_for_each(struct share, share, &shares->by_id, link) {
        if (share->run <= run) {
            map_remove(&shares->by_id, &share->link);
            finish(share);
        }
    }
    pthread_mutex_unlock(&shares->lock);
}

static void forget_in(struct map *map, struct shelf *shelf, bool release)
{
    map_for_each(struct share, share, map, link) {
        if (share->shelf != shelf)
            continue;
        if (release)
            rpc_release(shelf->allocator->pool, share->id, 0);
        map_remove(map, &share->link);
        parked_discard(shelf, share->parked);
        free(share);
    }
}

void shares_forget(struct shelf *shelf)
{
    struct shares *shares = &shelf->allocator->shares;

    pthread_mutex_lock(&shares->lock);
    forget_in(&shares->by_address, shelf, true);
    forget_in(&shares->by_id, shelf, false);
    pthread_mutex_unlock(&shares->lock);
}
