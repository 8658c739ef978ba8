#include "client/lib/pool/shelf.h"

#include <stdlib.h>

#include "client/lib/pool/allocator.h"
#include "client/lib/pool/policy.h"

/* Beyond this, a new stream takes over a small arena of another, so that short-lived streams do not cost a lease each.
 */
enum {
    OWN_STREAM_ARENAS = 8
};

struct shelf *shelf_new(struct allocator *allocator, struct device *device)
{
    struct shelf *shelf = malloc(sizeof(*shelf));

    if (!shelf)
        return NULL;
    *shelf = (struct shelf){.epoch = 1, .allocator = allocator, .device = device, .gpu = device->gpu};
    struct arena *first = arena_new(shelf, ORDER_DEFAULT);
    if (!first) {
        free(shelf);
        return NULL;
    }
    for (size_t slot = 0; slot < THREAD_SLOTS; slot++)
        atomic_init(&shelf->by_thread[slot], first);
    parking_init(&shelf->parking);
    return shelf;
}

void shelf_free(struct shelf *shelf)
{
    parking_deinit(shelf);
    for (struct arena *arena = shelf->arenas, *next; arena; arena = next) {
        next = arena->next;
        arena_free(arena);
    }
    free(shelf);
}

static bool is_small(struct arena *arena)
{
    spin_lock(&arena->lock);
    bool small = arena->leased_bytes <= SMALLEST_LEASE;
    spin_unlock(&arena->lock);
    return small;
}

struct arena *shelf_arena(struct shelf *shelf, uint64_t stream)
{
    unsigned others = 0;

    if (stream == ORDER_DEFAULT)
        return shelf->by_thread[thread_slot()];
    shelf_for_each_arena(arena, shelf) {
        if (arena->stream == stream)
            return arena;
        others += arena->stream != ORDER_DEFAULT;
    }
    if (others >= OWN_STREAM_ARENAS) {
        shelf_notice_reset(shelf);
        shelf_for_each_arena(arena, shelf)
            if (arena->stream != ORDER_DEFAULT && is_small(arena) && arena_settle(arena) && arena_rebind(arena, stream))
                return arena;
    }
    return arena_new(shelf, stream);
}

void shelf_spread(struct shelf *shelf, struct arena *crowded)
{
    struct arena *newer = NULL, *oldest = crowded;
    unsigned count = 0;
    bool passed = false;

    /* The list starts with the newest. Threads go round it the other way. */
    shelf_for_each_arena(arena, shelf) {
        if (arena->stream != ORDER_DEFAULT)
            continue;
        passed |= arena == crowded;
        newer = passed ? newer : arena;
        oldest = arena;
        count++;
    }
    if (!newer && count < shelf->allocator->cores)
        newer = arena_new(shelf, ORDER_DEFAULT);
    shelf->by_thread[thread_slot()] = newer ? newer : oldest;
}

bool lease_was_empty_by(const struct lease *lease, uint64_t epoch)
{
    return lease_is_empty(lease) && lease->emptied_in <= epoch;
}

struct shelf_usage shelf_measure(struct shelf *shelf, uint64_t epoch)
{
    struct shelf_usage usage = {0};

    shelf_for_each_arena(arena, shelf) {
        spin_lock(&arena->lock);
        usage.leased_bytes += arena->leased_bytes;
        usage.freed_in = max_u64(usage.freed_in, arena->freed_in);
        list_for_each(struct lease, lease, &arena->leases, link) {
            usage.empty_bytes += lease_was_empty_by(lease, epoch) ? lease->span.size : 0;
            usage.free_bytes += lease->span.closed ? 0 : lease->span.size - lease->span.taken_bytes;
        }
        spin_unlock(&arena->lock);
    }
    return usage;
}

int shelf_sync(struct shelf *shelf, uint64_t *epoch, struct error *err)
{
    struct gpu *gpu = shelf->gpu;

    *epoch = shelf_end_epoch(shelf);
    if (!gpu)
        return 0;
    if (capture_is_under_way(gpu))
        return error_set(err, GPUPOOL_E_INVALID,
                         "memory cannot be handed back while a CUDA graph is being captured; try again after it");
    int rc = gpu->ops->context_sync(gpu, err);
    if (rc == 0)
        parking_collect(shelf, *epoch);
    return rc;
}

void shelf_detach(struct shelf *shelf, bool (*choose)(const struct lease *lease, uint64_t value), uint64_t value,
                  struct list *out)
{
    list_init(out);
    shelf_for_each_arena(arena, shelf) {
        spin_lock(&arena->lock);
        list_for_each_safe(struct lease, lease, &arena->leases, link) {
            if (!choose(lease, value))
                continue;
            arena_remove(arena, lease);
            list_append(out, &lease->link);
        }
        spin_unlock(&arena->lock);
    }
}

void shelf_end_leases(struct shelf *shelf, struct list *leases, unsigned flags)
{
    while (!list_is_empty(leases)) {
        struct lease *lease = list_pop(leases, struct lease, link);
        unsigned taint = lease->tainted ? RELEASE_TAINTED : 0;
        struct grant grant = lease_free(&shelf->allocator->directory, lease);

        grant_end(shelf->allocator->pool, &grant, flags | taint);
        shelf->moves++;
    }
}

int shelf_hand_back(struct shelf *shelf, uint64_t epoch, struct error *err)
{
    struct list leases;
    uint64_t synced;

    shelf_notice_reset(shelf);
    parking_collect(shelf, 0);
    if (epoch == NEVER ? shelf->parking.n_parked > 0 : parking_unfenced_bytes(&shelf->parking) > 0) {
        int rc = shelf_sync(shelf, &synced, err);
        if (rc != 0)
            return rc;
    }
    if (shelf_measure(shelf, epoch).empty_bytes == 0 && !attachments_any_unused(shelf, epoch))
        return 0;

    /* The leases stay in their arenas during the wait, so that a long kernel keeps nobody from using them. */
    int rc = shelf_sync(shelf, &synced, err);
    if (rc != 0)
        return rc;
    attachments_end_unused(shelf, min_u64(epoch, synced), 0);
    shelf->in_transit++;
    shelf_detach(shelf, lease_was_empty_by, min_u64(epoch, synced), &leases);
    shelf_end_leases(shelf, &leases, 0);
    shelf->in_transit--;
    return 0;
}

void shelf_close_run(struct shelf *shelf, uint64_t run)
{
    shelf_for_each_arena(arena, shelf) {
        spin_lock(&arena->lock);
        list_for_each(struct lease, lease, &arena->leases, link)
            if (lease->grant.run <= run)
                heap_close(&arena->heap, &lease->span);
        spin_unlock(&arena->lock);
    }
}

static bool was_mapped_in(const struct lease *lease, uint64_t context)
{
    return lease->grant.mapping->view.context == context;
}

void shelf_notice_reset(struct shelf *shelf)
{
    struct list leases;
    uint64_t context = shelf->context;

    if (context == 0 || context == shelf->gpu->ops->context_id(shelf->gpu))
        return;

    /* Others wait here, since the driver may give a new mapping the address of one that is still being forgotten. */
    pthread_mutex_lock(&shelf->allocator->reset_lock);
    if (shelf->context == context) {
        shares_forget(shelf);
        opens_forget(shelf);
        parking_collect(shelf, UINT64_MAX);
        attachments_end_unused(shelf, NEVER, 0);
        shelf_detach(shelf, was_mapped_in, context, &leases);
        shelf_end_leases(shelf, &leases, 0);
        atomic_compare_exchange_strong(&shelf->context, &context, 0);
    }
    pthread_mutex_unlock(&shelf->allocator->reset_lock);
}
