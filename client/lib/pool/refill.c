/* An arena has no room. The remedies come in order of cost, and growing the pool comes last but for waiting. */
#include <stdlib.h>

#include "client/lib/pool/allocator.h"
#include "client/lib/pool/policy.h"

enum {
    MAX_LOANS = 64, /* a loan is slow, so an arena that keeps needing them gets a lease of its own */
    MAX_ATTEMPTS = 64,
    SETTLE_LOOKS = 100,
    TRANSIT_LOOKS = 10000, /* mapping a node can take as long as making a CUDA context */
};

struct need {
    struct shelf *shelf;
    uint64_t stream;
    uint64_t size;
    uint64_t address; /* once it has been met */
    bool unsafe;      /* another stream may still be working there */
};

/* Locks the arena that this thread allocates from on the stream. NULL if malloc fails. */
static struct arena *lock_own_arena(const struct need *need)
{
    for (;;) {
        struct arena *arena = shelf_arena(need->shelf, need->stream);

        if (!arena)
            return NULL;
        spin_lock(&arena->lock);
        if (arena->stream == need->stream)
            return arena;
        spin_unlock(&arena->lock);
    }
}

static bool carve_own(struct need *need)
{
    struct arena *arena = lock_own_arena(need);

    if (!arena)
        return false;
    need->address = heap_alloc_thoroughly(&arena->heap, need->size).address;
    spin_unlock(&arena->lock);
    return need->address != 0;
}

/*
 * Takes an empty lease, which meets the need unless its daemon has just gone. `unsettled`: the need's own stream may
 * still be working in it.
 */
static int adopt(struct need *need, struct lease *lease, bool unsettled, struct error *err)
{
    struct allocator *allocator = need->shelf->allocator;
    struct arena *arena = lock_own_arena(need);
    bool added = arena && heap_reserve(&arena->heap);
    bool closed = false;

    if (added) {
        arena_add(arena, lease);
        if (unsettled)
            arena->freed_in = lease->emptied_in = need->shelf->epoch;
        closed = lease->span.closed;
        need->address = heap_alloc_thoroughly(&arena->heap, need->size).address;
    }
    if (arena)
        spin_unlock(&arena->lock);
    if (!added) {
        struct list leases;

        list_init(&leases);
        list_append(&leases, &lease->link);
        uint64_t epoch;
        bool at_rest = !unsettled || shelf_sync(need->shelf, &epoch, err) == 0;
        shelf_end_leases(need->shelf, &leases, at_rest ? 0 : RELEASE_TAINTED);
    }
    allocator_remind(allocator, &allocator->sweeping);
    return need->address || closed ? 0 : error_no_heap(err);
}

/* With the arena locked: the frees up to this epoch are no danger to the stream. */
static uint64_t safe_epoch(const struct arena *arena, uint64_t stream)
{
    return arena->stream == stream ? NEVER : arena->settled_epoch;
}

static bool adopt_from_others(struct need *need, const struct arena *own)
{
    struct error ignored;

    shelf_for_each_arena(arena, need->shelf) {
        if (arena == own)
            continue;
        if (arena->stream != need->stream)
            arena_settle(arena);
        spin_lock(&arena->lock);
        /* Only the default stream's fence can be recorded anew for the arena that gets the lease. */
        uint64_t epoch = need->stream == ORDER_DEFAULT ? safe_epoch(arena, ORDER_DEFAULT) : arena->settled_epoch;
        struct lease *lease = arena_find_empty(arena, need->size, epoch);
        bool unsettled = lease && need->shelf->gpu && lease->emptied_in > arena->settled_epoch;
        if (lease)
            arena_remove(arena, lease);
        spin_unlock(&arena->lock);
        if (lease && adopt(need, lease, unsettled, &ignored) == 0 && need->address)
            return true;
    }
    return false;
}

static bool borrow_from_others(struct need *need, const struct arena *own)
{
    shelf_for_each_arena(arena, need->shelf) {
        spin_lock(&arena->lock);
        if (arena != own && arena->freed_in <= safe_epoch(arena, need->stream))
            need->address = heap_alloc_thoroughly(&arena->heap, need->size).address;
        spin_unlock(&arena->lock);
        if (need->address)
            return true;
    }
    return false;
}

/* Looks at all that this context has leased, and waits for nothing but one reply of the daemon's. */
static bool find_room(struct need *need)
{
    struct shelf *shelf = need->shelf;

    if (carve_own(need))
        return true;
    if (shares_take_returns(shelf->allocator) && carve_own(need))
        return true;
    if (shares_collect(shelf->allocator) && carve_own(need))
        return true;
    need->address = parking_reuse(shelf, need->stream, need->size);
    if (need->address || (parking_collect(shelf, 0) && carve_own(need)))
        return true;

    struct arena *own = shelf_arena(shelf, need->stream);
    return own && (adopt_from_others(need, own) || (own->loans++ < MAX_LOANS && borrow_from_others(need, own)));
}

/* Carves from any arena, whoever may still be working there. Makes no driver call. */
static bool seize(void *arg)
{
    struct need *need = arg;

    shelf_for_each_arena(arena, need->shelf) {
        if (need->address)
            break;
        spin_lock(&arena->lock);
        need->address = heap_alloc_thoroughly(&arena->heap, need->size).address;
        need->unsafe = need->address && arena->freed_in > safe_epoch(arena, need->stream);
        spin_unlock(&arena->lock);
    }
    return need->address != 0;
}

/* Waits until no stream can be using what was seized, or else gives it back. */
static int make_safe(struct need *need, struct error *err)
{
    struct place place;
    uint64_t epoch;

    int rc = need->unsafe ? shelf_sync(need->shelf, &epoch, err) : 0;
    if (rc != 0 && place_lock(&need->shelf->allocator->directory, need->address, &place))
        place_free(&place);
    if (rc != 0)
        need->address = 0;
    return rc;
}

/* Whether the streams that we know of get past their frees in a moment. */
static bool settles_soon(struct shelf *shelf)
{
    int looks = 0;

    shelf_for_each_arena(arena, shelf) {
        while (!arena_settle(arena)) {
            if (++looks == SETTLE_LOOKS)
                return false;
            nap();
        }
    }
    return true;
}

/* Unmaps the leases that were empty by the epoch, and lists them in the wish. */
static void trade_in(struct shelf *shelf, uint64_t epoch, unsigned flags, struct lease_wish *wish)
{
    struct list leases;
    size_t count = 0;

    shelf_detach(shelf, lease_was_empty_by, epoch, &leases);
    list_for_each(struct lease, lease, &leases, link)
        count++;
    wish->replaces = count > 0 ? malloc(count * sizeof(*wish->replaces)) : NULL;

    while (!list_is_empty(&leases)) {
        struct lease *lease = list_pop(&leases, struct lease, link);
        unsigned taint = flags | (lease->tainted ? RELEASE_TAINTED : 0);

        struct grant grant = lease_free(&shelf->allocator->directory, lease);
        taint |= mapping_put(grant.mapping);
        if (taint || !wish->replaces)
            rpc_release(shelf->allocator->pool, grant.id, taint);
        /* One that has ended already still makes the daemon finish its frees before it grows. */
        if (wish->replaces)
            wish->replaces[wish->n_replaces++] = grant.id;
    }
}

static int take_lease(struct need *need, struct lease_wish *wish, struct error *err)
{
    struct shelf *shelf = need->shelf;
    struct allocator *allocator = shelf->allocator;
    struct lease *lease;
    struct grant grant;

    int rc = grant_lease(allocator->pool, shelf->device, wish, &grant, err);
    shelf->moves += wish->n_replaces;
    free(wish->replaces);
    if (rc != 0)
        return rc;

    shelf->context = grant.mapping->view.context;
    rc = lease_new(&allocator->directory, &grant, &lease, err);
    if (rc != 0) {
        grant_end(allocator->pool, &grant, 0);
        return rc;
    }
    return adopt(need, lease, false, err);
}

static int grow(struct need *need, struct error *err)
{
    struct shelf *shelf = need->shelf;
    struct shelf_usage usage = shelf_measure(shelf, NEVER);
    struct lease_wish wish = {.min_size = need->size, .no_wait = true};

    /*
     * A wait for the whole context would spoil a graph capture that we cannot see, and is too much for a mere saving.
     * Without one, a GPU's node may not be lent again.
     */
    if (policy_should_trade(usage.leased_bytes, usage.empty_bytes)) {
        uint64_t epoch = shelf_end_epoch(shelf);

        if (settles_soon(shelf))
            trade_in(shelf, epoch, shelf->gpu ? RELEASE_TAINTED : 0, &wish);
    }
    wish.size = policy_merged_size(need->size, usage.leased_bytes, wish.n_replaces > 0 ? usage.empty_bytes : 0);
    return take_lease(need, &wish, err);
}

static bool is_refusal(int rc)
{
    return rc == GPUPOOL_E_NO_MEMORY || rc == GPUPOOL_E_QUOTA || rc == GPUPOOL_E_TIMEOUT || rc == GPUPOOL_E_LIMIT;
}

/*
 * The daemon has refused, with *err. What is left is the memory that this process's own GPU work still holds up, and
 * then to ask for no more than is needed, and to wait.
 */
static int insist(struct need *need, int refusal, struct error *err)
{
    struct shelf *shelf = need->shelf;
    struct arena *own = shelf_arena(shelf, need->stream);
    /* Room may also come back inside a lease, which the daemon cannot know. */
    struct lease_wish wish = {.min_size = need->size, .size = need->size, .is_moot = seize, .arg = need};
    struct error ignored;
    uint64_t epoch;

    if (own)
        own->loans = 0;
    shares_collect_all(shelf->allocator);
    if (shelf->parking.n_parked > 0)
        shelf_sync(shelf, &epoch, &ignored);
    if (seize(need))
        return make_safe(need, err);

    if (shelf_measure(shelf, NEVER).empty_bytes > 0 && shelf_sync(shelf, &epoch, &ignored) == 0)
        trade_in(shelf, epoch, 0, &wish);
    else if (shelf->allocator->pool->options.alloc_timeout_ms == 0)
        return refusal;
    int rc = take_lease(need, &wish, err);
    return need->address || (is_refusal(rc) && seize(need)) ? make_safe(need, err) : rc;
}

static int try_everything(struct need *need, struct error *err)
{
    struct shelf *shelf = need->shelf;
    struct error ignored;
    uint64_t epoch;

    if (find_room(need))
        return 0;
    if (policy_should_wait(parking_unfenced_bytes(&shelf->parking)) && shelf_sync(shelf, &epoch, &ignored) == 0 &&
        find_room(need))
        return 0;
    int rc = grow(need, err);
    return is_refusal(rc) ? insist(need, rc, err) : rc;
}

/* A lease with room may have been in another thread's hands. A request that has waited would have seen it since. */
static bool missed_a_lease(struct shelf *shelf, unsigned moves)
{
    if (shelf->allocator->pool->options.alloc_timeout_ms != 0)
        return false;
    for (int looks = 0; shelf->in_transit > 0 && shelf->moves == moves && looks < TRANSIT_LOOKS; looks++)
        nap();
    return shelf->moves != moves;
}

int refill(struct shelf *shelf, uint64_t stream, uint64_t size, uint64_t *out, struct error *err)
{
    struct need need = {.shelf = shelf, .stream = stream, .size = size};

    shelf_notice_reset(shelf);
    for (int attempt = 1; !need.address; attempt++) {
        unsigned moves = shelf->moves;

        shelf->in_transit++;
        int rc = try_everything(&need, err);
        shelf->in_transit--;
        if (rc != 0 && !(is_refusal(rc) && attempt < MAX_ATTEMPTS && missed_a_lease(shelf, moves)))
            return rc;
    }
    *out = need.address;
    return 0;
}
