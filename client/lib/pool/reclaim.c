#include "client/lib/pool/reclaim.h"

#include "client/lib/pool/free.h"

/* A waiter repeats its recall every 50 ms for as long as it has its turn. */
#define YIELD_NS (200 * NS_PER_MS)

static bool needs_closing(const struct lease *lease)
{
    return lease->grant.mapping->kind == NODE_IPC;
}

struct allocator_usage allocator_measure(struct allocator *allocator)
{
    struct allocator_usage usage = {.awaits_children = allocator->children.count > 0};

    for_each_arena(arena, allocator) {
        usage.awaits_gpu |= timeline_has_waiters(&arena->timeline);
        spin_lock(&arena->lock);
        usage.leased_bytes += arena->leased_bytes;
        list_for_each(struct lease, lease, &arena->maybe_empty, empty_link) {
            if (!lease_is_empty(lease))
                continue;
            bool has_fence = lease->last_free <= arena->timeline.covered;
            usage.empty_bytes += lease_size(lease);
            usage.deferred_bytes += !has_fence || needs_closing(lease) ? lease_size(lease) : 0;
            usage.awaits_gpu |= has_fence && !lease_is_settled(arena, lease);
        }
        spin_unlock(&arena->lock);
    }
    return usage;
}

uint64_t allocator_free_bytes(struct allocator *allocator)
{
    uint64_t bytes = 0;

    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        list_for_each(struct lease, lease, &arena->leases, link) {
            uint64_t room = lease->span.size - lease->span.taken_bytes + lease->pending_bytes;

            /* A closed lease takes nothing, and a large one takes nothing small. */
            bytes += room >= lease->span.smallest ? room : 0;
        }
        spin_unlock(&arena->lock);
    }
    return bytes;
}

/* With the lock held. */
static struct span *find_gap(struct arena *arena, uint64_t size)
{
    return heap_search(&arena->heap, &(struct heap_search){.size = size, .looks = SIZE_MAX});
}

bool allocator_has_room(struct allocator *allocator, uint64_t size)
{
    bool found = false;

    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        found = found || find_gap(arena, size);
        spin_unlock(&arena->lock);
    }
    return found;
}

void allocator_detach(struct allocator *allocator, unsigned flags, bool (*choose)(struct lease *lease, void *arg),
                      void *arg, struct list *out)
{
    list_init(out);
    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        list_for_each_safe(struct lease, lease, &arena->maybe_empty, empty_link) {
            if (!lease_is_empty(lease) || !lease_is_settled(arena, lease) ||
                !reclaim_allows(flags, lease->used, needs_closing(lease)) || (choose && !choose(lease, arg)))
                continue;
            arena_remove(arena, lease);
            list_append(out, &lease->link);
            allocator->n_detached++;
        }
        spin_unlock(&arena->lock);
    }
}

void allocator_end_detached(struct allocator *allocator, struct list *leases)
{
    if (!list_is_empty(leases))
        grant_announce_end(allocator->pool, &container_of(leases->prev, struct lease, link)->grant);
    for (; !list_is_empty(leases); allocator->n_handed_back++)
        allocator_end_lease(allocator, list_pop(leases, struct lease, link), 0);
}

void allocator_hand_back(struct allocator *allocator, unsigned flags)
{
    struct list leases;

    allocator_detach(allocator, flags, NULL, NULL, &leases);
    allocator_end_detached(allocator, &leases);
}

void allocator_yield(struct allocator *allocator)
{
    uint64_t until = now_ns() + YIELD_NS;

    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        arena_prune(arena);
        list_for_each(struct lease, lease, &arena->leases, link) {
            lease->yields_until = until;
            if (lease_is_empty(lease))
                arena_yield(arena, lease);
        }
        spin_unlock(&arena->lock);
    }
}

void allocator_take_back_yielded(struct allocator *allocator)
{
    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        arena_take_back_yielded(arena);
        spin_unlock(&arena->lock);
    }
}

void allocator_prune(struct allocator *allocator)
{
    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        arena_prune(arena);
        spin_unlock(&arena->lock);
    }
}

bool allocator_start_period(struct allocator *allocator)
{
    bool any = false;

    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        any |= !list_is_empty(&arena->maybe_empty);
        arena_prune(arena);
        list_for_each(struct lease, lease, &arena->maybe_empty, empty_link)
            lease->used = false;
        spin_unlock(&arena->lock);
    }
    return any;
}

/* The last free that stands between us and memory that we could use; 0 if there is none. */
static uint64_t last_obstacle(struct arena *arena, uint64_t size)
{
    spin_lock(&arena->lock);
    const struct span *with_gap = size > 0 ? find_gap(arena, size) : NULL;
    uint64_t last = with_gap ? lease_of(with_gap)->last_free : 0;
    spin_unlock(&arena->lock);
    return max_u64(last, arena_last_free_of_empties(arena));
}

int allocator_await_frees(struct allocator *allocator, uint64_t size, bool may_make_barrier, struct error *err)
{
    int rc = allocator_poll(allocator, err);

    /* Waiters first, as they free ranges in other arenas than their own. */
    for_each_arena(arena, allocator)
        if (rc == 0 && timeline_has_waiters(&arena->timeline))
            rc = timeline_wait(&arena->timeline, 0, NEVER, allocator->pool, err);
    for_each_arena(arena, allocator) {
        uint64_t last = rc == 0 ? last_obstacle(arena, size) : 0;

        if (last > arena->timeline.covered)
            rc = arena_fence_all(arena, may_make_barrier, err);
        if (rc == 0 && last > arena->timeline.passed)
            rc = timeline_wait(&arena->timeline, last, NEVER, allocator->pool, err);
    }
    return rc;
}

void allocator_close_leases(struct allocator *allocator, uint64_t generation, uint64_t hold)
{
    for_each_arena(arena, allocator) {
        spin_lock(&arena->lock);
        list_for_each(struct lease, lease, &arena->leases, link) {
            if (lease->grant.generation > generation && lease->grant.id != hold)
                continue;
            heap_close(&arena->heap, &lease->span);
            lease->has_yielded = false;
        }
        spin_unlock(&arena->lock);
    }
}

static uint64_t primary_id(struct gpu *gpu, const struct order *order)
{
    for (unsigned i = 0; order && i < order->n_streams; i++)
        if (order->streams[i].context.gpu == gpu && order->streams[i].context.primary)
            return order->streams[i].context.id;
    return gpu->ops->primary_id(gpu);
}

bool allocator_notice_reset(struct allocator *allocator, const struct order *order)
{
    uint64_t known = allocator->primary_id;

    if (known == 0 || known == primary_id(allocator->gpu, order))
        return false;

    /* Others wait here, since the driver may give a new mapping the address of one that is still being forgotten. */
    pthread_mutex_lock(&allocator->reset_lock);
    if (allocator->primary_id == known) {
        allocator->pool->allocators->tickets->forget(allocator);
        allocator_end_leases(allocator, 0);
        allocator->primary_id = 0;
    }
    pthread_mutex_unlock(&allocator->reset_lock);
    return true;
}

void allocator_note_mapping(struct allocator *allocator, const struct mapping *mapping)
{
    bool ends_at_reset = mapping->kind == NODE_IPC || !allocator->pool->sees_resets;

    if (allocator->gpu && !allocator->for_created_contexts && ends_at_reset && allocator->primary_id == 0)
        allocator->primary_id = primary_id(allocator->gpu, NULL);
}
