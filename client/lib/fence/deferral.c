#include "client/lib/fence/deferral.h"

#include <stdlib.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/session/device.h"

/* The first bounds what they keep on the device, and the second their own records and the leases that tiny ones pin. */
#define DUE_BYTES (32 * MIB)
enum {
    DUE_COUNT = 1024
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
    if (++deferrals->count >= DUE_COUNT || deferrals->bytes >= DUE_BYTES)
        deferrals->due = true;
    pthread_mutex_unlock(&deferrals->lock);
}

/* Runs the oldest waiters. */
static void run(gpupool *pool, size_t count)
{
    struct deferrals *deferrals = pool->deferrals;

    for (; count > 0; count--) {
        pthread_mutex_lock(&deferrals->lock);
        struct waiter *waiter = list_pop(&deferrals->waiters, struct waiter, link);
        deferrals->bytes -= waiter->size;
        pthread_mutex_unlock(&deferrals->lock);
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
        run(pool, count);
    pthread_mutex_unlock(&deferrals->running);
    return rc;
}

void deferrals_flush(gpupool *pool)
{
    run(pool, pool->deferrals->count);
}
