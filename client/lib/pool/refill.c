/*
 * The remedies come in order of cost:
 *
 *   1. room in the caller's arena, once the frees that need wait no longer are done;
 *   2. a settled lease of another arena, and shared ranges that the daemon has not told of yet;
 *   3. a new lease, for which empty ones may be traded in;
 *   4. if the daemon refuses: waiting for this process's own GPU work, and giving up every empty lease;
 *   5. with alloc_timeout_ms, a place in the daemon's line.
 */
#include "client/lib/pool/refill.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/fence/deferral.h"
#include "client/lib/pool/free.h"
#include "client/lib/pool/policy.h"
#include "client/lib/pool/reclaim.h"

enum {
    QUICK_LOOKS = 64, /* at gaps, where growing is an option; else many useless gaps would make every refill slow */
    MAX_MOVES = 64,   /* a move is slow, so an arena that keeps needing them for small ranges gets a lease of its own */
};

#define TRADE_PATIENCE_NS (20 * NS_PER_MS)
#define MUCH_DEFERRED (256 * MIB)

/* ---- Room in the leases that we have. These run under the refill lock. ---- */

/* NULL if malloc fails. */
static struct arena *lock_own_arena(const struct refill *request)
{
    for (;;) {
        struct arena *arena = allocator_arena(request->allocator, request->order);

        if (!arena)
            return NULL;
        spin_lock(&arena->lock);
        if (arena->order == request->order)
            return arena;
        spin_unlock(&arena->lock);
    }
}

/* The lease is in the locked arena, and has room. Unlocks it. */
static int carve_in(struct refill *request, struct arena *arena, struct lease *lease, struct error *err)
{
    bool closed = span_is_closed(&lease->span);

    request->address = heap_alloc_in(&arena->heap, &lease->span, request->size, children_stamp());
    range_unlock_after_free(request->allocator->pool, arena, lease);
    return request->address || closed ? 0 : error_no_heap(err);
}

struct donor {
    const struct arena *arena;
    bool any_stream; /* both arenas are the default stream's, so its frees need not have been passed */
    bool only_empty;
};

static bool may_move(const struct span *span, const void *arg)
{
    const struct donor *donor = arg;
    const struct lease *lease = lease_of(span);

    return (donor->any_stream || lease_is_settled(donor->arena, lease)) &&
           (!donor->only_empty || lease_is_empty(lease));
}

/* With `own` locked. Only the holder of the refill lock takes two arenas' locks, so their order does not matter. */
static struct span *move_lease(struct refill *request, struct arena *own, size_t looks, bool only_empty)
{
    struct span *span = NULL;

    for_each_arena(arena, request->allocator) {
        if (arena == own)
            continue;
        spin_lock(&arena->lock);
        struct donor donor = {arena, arena->order == ORDER_DEFAULT && own->order == ORDER_DEFAULT, only_empty};
        span = heap_search(&arena->heap, &(struct heap_search){request->size, looks, may_move, &donor});
        if (span)
            arena_move(arena, own, lease_of(span));
        spin_unlock(&arena->lock);
        if (span)
            break;
    }
    own->n_moves += span != NULL;
    return span;
}

/* `may_grow`: a new lease is still an option. Success with no address means that there is no room. */
static int carve_anywhere(struct refill *request, bool may_grow, struct error *err)
{
    size_t looks = may_grow ? QUICK_LOOKS : SIZE_MAX;
    struct arena *own = lock_own_arena(request);

    if (!own)
        return error_no_heap(err);
    struct span *span = heap_search(&own->heap, &(struct heap_search){.size = request->size, .looks = looks});
    bool may_move_one = !may_grow || own->n_moves < MAX_MOVES || request->size >= HEAP_SMALL;
    /* An empty lease brings none of another stream's ranges along, whose frees would have to wait. */
    if (!span && may_move_one)
        span = move_lease(request, own, looks, true);
    if (!span && may_move_one)
        span = move_lease(request, own, looks, false);
    if (span)
        return carve_in(request, own, lease_of(span), err);
    spin_unlock(&own->lock);
    return 0;
}

static int find_room(struct refill *request, bool may_grow, struct error *err)
{
    gpupool *pool = request->allocator->pool;
    struct error ignored;
    int rc = 0;

    allocator_poll(request->allocator, &ignored);
    for (int ask = false; ask <= true && rc == 0 && !request->address; ask++) {
        rc = pool->allocators->tickets->collect(pool, ask, err);
        if (rc == 0)
            rc = carve_anywhere(request, may_grow, err);
    }
    return rc;
}

/* ---- New leases. These run under the refill lock too. ---- */

static bool is_fitted(const struct allocator *allocator, uint64_t lease_size)
{
    uint64_t above = allocator->fitted_above;

    return above != 0 && lease_size > above;
}

static int add_lease(struct refill *request, struct grant *grant, struct error *err)
{
    struct allocator *allocator = request->allocator;
    struct allocators *allocators = allocator->pool->allocators;
    /* A GPU whose smallest node is larger than usual must not let a small range keep more than that node. */
    uint64_t size = min_u64(grant->mapping->view.size, heap_largest_span(request->size));
    struct lease *lease;

    allocator_note_mapping(allocator, grant->mapping);
    int rc = lease_new(&allocators->directory, grant, size, &lease, err);
    if (rc != 0) {
        grant_end(allocator->pool, grant, 0);
        return rc;
    }
    struct arena *arena = lock_own_arena(request);
    if (!arena) {
        allocator_end_lease(allocator, lease, 0);
        return error_no_heap(err);
    }
    arena->n_moves = 0;
    span_keep_for(&lease->span, request->size);
    if (is_fitted(allocator, size))
        span_refuse_below(&lease->span, min_u64(policy_smallest_in_fitted(size), request->size));
    arena_add(arena, lease);
    /* Whoever sees a connection end sets lost_generation first, and then closes what it finds in each arena. */
    if (grant->generation <= allocators->lost_generation)
        heap_close(&arena->heap, &lease->span);
    return carve_in(request, arena, lease, err);
}

/* Unmaps the leases, and lists them in the request, so that their nodes go before the pool grows. */
static void trade_in(struct allocator *allocator, struct list *leases, struct lease_request *request)
{
    size_t count = 0;

    list_for_each(struct lease, lease, leases, link)
        count++;
    request->replaces = count > 0 ? malloc(count * sizeof(*request->replaces)) : NULL;

    while (!list_is_empty(leases)) {
        struct lease *lease = list_pop(leases, struct lease, link);
        unsigned taint = lease->tainted ? RELEASE_TAINTED : 0;

        struct grant grant = lease_free(&allocator->pool->allocators->directory, lease);
        taint |= mapping_put(grant.mapping);
        if (taint || !request->replaces)
            rpc_release(allocator->pool, grant.id, taint);
        /* One that has ended already still makes the daemon finish its frees before it grows. */
        if (request->replaces)
            request->replaces[request->n_replaces++] = grant.id;
    }
    allocator->n_handed_back += count;
}

/* The largest idle node that the daemon may lend, in place of making one of the preferred size. */
static uint64_t largest_node(const struct refill *request, uint64_t preferred)
{
    uint64_t largest = min_u64(2 * round_up(preferred, HEAP_SMALL_SPAN), heap_largest_span(request->size));

    if (!is_fitted(request->allocator, largest))
        return largest;
    return min_u64(largest, max_u64(request->allocator->fitted_above, policy_largest_fitted(request->size)));
}

static int lease_now(struct refill *request, struct lease_request *lease, struct error *err)
{
    struct allocator *allocator = request->allocator;
    struct grant grant;

    request->n_handed_back = allocator->n_handed_back;
    lease->min_size = request->size;
    lease->max_size = largest_node(request, lease->size);
    int rc = grant_lease(allocator->pool, allocator->device, lease, &grant, err);
    free(lease->replaces);
    return rc != 0 ? rc : add_lease(request, &grant, err);
}

static unsigned reclaim_flags(const struct refill *request, enum barrier_use needed)
{
    struct error ignored;

    return request->barrier >= needed && barrier_check_capture(&ignored) == 0 ? RECLAIM_MAY_CLOSE : 0;
}

/* Closing an IPC mapping waits inside the driver, and under the refill lock. */
static int await_closing(struct allocator *allocator, struct error *err)
{
    return allocator_measure(allocator).deferred_bytes > 0 ? barrier_await_ahead(err) : 0;
}

/* A fitted lease serves sizes that the new one will not, so it stays until it is idle or its room is needed. */
static bool is_worth_trading(struct lease *lease, void *shortage)
{
    return !is_fitted(lease->arena->allocator, lease_size(lease)) &&
           policy_should_trade(shortage, lease_size(lease), lease->passed_over);
}

static void await_empty_leases(struct allocator *allocator)
{
    uint64_t deadline = now_ns() + TRADE_PATIENCE_NS;
    struct error ignored;

    for_each_arena(arena, allocator)
        timeline_wait(&arena->timeline, arena_last_free_of_empties(arena), deadline, allocator->pool, &ignored);
}

static void note_passed_over(struct allocator *allocator, uint64_t bytes)
{
    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        arena_prune(arena);
        list_for_each(struct lease, lease, &arena->maybe_empty, empty_link)
            lease->passed_over += bytes;
        spin_unlock(&arena->lock);
    }
}

/* Beyond this, even a named stream closes IPC mappings, or a program that uses no other could pile them up for good. */
static bool is_mostly_deferred(const struct allocator_usage *usage)
{
    return usage->deferred_bytes >= MUCH_DEFERRED && 2 * usage->deferred_bytes > usage->leased_bytes;
}

static bool has_yielded(struct lease *lease, void *arg)
{
    (void)arg;
    return lease->has_yielded;
}

/*
 * The daemon lets a program go ahead that holds what a waiter needs, so leases that have yielded go back before it is
 * asked for more. A call may be unable to give one up soon, as during a capture, and then it uses that lease after all.
 */
static void settle_yielded(struct refill *request)
{
    struct allocator *allocator = request->allocator;
    bool any = false;
    struct list leases;

    for_each_arena(arena, allocator)
        any |= arena->has_yielded;
    if (!any)
        return;
    await_empty_leases(allocator);
    unsigned flags = allocator_measure(allocator).deferred_bytes > 0 ? reclaim_flags(request, BARRIER_WHEN_DUE) : 0;
    allocator_detach(allocator, flags, has_yielded, NULL, &leases);
    allocator_end_detached(allocator, &leases);
    allocator_take_back_yielded(allocator);
}

static int grow(struct refill *request, struct error *err)
{
    struct allocator *allocator = request->allocator;
    struct allocator_usage usage = allocator_measure(allocator);
    struct shortage shortage = {request->size, usage.leased_bytes, usage.empty_bytes};
    struct lease_request lease = {0};
    struct trade trade = {0};
    struct list traded;

    list_init(&traded);
    if (policy_may_trade(&shortage)) {
        await_empty_leases(allocator);
        /* A lease of another stream may have settled meanwhile. */
        int rc = usage.awaits_gpu ? carve_anywhere(request, true, err) : 0;
        if (rc != 0 || request->address)
            return rc;
        enum barrier_use needed = is_mostly_deferred(&usage) ? BARRIER_LAST_RESORT : BARRIER_WHEN_DUE;
        unsigned flags = usage.deferred_bytes > 0 ? reclaim_flags(request, needed) : 0;
        allocator_detach(allocator, flags, is_worth_trading, &shortage, &traded);
    }
    list_for_each(struct lease, empty, &traded, link)
        trade_add(&trade, &shortage, lease_size(empty));
    trade_in(allocator, &traded, &lease);
    lease.size = policy_lease_size(&shortage, &trade);
    if (is_fitted(allocator, lease.size))
        lease.size = round_up(request->size, HEAP_SMALL_SPAN);
    note_passed_over(allocator, lease.size);
    return lease_now(request, &lease, err);
}

static int find_or_grow(struct refill *request, struct error *err)
{
    pthread_mutex_lock(&request->allocator->refill_lock);
    settle_yielded(request);
    int rc = find_room(request, true, err);
    if (rc == 0 && !request->address)
        rc = grow(request, err);
    pthread_mutex_unlock(&request->allocator->refill_lock);
    return rc;
}

/* ---- After a refusal ---- */

static bool is_refusal(int rc)
{
    return rc == GPUPOOL_E_NO_MEMORY || rc == GPUPOOL_E_QUOTA || rc == GPUPOOL_E_TIMEOUT || rc == GPUPOOL_E_LIMIT;
}

/* Whether there is memory that only a call of the program's can give up. */
static bool has_deferred(struct allocator *allocator)
{
    gpupool *pool = allocator->pool;

    return allocator->gpu &&
           (deferrals_can_run(pool) || allocator->wanted || allocator_measure(allocator).deferred_bytes > 0);
}

/* Waits for whatever of this process's own work holds memory up. Fails only if it is interrupted. */
static int await_own_work(struct refill *request, bool may_make_barrier, struct error *err)
{
    struct allocator *allocator = request->allocator;
    gpupool *pool = allocator->pool;
    struct error failure;
    int rc = 0;

    if (may_make_barrier)
        rc = deferrals_can_run(pool) ? deferrals_run(pool, &failure) : await_closing(allocator, &failure);
    if (rc == GPUPOOL_E_INTERRUPTED ||
        allocator_await_frees(allocator, request->size, may_make_barrier, &failure) == GPUPOOL_E_INTERRUPTED)
        return error_set(err, GPUPOOL_E_INTERRUPTED, "%s", failure.text);
    return 0;
}

/*
 * Under the refill lock. Other threads hand back empty leases at any time, so one may have been in no arena when we
 * looked, and not yet with the daemon when it refused. The refusal stands only if none has left since the request.
 * That ends the loop too, as no lease can be added while we hold the lock.
 */
static int find_or_ask_again(struct refill *request, struct error *refusal, bool has_waited, struct error *err)
{
    struct allocator *allocator = request->allocator;

    for (;; has_waited = false) {
        struct lease_request lease = {.size = request->size};
        struct list traded;

        int rc = find_room(request, false, err);
        if (rc != 0 || request->address)
            return rc;
        bool needs_closing = allocator_measure(allocator).deferred_bytes > 0;
        unsigned flags = needs_closing ? reclaim_flags(request, BARRIER_LAST_RESORT) : 0;
        allocator_detach(allocator, flags, NULL, NULL, &traded);
        if (!has_waited && allocator->n_detached == request->n_handed_back) {
            *err = *refusal;
            return (int)refusal->status;
        }
        trade_in(allocator, &traded, &lease);
        rc = lease_now(request, &lease, err);
        if (!is_refusal(rc))
            return rc;
        *refusal = *err;
    }
}

/* The daemon has refused with *err, which stands unless there is something new to try. */
static int try_harder(struct refill *request, struct error *err)
{
    struct allocator *allocator = request->allocator;
    struct error refusal = *err;
    unsigned flags = has_deferred(allocator) ? reclaim_flags(request, BARRIER_LAST_RESORT) : 0;
    /* The wait may also end references to tickets, which frees memory that only the daemon can see. */
    bool has_waited = flags || allocator_measure(allocator).awaits_gpu;

    int rc = await_own_work(request, flags != 0, err);
    if (rc != 0)
        return rc;
    bool was_wanted = flags && atomic_exchange(&allocator->wanted, false);
    if (was_wanted)
        allocator->pool->allocators->tickets->hand_back(allocator, flags);
    pthread_mutex_lock(&allocator->refill_lock);
    rc = find_or_ask_again(request, &refusal, has_waited, err);
    if (was_wanted && request->address)
        allocator_hand_back(allocator, flags);
    pthread_mutex_unlock(&allocator->refill_lock);
    return rc;
}

struct line {
    const struct refill *request;
    bool left;
};

/* The daemon cannot know of a gap in our own leases, nor get at what only a call of ours can give up. */
static bool should_leave_line(void *arg)
{
    struct line *line = arg;
    struct allocator *allocator = line->request->allocator;

    line->left = allocator_has_room(allocator, line->request->size) ||
                 (has_deferred(allocator) && reclaim_flags(line->request, BARRIER_LAST_RESORT));
    return line->left;
}

/* Success with no address means that it is worth starting again. */
static int wait_in_line(struct refill *request, uint64_t began, uint64_t deadline, struct error *err)
{
    struct allocator *allocator = request->allocator;
    struct line line = {.request = request};
    struct lease_request lease = {.min_size = request->size,
                                  .max_size = largest_node(request, request->size),
                                  .timeout_ms =
                                      deadline == NEVER ? -1 : (int64_t)(excess(deadline, now_ns()) / NS_PER_MS + 1),
                                  .waited_ms = (now_ns() - began) / NS_PER_MS,
                                  .should_cancel = should_leave_line,
                                  .arg = &line};
    struct grant grant;

    int rc = grant_lease(allocator->pool, allocator->device, &lease, &grant, err);
    if (rc != 0 && line.left)
        return wait_is_interrupted(allocator->pool, err) ? GPUPOOL_E_INTERRUPTED : 0;
    if (rc != 0)
        return rc;
    pthread_mutex_lock(&allocator->refill_lock);
    rc = add_lease(request, &grant, err);
    pthread_mutex_unlock(&allocator->refill_lock);
    return rc;
}

int refill(struct refill *request, struct error *err)
{
    int timeout_ms = request->allocator->pool->options.alloc_timeout_ms;
    uint64_t began = 0, deadline = 0;
    int rc = 0;

    /* On every GPU, as a new mapping may get an address that another one had before its reset. */
    for_each_allocator(allocator, request->allocator->pool)
        if (request->allocator->gpu)
            allocator_notice_reset(allocator, NULL);

    /* It also goes round again if a lease's daemon went away before anything could be carved from it. */
    while (rc == 0 && !request->address) {
        rc = find_or_grow(request, err);
        if (is_refusal(rc))
            rc = try_harder(request, err);
        if (!is_refusal(rc) || timeout_ms == 0 || (deadline != 0 && now_ns() >= deadline))
            continue;
        began = began ? began : now_ns();
        deadline = deadline ? deadline : deadline_after(timeout_ms);
        rc = wait_in_line(request, began, deadline, err);
    }
    return rc;
}
