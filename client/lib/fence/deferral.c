#include "client/lib/fence/deferral.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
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

void deferrals_add(gpupool *pool, struct waiter *waiter)
{
    struct deferrals *deferrals = pool->deferrals;

    device_count_deferred(pool, waiter->device, (int64_t)waiter->size);
    pthread_mutex_lock(&deferrals->lock);
    list_append(&deferrals->waiters, &waiter->link);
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

/* Runs the oldest waiters. Unless `regardless`, those that this thread's barrier misses go to the end of the list. */
static void run(gpupool *pool, size_t count, bool regardless)
{
    struct deferrals *deferrals = pool->deferrals;

    for (; count > 0; count--) {
        pthread_mutex_lock(&deferrals->lock);
        struct waiter *waiter = list_pop(&deferrals->waiters, struct waiter, link);
        pthread_mutex_unlock(&deferrals->lock);
        bool is_done = regardless || is_covered(waiter);

        pthread_mutex_lock(&deferrals->lock);
        if (is_done)
            deferrals->bytes -= waiter->size;
        else
            list_append(&deferrals->waiters, &waiter->link);
        pthread_mutex_unlock(&deferrals->lock);
        if (!is_done)
            continue;
        deferrals->n_in_created_contexts -= waiter->in_created_context;
        device_count_deferred(pool, waiter->device, -(int64_t)waiter->size);
        waiter->done(waiter);
        deferrals->count--;
    }
}

int deferrals_run(gpupool *pool, struct error *err)
{
    struct deferrals *deferrals = pool->deferrals;

    pthread_mutex_lock(&deferrals->running);
    size_t count = deferrals->count;
    int rc = barrier_wait(err);
    if (rc == 0)
        run(pool, count, false);
    pthread_mutex_unlock(&deferrals->running);
    return rc;
}

void deferrals_flush(gpupool *pool)
{
    run(pool, pool->deferrals->count, true);
}
