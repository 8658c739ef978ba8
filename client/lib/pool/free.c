/* The frees that the fast path leaves: on another stream, of something shared or opened, or of a wrong pointer. */
#include <inttypes.h>

#include "client/lib/pool/allocator.h"

int allocator_refuse_pointer(struct allocator *allocator, uint64_t address, struct error *err)
{
    gpupool_range range;

    if (gpupool_find(allocator->pool, pointer_to(address), &range) != GPUPOOL_OK)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%p is not an allocation of this context: it has been freed already, or came from elsewhere",
                         pointer_to(address));
    if (range.base != pointer_to(address))
        return error_set(err, GPUPOOL_E_INVALID, "%p is %" PRIu64 " bytes into the %zu at %p; give the start",
                         pointer_to(address), address - (uintptr_t)range.base, range.size, range.base);
    return error_set(err, GPUPOOL_E_INVALID, "%p belongs to a bundle or a channel, and is not an allocation",
                     pointer_to(address));
}

static int free_in_own_arena(struct allocator *allocator, uint64_t address, struct error *err)
{
    struct place place;

    if (!place_lock_start(&allocator->directory, address, RANGE_PLAIN, &place))
        return allocator_refuse_pointer(allocator, address, err);
    place_free(&place);
    return 0;
}

static int park(struct shelf *shelf, uint64_t address, struct order order, struct error *err)
{
    struct parked *parked;
    struct place place;

    int rc = parked_new(shelf, order, &parked, err);
    if (rc != 0)
        return rc;
    if (!place_lock_start(&shelf->allocator->directory, address, RANGE_PLAIN, &place)) {
        parked_discard(shelf, parked);
        return allocator_refuse_pointer(shelf->allocator, address, err);
    }
    range_set_state(&place.range, RANGE_PARKED);
    parked->hold = place.lease->grant.id;
    parked->address = address;
    parked->size = place.range.size;
    place_unlock(&place);
    parked_submit(shelf, parked);
    return 0;
}

static int free_plain(struct arena *arena, uint64_t address, struct order order, struct error *err)
{
    struct shelf *shelf = arena->shelf;

    if (order.id != arena->stream)
        return park(shelf, address, order, err);
    if (order.id == ORDER_DEFAULT || !shelf->gpu)
        return free_in_own_arena(shelf->allocator, address, err);

    /* The stream may be destroyed after this call, so its fence cannot be left for later. */
    pthread_mutex_lock(&arena->fence_lock);
    bool own = order.id == arena->stream;
    int rc = own ? shelf->gpu->ops->event_record(shelf->gpu, &arena->fence, order.stream, err) : 0;
    if (own && rc == 0)
        rc = free_in_own_arena(shelf->allocator, address, err);
    pthread_mutex_unlock(&arena->fence_lock);
    return own ? rc : park(shelf, address, order, err);
}

int allocator_free(struct allocator *allocator, uint64_t address, gpupool_stream stream, bool every_stream,
                   struct error *err)
{
    struct order order = {.id = ORDER_EVERY_STREAM};
    struct place place = {.range.state = RANGE_PARKED};

    if (place_lock(&allocator->directory, address, &place))
        place_unlock(&place);
    bool owned = place.range.address == address && place.range.state != RANGE_PARKED;
    bool plain = owned && place.range.state == RANGE_PLAIN;

    /* A context may open its own ticket, and then has two references at one address. */
    struct shelf *opened_on = plain ? NULL : opens_shelf(allocator, address);
    if (!opened_on && !owned)
        return allocator_refuse_pointer(allocator, address, err);
    struct shelf *shelf = opened_on ? opened_on : place.arena->shelf;

    int rc = every_stream && shelf->gpu ? 0 : order_of(shelf->gpu, stream, &order, err);
    if (rc != 0)
        return rc;
    if (opened_on)
        return opens_end(shelf, address, order, err);
    return plain ? free_plain(place.arena, address, order, err) : shares_end(place.arena, address, order, err);
}
