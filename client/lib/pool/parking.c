#include "client/lib/pool/parking.h"

#include <stdlib.h>

#include "client/lib/pool/allocator.h"

enum {
    REUSE_LOOKS = 64
};

void parking_init(struct parking *parking)
{
    pthread_mutex_init(&parking->collecting, NULL);
    pthread_mutex_init(&parking->lock, NULL);
    list_init(&parking->queue);
    list_init(&parking->spares);
}

void parking_deinit(struct shelf *shelf)
{
    struct parking *parking = &shelf->parking;

    parking_collect(shelf, UINT64_MAX);
    while (!list_is_empty(&parking->spares)) {
        struct parked *parked = list_pop(&parking->spares, struct parked, link);

        shelf->gpu->ops->event_destroy(shelf->gpu, &parked->fence);
        free(parked);
    }
    pthread_mutex_destroy(&parking->collecting);
    pthread_mutex_destroy(&parking->lock);
}

int parked_new(struct shelf *shelf, struct order order, struct parked **out, struct error *err)
{
    struct parking *parking = &shelf->parking;

    pthread_mutex_lock(&parking->lock);
    struct parked *parked =
        list_is_empty(&parking->spares) ? calloc(1, sizeof(*parked)) : list_pop(&parking->spares, struct parked, link);
    pthread_mutex_unlock(&parking->lock);
    if (!parked)
        return error_no_heap(err);

    *parked = (struct parked){
        .stream = order.id, .epoch = shelf->epoch, .fence = parked->fence, .fenced = order.stream != NULL};
    int rc = parked->fenced ? shelf->gpu->ops->event_record(shelf->gpu, &parked->fence, order.stream, err) : 0;
    if (rc != 0)
        parked_discard(shelf, parked);
    else
        *out = parked;
    return rc;
}

void parked_discard(struct shelf *shelf, struct parked *parked)
{
    if (!parked)
        return;
    pthread_mutex_lock(&shelf->parking.lock);
    list_append(&shelf->parking.spares, &parked->link);
    pthread_mutex_unlock(&shelf->parking.lock);
}

void parked_submit(struct shelf *shelf, struct parked *parked)
{
    struct parking *parking = &shelf->parking;
    bool is_reference = parked->attachment != NULL;

    pthread_mutex_lock(&parking->lock);
    list_append(&parking->queue, &parked->link);
    if (parked->stream == ORDER_EVERY_STREAM)
        parking->unfenced_bytes += parked->size;
    parking->n_parked++;
    parking->n_references += is_reference;
    pthread_mutex_unlock(&parking->lock);

    /* Another process waits for a reference; a range can wait until this one needs it. */
    allocator_remind(shelf->allocator, is_reference ? &shelf->allocator->polling : &shelf->allocator->sweeping);
}

static bool lock_range(struct shelf *shelf, uint64_t lease, uint64_t address, struct place *out)
{
    if (!place_lock_start(&shelf->allocator->directory, address, RANGE_PARKED, out))
        return false;
    if (out->lease->grant.id == lease)
        return true;
    place_unlock(out);
    return false;
}

void unpark_range(struct shelf *shelf, uint64_t lease, uint64_t address)
{
    struct place place;

    if (lock_range(shelf, lease, address, &place))
        place_free(&place);
}

/* With the lock held. */
static void retire(struct parking *parking, struct parked *parked)
{
    if (parked->stream == ORDER_EVERY_STREAM)
        parking->unfenced_bytes -= parked->size;
    parking->n_parked--;
    parking->n_references -= parked->attachment != NULL;
    list_remove(&parked->link);
    list_append(&parking->spares, &parked->link);
}

static bool has_passed_fence(struct gpu *gpu, struct parked *parked)
{
    struct error ignored;
    bool done = false;

    if (parked->stream == ORDER_EVERY_STREAM)
        return false;
    if (!parked->fenced && !capture_is_under_way(gpu))
        parked->fenced = gpu->ops->event_record(gpu, &parked->fence, GPU_STREAM_LEGACY, &ignored) == 0;
    return parked->fenced && gpu->ops->event_query(gpu, &parked->fence, &done, &ignored) == 0 && done;
}

/* Moves every link of `from` to the front of `to`. */
static void move_to_front(struct list *to, struct list *from)
{
    if (list_is_empty(from))
        return;
    from->prev->next = to->next;
    to->next->prev = from->prev;
    to->next = from->next;
    to->next->prev = to;
    list_init(from);
}

bool parking_collect(struct shelf *shelf, uint64_t synced_epoch)
{
    struct parking *parking = &shelf->parking;
    uint64_t busy_stream = ORDER_EVERY_STREAM; /* its later fences need no query */
    struct list queue;
    bool any = false;

    if (parking->n_parked == 0)
        return false;
    list_init(&queue);
    pthread_mutex_lock(&parking->collecting);
    pthread_mutex_lock(&parking->lock);
    move_to_front(&queue, &parking->queue);
    pthread_mutex_unlock(&parking->lock);

    list_for_each_safe(struct parked, parked, &queue, link) {
        if (parked->epoch > synced_epoch &&
            ((parked->fenced && parked->stream == busy_stream) || !has_passed_fence(shelf->gpu, parked))) {
            busy_stream = parked->stream;
            continue;
        }
        if (parked->attachment)
            opens_release(shelf->allocator, parked->attachment, parked->hold);
        else
            unpark_range(shelf, parked->hold, parked->address);
        pthread_mutex_lock(&parking->lock);
        retire(parking, parked);
        pthread_mutex_unlock(&parking->lock);
        any = true;
    }

    pthread_mutex_lock(&parking->lock);
    move_to_front(&parking->queue, &queue);
    pthread_mutex_unlock(&parking->lock);
    pthread_mutex_unlock(&parking->collecting);
    return any;
}

static bool take_back(struct shelf *shelf, const struct parked *parked, uint64_t size)
{
    struct place place;

    if (!lock_range(shelf, parked->hold, parked->address, &place))
        return false;
    bool usable = !place.lease->span.closed;
    if (usable) {
        range_set_state(&place.range, RANGE_PLAIN);
        range_resize(&place.range, size);
    }
    place_unlock(&place);
    return usable;
}

uint64_t parking_reuse(struct shelf *shelf, uint64_t stream, uint64_t size)
{
    struct parking *parking = &shelf->parking;
    uint64_t address = 0;

    if (parking->n_parked == 0)
        return 0;
    pthread_mutex_lock(&parking->lock);
    struct list *link = parking->queue.prev;
    for (int looks = 0; link != &parking->queue && looks < REUSE_LOOKS; looks++, link = link->prev) {
        struct parked *parked = container_of(link, struct parked, link);

        if (parked->stream == stream && !parked->attachment && heap_rounded(parked->size) == heap_rounded(size) &&
            take_back(shelf, parked, size)) {
            address = parked->address;
            retire(parking, parked);
            break;
        }
    }
    pthread_mutex_unlock(&parking->lock);
    return address;
}

uint64_t parking_unfenced_bytes(struct parking *parking)
{
    pthread_mutex_lock(&parking->lock);
    uint64_t bytes = parking->unfenced_bytes;
    pthread_mutex_unlock(&parking->lock);
    return bytes;
}
