#include "client/lib/pool/free.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/fence/deferral.h"

struct pending_free {
    struct waiter waiter;
    atomic_uint n_holds;
    gpupool *pool;
    struct allocator *allocator;
    uint64_t lease; /* its grant's id: after a reset, another lease may have the address */
    uint64_t address;
    uint32_t stamp;
    struct arena *to_fence; /* see needs_fence() */
};

/*
 * A free on the default stream records no fence, which makes it many times cheaper. But the background thread cannot
 * record one later, as it could spoil a capture that begins at that moment. So the free that leaves nothing live in a
 * lease records it, and the lease can then go back without a further call.
 */
static bool needs_fence(const struct arena *arena, const struct lease *lease)
{
    return lease->last_free > arena->timeline.covered && (arena->order != ORDER_DEFAULT || arena_lacks_fence(arena) ||
                                                          lease->span.taken_bytes == lease->pending_bytes);
}

bool barrier_covers(const struct allocator *allocator)
{
    return !allocator->for_created_contexts || barrier_covers_created_context(allocator->gpu);
}

static uint64_t count_frees(struct arena *arena)
{
    spin_lock(&arena->lock);
    uint64_t n_frees = arena->n_frees;
    spin_unlock(&arena->lock);
    return n_frees;
}

int arena_fence_all(struct arena *arena, bool may_make_barrier, struct error *err)
{
    bool by_default = arena->order == ORDER_DEFAULT;
    uint64_t covers = by_default ? count_frees(arena) : arena->unrecorded;
    struct order order;

    if (covers <= arena->timeline.covered || (!by_default && !(may_make_barrier && barrier_covers(arena->allocator))))
        return 0;
    if (by_default) {
        int rc = order_of_primary(arena->allocator->gpu, &order, err);
        return rc != 0 ? rc : timeline_record(&arena->timeline, &order, covers, NULL, err);
    }
    int rc = barrier_check_capture(err);
    if (rc == 0)
        rc = barrier_wait_anew(err);
    if (rc == 0)
        timeline_pass(&arena->timeline, covers);
    return rc;
}

/* If the fence cannot be recorded the free stands all the same, and its lease waits for a later call. */
static void free_in_arena(struct locked_range *locked, const struct order *order)
{
    struct arena *arena = locked->arena;
    struct lease *lease = locked->lease;
    struct error ignored;

    heap_free(&arena->heap, &locked->range);
    lease->used = true;
    if (order->n_streams > 0)
        lease->last_free = ++arena->n_frees;
    uint64_t covers = order->n_streams > 0 && needs_fence(arena, lease) ? lease->last_free : 0;
    range_unlock_after_free(arena->allocator->pool, arena, lease);

    if (covers == 0 || timeline_record(&arena->timeline, order, covers, NULL, &ignored) == 0)
        return;
    for (uint64_t seen = 0; seen < covers && !atomic_compare_exchange_weak(&arena->unrecorded, &seen, covers);)
        continue;
}

int range_free(struct locked_range *locked, const struct order *order, struct error *err)
{
    bool in_order = order->id == ORDER_NONE || (order->id == locked->arena->order && order->is_one_stream);

    if (locked->arena->on_host ? locked->range.stamp >= children_safe_stamp() : in_order) {
        free_in_arena(locked, order);
        return 0;
    }
    struct pending_free *pending = pending_free_new(locked, false);
    if (!pending)
        return error_no_heap(err);
    pending_free_start(pending, order);
    return 0; // NOLINT(clang-analyzer-unix.Malloc): a queue holds it, through its waiter
}

void pending_free_release(struct pending_free *pending)
{
    struct locked_range locked;

    if (--pending->n_holds > 0)
        return;
    if (range_lock_start(&pending->pool->allocators->directory, pending->address, RANGE_PENDING, &locked)) {
        if (locked.lease->grant.id == pending->lease) {
            locked.lease->pending_bytes -= pending->waiter.size;
            heap_free(&locked.arena->heap, &locked.range);
        }
        range_unlock_after_free(pending->pool, locked.arena, locked.lease);
    }
    free(pending);
}

static void on_passed(struct waiter *waiter)
{
    pending_free_release(container_of(waiter, struct pending_free, waiter));
}

struct pending_free *pending_free_new(struct locked_range *locked, bool shared)
{
    struct pending_free *pending = malloc(sizeof(*pending));
    struct allocator *allocator = locked->arena->allocator;
    struct lease *lease = locked->lease;

    if (pending) {
        *pending = (struct pending_free){
            .waiter = {.done = on_passed, .device = allocator->device, .size = heap_rounded(locked->range.size)},
            .n_holds = 1 + shared,
            .pool = allocator->pool,
            .allocator = allocator,
            .lease = lease->grant.id,
            .address = locked->range.address,
            .stamp = locked->range.stamp};
        range_set_state(&locked->range, RANGE_PENDING);
        lease->pending_bytes += pending->waiter.size;
        lease->used = true;
        if (locked->arena->order == ORDER_DEFAULT && needs_fence(locked->arena, lease))
            pending->to_fence = locked->arena;
    }
    range_unlock(locked);
    return pending;
}

void pending_free_start(struct pending_free *pending, const struct order *order)
{
    struct error ignored;

    /* A finaliser touches no stream. */
    if (pending->to_fence && order->id != ORDER_ALL)
        arena_fence_all(pending->to_fence, false, &ignored);
    allocator_after(pending->allocator, order, pending->stamp, &pending->waiter);
}

void allocator_after(struct allocator *allocator, const struct order *order, uint32_t stamp, struct waiter *waiter)
{
    gpupool *pool = allocator->pool;
    struct error ignored;

    if (!allocator->gpu) {
        child_queue_add(&allocator->children, waiter, stamp);
    } else if (order->id == ORDER_NONE) {
        waiter->done(waiter);
    } else {
        struct arena *arena = order->id == ORDER_ALL ? NULL : allocator_arena(allocator, order->id);

        waiter->in_created_context = allocator->for_created_contexts;
        if (!arena || timeline_record(&arena->timeline, order, 0, waiter, &ignored) != 0)
            deferrals_add(pool, waiter);
    }
    session_note_unused(pool);
}

int allocator_poll(struct allocator *allocator, struct error *err)
{
    int rc = 0;

    if (!allocator->gpu)
        child_queue_poll(&allocator->children);
    for_each_arena(arena, allocator) {
        int failure = timeline_poll(&arena->timeline, err);

        rc = failure != 0 ? failure : rc;
    }
    return rc;
}
