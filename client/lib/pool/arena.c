#include "client/lib/pool/arena.h"

#include <stdlib.h>

#include "client/lib/pool/allocator.h"

struct arena *arena_new(struct shelf *shelf, uint64_t stream)
{
    struct arena *arena = aligned_alloc(_Alignof(struct arena), sizeof(*arena));

    if (!arena)
        return NULL;
    *arena = (struct arena){.stream = stream, .shelf = shelf, .next = shelf->arenas};
    heap_init(&arena->heap);
    list_init(&arena->leases);
    pthread_mutex_init(&arena->fence_lock, NULL);
    while (!atomic_compare_exchange_weak(&shelf->arenas, &arena->next, arena))
        continue;
    return arena;
}

void arena_free(struct arena *arena)
{
    struct gpu *gpu = arena->shelf->gpu;

    if (gpu)
        gpu->ops->event_destroy(gpu, &arena->fence);
    pthread_mutex_destroy(&arena->fence_lock);
    heap_deinit(&arena->heap);
    free(arena);
}

void arena_add(struct arena *arena, struct lease *lease)
{
    heap_add(&arena->heap, &lease->span);
    /* Whoever ends a run sets lost_run first, and then closes what it finds in each arena. */
    if (lease->grant.run <= arena->shelf->allocator->lost_run)
        heap_close(&arena->heap, &lease->span);
    lease->emptied_in = 0;
    list_append(&arena->leases, &lease->link);
    arena->leased_bytes += lease->span.size;
    arena->loans = 0;
    lease->arena = arena;
    arena->shelf->moves++;
}

void arena_remove(struct arena *arena, struct lease *lease)
{
    lease->arena = NULL;
    arena->leased_bytes -= lease->span.size;
    list_remove(&lease->link);
    heap_remove(&arena->heap, &lease->span);
}

struct lease *arena_find_empty(struct arena *arena, uint64_t size, uint64_t epoch)
{
    struct lease *best = NULL;

    list_for_each(struct lease, lease, &arena->leases, link)
        if (lease_is_empty(lease) && !lease->span.closed && lease->emptied_in <= epoch && lease->span.size >= size &&
            (!best || lease->span.size < best->span.size))
            best = lease;
    return best;
}

static bool is_settled(struct arena *arena)
{
    spin_lock(&arena->lock);
    bool settled = arena->freed_in <= arena->settled_epoch;
    spin_unlock(&arena->lock);
    return settled;
}

/* Says whether the fence has been passed, and if so settles the epoch. */
static bool pass_fence(struct arena *arena, uint64_t epoch)
{
    struct gpu *gpu = arena->shelf->gpu;
    struct error ignored;
    bool done = false;

    if (epoch <= arena->settled_epoch)
        return true;
    if (gpu->ops->event_query(gpu, &arena->fence, &done, &ignored) == 0 && done)
        arena->settled_epoch = epoch;
    return done;
}

/* The default stream's frees record nothing, so its fence is recorded here. A pending one is left to finish. */
static void fence_default_stream(struct arena *arena)
{
    struct gpu *gpu = arena->shelf->gpu;
    struct error ignored;

    if (!pass_fence(arena, arena->fenced_epoch) || is_settled(arena) || capture_is_under_way(gpu))
        return;
    uint64_t epoch = shelf_end_epoch(arena->shelf);
    if (gpu->ops->event_record(gpu, &arena->fence, GPU_STREAM_LEGACY, &ignored) == 0) {
        arena->fenced_epoch = epoch;
        pass_fence(arena, epoch);
    }
}

bool arena_settle(struct arena *arena)
{
    if (!arena->shelf->gpu || is_settled(arena))
        return true;
    pthread_mutex_lock(&arena->fence_lock);
    if (arena->stream == ORDER_DEFAULT)
        fence_default_stream(arena);
    else
        pass_fence(arena, shelf_end_epoch(arena->shelf));
    pthread_mutex_unlock(&arena->fence_lock);
    return is_settled(arena);
}

bool arena_rebind(struct arena *arena, uint64_t stream)
{
    pthread_mutex_lock(&arena->fence_lock);
    spin_lock(&arena->lock);
    bool settled = arena->freed_in <= arena->settled_epoch;
    if (settled)
        arena->stream = stream;
    spin_unlock(&arena->lock);
    pthread_mutex_unlock(&arena->fence_lock);
    return settled;
}

static bool lock_in(struct lease *lease, uint64_t address, struct place *out)
{
    struct arena *arena = lease ? lease->arena : NULL;

    if (!arena)
        return false;
    spin_lock(&arena->lock);
    if (lease->arena == arena && span_find(&lease->span, address, &out->range)) {
        out->arena = arena;
        out->lease = lease;
        return true;
    }
    spin_unlock(&arena->lock);
    return false;
}

bool place_lock(struct directory *directory, uint64_t address, struct place *out)
{
    /* No driver promises to align a mapping, and the end of one that is not lies in a granule of another's. */
    return lock_in(directory_peek(directory, address), address, out) ||
           lock_in(directory_peek(directory, address - (UINT64_C(1) << GRANULE_BITS)), address, out);
}

bool place_lock_start(struct directory *directory, uint64_t address, enum range_state state, struct place *out)
{
    if (!place_lock(directory, address, out))
        return false;
    if (out->range.address == address && out->range.state == state)
        return true;
    place_unlock(out);
    return false;
}

void place_free(struct place *place)
{
    heap_free(&place->arena->heap, &place->range);
    arena_unlock_after_free(place->arena, place->lease);
}
