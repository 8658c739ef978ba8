#include "client/lib/fence/timeline.h"

#include <stdlib.h>

enum {
    MAX_WITHOUT_WAITER = 64,
    MAX_SPARES = 64,
    POLL_EVERY = 64, /* waiters, so that a program which only frees does not pile up those that have been passed */
};

/*
 * The program may destroy a context from cuCtxCreate at any time, and its events with it, which must not be touched
 * afterwards. So a fence in such a context is a stream callback, which lets go of this flag when it runs.
 */
struct flag {
    atomic_uint references;
};

struct fence {
    struct list link;
    uint64_t covers;
    struct waiter *waiter;
    unsigned n_events;
    struct gpu_event events[2];
    struct flag *flag; /* in place of the events */
};

static void flag_drop(void *arg, bool failed)
{
    struct flag *flag = arg;

    (void)failed; /* work that has failed uses memory no more than work that has finished */
    if (flag && --flag->references == 0)
        free(flag);
}

static int raise_flag(struct fence *fence, const struct order *order, struct error *err)
{
    struct flag *flag = malloc(sizeof(*flag));

    if (!flag)
        return error_no_heap(err);
    atomic_init(&flag->references, 2);
    int rc = order_then(order, flag_drop, flag, err);
    if (rc == 0)
        fence->flag = flag;
    else
        free(flag);
    return rc;
}

static int fence_record(struct fence *fence, const struct order *order, struct error *err)
{
    int rc = order_check_capture(order, err);

    if (rc == 0 && order->n_streams > 0 && !order->streams[0].context.primary)
        return raise_flag(fence, order, err);
    for (; rc == 0 && fence->n_events < order->n_streams; fence->n_events++) {
        const struct gpu_stream *stream = &order->streams[fence->n_events];

        rc = stream->context.gpu->ops->event_record(&fence->events[fence->n_events], stream, err);
    }
    return rc;
}

static int fence_query(const struct fence *fence, bool *passed, struct error *err)
{
    int rc = 0;

    *passed = !fence->flag || fence->flag->references == 1;
    for (unsigned i = 0; rc == 0 && *passed && i < fence->n_events; i++)
        rc = fence->events[i].context.gpu->ops->event_query(&fence->events[i], passed, err);
    return rc;
}

static void fence_free(struct fence *fence)
{
    for (struct gpu_event *event = fence->events; event < fence->events + ARRAY_SIZE(fence->events); event++)
        if (event->handle)
            event->context.gpu->ops->event_destroy(event);
    free(fence);
}

/* With the lock held. The fence is on no list. */
static void recycle(struct timeline *timeline, struct fence *fence)
{
    flag_drop(fence->flag, false);
    fence->flag = NULL;
    fence->n_events = 0;
    if (timeline->n_spares == MAX_SPARES) {
        fence_free(fence);
        return;
    }
    list_append(&timeline->spares, &fence->link);
    timeline->n_spares++;
}

static struct fence *fence_new(struct timeline *timeline)
{
    struct fence *fence = NULL;

    pthread_mutex_lock(&timeline->lock);
    if (timeline->n_spares > 0) {
        fence = list_pop(&timeline->spares, struct fence, link);
        timeline->n_spares--;
    }
    pthread_mutex_unlock(&timeline->lock);
    return fence ? fence : calloc(1, sizeof(*fence));
}

static void raise_to(_Atomic uint64_t *value, uint64_t least)
{
    uint64_t seen = *value;

    while (seen < least && !atomic_compare_exchange_weak(value, &seen, least))
        continue;
}

/*
 * With the lock held. A later fence covers the frees of an earlier one, so every second one can go. The oldest stays,
 * or a stream that is always far ahead of the GPU would never be seen to pass any.
 */
static void thin_out(struct timeline *timeline)
{
    struct fence *candidate = NULL;
    size_t position = 0;

    list_for_each(struct fence, fence, &timeline->fences, link) {
        if (fence->waiter)
            continue;
        /* Threads that share a stream may queue their fences out of order. */
        if (candidate && candidate->covers <= fence->covers) {
            list_remove(&candidate->link);
            recycle(timeline, candidate);
            timeline->n_without_waiter--;
            timeline->n_fences--;
        }
        candidate = position++ % 2 == 1 ? fence : NULL;
    }
}

int timeline_record(struct timeline *timeline, const struct order *order, uint64_t covers, struct waiter *waiter,
                    struct error *err)
{
    struct fence *fence = fence_new(timeline);
    struct error ignored;
    size_t count = 1;

    if (!fence)
        return error_no_heap(err);
    fence->covers = covers;
    fence->waiter = waiter;
    int rc = fence_record(fence, order, err);

    pthread_mutex_lock(&timeline->lock);
    if (rc != 0) {
        recycle(timeline, fence);
    } else {
        list_append(&timeline->fences, &fence->link);
        timeline->n_fences++;
        count = waiter ? ++timeline->n_waiters_added : count;
        raise_to(&timeline->covered, covers);
        if (!waiter && ++timeline->n_without_waiter >= MAX_WITHOUT_WAITER)
            thin_out(timeline);
    }
    pthread_mutex_unlock(&timeline->lock);
    if (count % POLL_EVERY == 0)
        timeline_poll(timeline, &ignored);
    return rc;
}

/* `regardless`: without asking the driver. */
static int finish_passed(struct timeline *timeline, bool regardless, struct error *err)
{
    struct list waiters;
    size_t count = 0;
    int rc = 0;

    list_init(&waiters);
    pthread_mutex_lock(&timeline->lock);
    for (bool passed = true; !list_is_empty(&timeline->fences); timeline->n_fences--) {
        struct fence *fence = list_first(&timeline->fences, struct fence, link);

        if (!regardless && ((rc = fence_query(fence, &passed, err)) != 0 || !passed))
            break;
        raise_to(&timeline->passed, fence->covers);
        count += fence->waiter != NULL;
        if (fence->waiter)
            list_append(&waiters, &fence->waiter->link);
        else
            timeline->n_without_waiter--;
        recycle(timeline, list_pop(&timeline->fences, struct fence, link));
    }
    pthread_mutex_unlock(&timeline->lock);
    waiters_finish(&waiters);
    timeline->n_waiters_run += count;
    return rc;
}

int timeline_poll(struct timeline *timeline, struct error *err)
{
    return timeline->n_fences == 0 ? 0 : finish_passed(timeline, false, err);
}

/* Not cuEventSynchronize, which nothing can interrupt, and whose event another thread may recycle meanwhile. */
int timeline_wait(struct timeline *timeline, uint64_t covers, uint64_t deadline, gpupool *pool, struct error *err)
{
    uint64_t n_waiters = timeline->n_waiters_added, start = now_ns();

    covers = min_u64(covers, timeline->covered);
    for (uint64_t now = start;; now = now_ns()) {
        int rc = timeline_poll(timeline, err);

        if (timeline->passed >= covers && timeline->n_waiters_run >= n_waiters)
            return 0;
        if (rc != 0)
            return rc;
        if (now >= deadline)
            return error_set(err, GPUPOOL_E_TIMEOUT, "the GPU has not finished the work before a free");
        if (pool && now - start >= WAIT_PATIENCE_NS && wait_is_interrupted(pool, err))
            return GPUPOOL_E_INTERRUPTED;
        /* Sleeping for a part of the time so far keeps both a short wait and a long one cheap. */
        struct timespec pause = timespec_from_ns(min_u64((now - start) / 8, NS_PER_MS));
        nanosleep(&pause, NULL);
    }
}

void timeline_pass(struct timeline *timeline, uint64_t covers)
{
    raise_to(&timeline->covered, covers);
    raise_to(&timeline->passed, covers);
}

void timeline_init(struct timeline *timeline)
{
    *timeline = (struct timeline){.lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&timeline->fences);
    list_init(&timeline->spares);
}

void timeline_deinit(struct timeline *timeline)
{
    struct error ignored;

    finish_passed(timeline, true, &ignored);
    for (; timeline->n_spares > 0; timeline->n_spares--)
        fence_free(list_pop(&timeline->spares, struct fence, link));
}
