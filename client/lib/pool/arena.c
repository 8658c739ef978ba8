#include "client/lib/pool/arena.h"

#include <stdlib.h>

struct arena *arena_new(struct allocator *allocator, uint64_t order, bool on_host)
{
    struct arena *arena = aligned_alloc(_Alignof(struct arena), sizeof(*arena));

    if (!arena)
        return NULL;
    *arena = (struct arena){.order = order, .on_host = on_host, .allocator = allocator};
    heap_init(&arena->heap);
    list_init(&arena->leases);
    list_init(&arena->maybe_empty);
    timeline_init(&arena->timeline);
    return arena;
}

void arena_free(struct arena *arena)
{
    timeline_deinit(&arena->timeline);
    free(arena);
}

bool arena_reassign(struct arena *arena, uint64_t order)
{
    struct error ignored;

    timeline_poll(&arena->timeline, &ignored);
    spin_lock(&arena->lock);
    bool settled = arena->n_frees <= arena->timeline.passed && arena->timeline.n_fences == 0;
    if (settled)
        arena->order = order;
    spin_unlock(&arena->lock);
    return settled;
}

uint64_t arena_last_free_of_empties(struct arena *arena)
{
    uint64_t last = 0;

    spin_lock(&arena->lock);
    list_for_each(struct lease, lease, &arena->maybe_empty, empty_link)
        last = lease_is_empty(lease) ? max_u64(last, lease->last_free) : last;
    spin_unlock(&arena->lock);
    return last;
}

void arena_add(struct arena *arena, struct lease *lease)
{
    heap_add(&arena->heap, &lease->span);
    list_append(&arena->leases, &lease->link);
    arena->leased_bytes += lease_size(lease);
    lease->arena = arena;
}

static void unlist(struct lease *lease)
{
    list_remove(&lease->empty_link);
    lease->listed = false;
}

static void take_out(struct arena *arena, struct lease *lease)
{
    unlist(lease);
    arena->leased_bytes -= lease_size(lease);
    list_remove(&lease->link);
    heap_remove(&arena->heap, &lease->span);
}

void arena_remove(struct arena *arena, struct lease *lease)
{
    lease->arena = NULL;
    take_out(arena, lease);
}

/* Other threads may be freeing in the lease, so it is in one arena or the other at every moment. */
void arena_move(struct arena *from, struct arena *to, struct lease *lease)
{
    lease->last_free = lease_is_settled(from, lease) ? 0 : ++to->n_frees;
    take_out(from, lease);
    arena_add(to, lease);
}

void arena_yield(struct arena *arena, struct lease *lease)
{
    if (now_ns() < lease->yields_until && !span_is_closed(&lease->span)) {
        lease->has_yielded = true;
        arena->has_yielded = true;
        lease->open_smallest = lease->span.smallest;
        heap_close(&arena->heap, &lease->span);
    }
    lease->yields_until = 0;
}

void arena_take_back_yielded(struct arena *arena)
{
    arena->has_yielded = false;
    list_for_each(struct lease, lease, &arena->maybe_empty, empty_link) {
        if (lease->has_yielded)
            heap_reopen(&arena->heap, &lease->span, lease->open_smallest);
        lease->has_yielded = false;
    }
}

void arena_prune(struct arena *arena)
{
    list_for_each_safe(struct lease, lease, &arena->maybe_empty, empty_link)
        if (!lease_is_empty(lease))
            unlist(lease);
}

/* Locks the lease's arena, if the lease has the address. */
static bool lock_if_inside(struct lease *lease, uint64_t address, struct locked_range *out)
{
    for (struct arena *arena; lease && (arena = lease->arena); spin_unlock(&arena->lock)) {
        spin_lock(&arena->lock);
        if (lease->arena != arena)
            continue;
        *out = (struct locked_range){.arena = arena, .lease = lease};
        if (address - lease->span.base < lease->span.size)
            return true;
        lease = NULL;
    }
    return false;
}

bool lease_lock(struct directory *directory, uint64_t address, struct locked_range *out)
{
    /* No driver promises to align a mapping, and the end of one that is not lies in a granule of another's. */
    return lock_if_inside(directory_peek(directory, address), address, out) ||
           lock_if_inside(directory_peek(directory, address - (UINT64_C(1) << GRANULE_BITS)), address, out);
}

bool range_lock(struct directory *directory, uint64_t address, struct locked_range *out)
{
    if (!lease_lock(directory, address, out))
        return false;
    if (span_find(&out->lease->span, address, &out->range))
        return true;
    range_unlock(out);
    return false;
}

bool range_lock_start(struct directory *directory, uint64_t address, enum range_state state, struct locked_range *out)
{
    if (!range_lock(directory, address, out))
        return false;
    if (out->range.address == address && out->range.state == state)
        return true;
    range_unlock(out);
    return false;
}
