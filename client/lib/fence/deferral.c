#include "client/lib/fence/deferral.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/fence/mark.h"
#include "client/lib/session/device.h"

/* The first bounds what they keep on the device, and the second their own records and the leases that tiny ones pin. */
enum {
    DEFERRED_BYTES_DUE = 32 << 20,
    DEFERRED_COUNT_DUE = 1024,
};

int deferrals_new(gpupool *pool, struct error *err)
{
    struct deferrals *deferrals = pool->deferrals = calloc(1, sizeof(*deferrals));

    if (!deferrals)
        return error_no_heap(err);
    pthread_mutex_init(&deferrals->running, NULL);
    pthread_mutex_init(&deferrals->lock, NULL);
    list_init(&deferrals->waiters);
    return 0;
}

void deferrals_free(gpupool *pool)
{
    free(pool->deferrals);
}

/* These two need the lock. The list is in the order of the moments. */
static void append(struct deferrals *deferrals, struct waiter *waiter)
{
    waiter->deferred_at = moment_now();
    list_append(&deferrals->waiters, &waiter->link);
}

static uint64_t oldest_moment(struct deferrals *deferrals)
{
    return list_is_empty(&deferrals->waiters) ? UINT64_MAX
                                              : container_of(deferrals->waiters.next, struct waiter, link)->deferred_at;
}

void deferrals_add(gpupool *pool, struct waiter *waiter)
{
    struct deferrals *deferrals = pool->deferrals;

    device_count_deferred(pool, waiter->device, (int64_t)waiter->size);
    pthread_mutex_lock(&deferrals->lock);
    append(deferrals, waiter);
    deferrals->bytes += waiter->size;
    if (++deferrals->count >= DEFERRED_COUNT_DUE || deferrals->bytes >= DEFERRED_BYTES_DUE)
        deferrals->due = true;
    deferrals->n_in_created_contexts += waiter->in_created_context;
    pthread_mutex_unlock(&deferrals->lock);
}

static bool is_covered(const struct waiter *waiter)
{
    return !waiter->in_created_context || barrier_covers_created_context(waiter->device->gpu);
}

bool deferrals_can_run(gpupool *pool)
{
    struct deferrals *deferrals = pool->deferrals;
    bool can_run = deferrals->count > deferrals->n_in_created_contexts;

    for (struct device *device = NULL; !can_run && deferrals->count > 0 && (device = device_after(pool, device));)
        can_run = device->gpu && barrier_covers_created_context(device->gpu);
    return can_run;
}

/* Takes the oldest waiter, if that is from before `moment`. */
static struct waiter *take(struct deferrals *deferrals, uint64_t moment)
{
    struct waiter *waiter = NULL;

    pthread_mutex_lock(&deferrals->lock);
    if (oldest_moment(deferrals) < moment)
        waiter = list_pop(&deferrals->waiters, struct waiter, link);
    pthread_mutex_unlock(&deferrals->lock);
    return waiter;
}

/* Runs the waiters from before `moment`. Unless `regardless`, those that this thread's barrier misses begin anew. */
static void run(gpupool *pool, uint64_t moment, bool regardless)
{
    struct deferrals *deferrals = pool->deferrals;

    for (struct waiter *waiter; (waiter = take(deferrals, moment));) {
        bool is_done = regardless || is_covered(waiter);

        pthread_mutex_lock(&deferrals->lock);
        if (is_done)
            deferrals->bytes -= waiter->size;
        else
            append(deferrals, waiter);
        pthread_mutex_unlock(&deferrals->lock);
        if (!is_done)
            continue;
        deferrals->n_in_created_contexts -= waiter->in_created_context;
        device_count_deferred(pool, waiter->device, -(int64_t)waiter->size);
        waiter->done(waiter);
        deferrals->count--;
    }
}

static int run_after(gpupool *pool, uint64_t moment, struct error *err)
{
    struct deferrals *deferrals = pool->deferrals;
    uint64_t began = moment_now();

    int rc = barrier_await(&moment, err);
    if (rc != 0)
        return rc;

    pthread_mutex_lock(&deferrals->running);
    run(pool, moment, false);
    pthread_mutex_unlock(&deferrals->running);

    /* Somebody may have asked for what a mark from earlier in the call has missed. */
    pthread_mutex_lock(&deferrals->lock);
    if (oldest_moment(deferrals) < began)
        deferrals->due = true;
    pthread_mutex_unlock(&deferrals->lock);
    return 0;
}

/* A mark that covers any waiter will do. Else a thread that keeps freeing would keep the call from ever ending. */
int deferrals_run(gpupool *pool, struct error *err)
{
    pthread_mutex_lock(&pool->deferrals->lock);
    uint64_t oldest = oldest_moment(pool->deferrals);
    pthread_mutex_unlock(&pool->deferrals->lock);
    return run_after(pool, oldest == UINT64_MAX ? 0 : oldest, err);
}

int deferrals_synchronize(gpupool *pool, struct error *err)
{
    return run_after(pool, 0, err);
}

void deferrals_flush(gpupool *pool)
{
    run(pool, moment_now(), true);
}
