#include "client/lib/context.h"

#include <stdlib.h>

#include "client/lib/connection.h"
#include "client/lib/device.h"
#include "client/lib/fork.h"
#include "client/lib/keeper.h"
#include "client/lib/options.h"

/* A stopped daemon must not keep a program from ending. It takes everything back anyway when it sees the hang-up. */
enum {
    GOODBYE_TIMEOUT_MS = 2000
};

const struct part *const parts[PART_COUNT] = {
    [PART_POOL] = &pool_part, [PART_BUNDLES] = &bundle_part, [PART_CHANNELS] = &channel_part};

struct destroy_callback {
    struct list link;
    void (*fn)(void *);
    void *arg;
};

int context_check(const gpupool *pool, struct error *err)
{
    if (!pool)
        return error_set(err, GPUPOOL_E_INVALID, "the context is NULL; make one with gpupool_connect()");
    if (pool->forked)
        return error_set(err, GPUPOOL_E_FORKED,
                         "this context belongs to the parent process; call gpupool_connect() again after a fork");
    return 0;
}

static void context_free(gpupool *pool)
{
    keeper_stop(pool);
    for (int i = PART_COUNT - 1; i >= 0; i--)
        if (pool->parts[i])
            parts[i]->stop(pool->parts[i]);
    if (pool->connection && pool->connection->welcome)
        rpc_goodbye(pool, deadline_after(GOODBYE_TIMEOUT_MS));

    connection_free(pool);
    keeper_free(pool);
    devices_free(pool);
    fork_unwatch(pool);
    context_options_free(&pool->options);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

gpupool *context_new(void)
{
    gpupool *pool = calloc(1, sizeof(*pool));
    if (!pool)
        return NULL;

    pthread_mutex_init(&pool->lock, NULL);
    list_init(&pool->devices);
    list_init(&pool->destroy_callbacks);
    list_init(&pool->process_link);
    return pool;
}

int context_start(gpupool *pool, const gpupool_options *options, struct error *err)
{
    struct device *device;

    int rc = context_options_copy(&pool->options, options, err);
    if (rc == 0)
        rc = fork_watch(pool, err);
    if (rc == 0)
        rc = keeper_new(pool, err);
    if (rc == 0)
        rc = connection_new(pool, err);
    for (size_t i = 0; rc == 0 && i < pool->options.n_devices; i++)
        rc = device_by_ordinal(pool, pool->options.devices[i], &device, err);
    for (int i = 0; rc == 0 && i < PART_COUNT; i++)
        rc = parts[i]->start(pool, &pool->parts[i], err);
    return rc == 0 ? keeper_start(pool, err) : rc;
}

gpupool_status gpupool_connect(const gpupool_options *options, gpupool **out)
{
    if (!out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_connect() was given no place for the context");

    gpupool *pool = context_new();
    if (!pool)
        return error_no_heap(thread_error());

    int rc = context_start(pool, options, thread_error());
    if (rc != 0)
        context_free(pool);
    else
        *out = pool;
    return rc;
}

/* One at a time, since a callback may add another. */
static bool run_last_callback(gpupool *pool)
{
    struct destroy_callback *callback = NULL;

    pthread_mutex_lock(&pool->lock);
    if (!list_is_empty(&pool->destroy_callbacks))
        callback = list_pop(&pool->destroy_callbacks, struct destroy_callback, link);
    pthread_mutex_unlock(&pool->lock);
    if (!callback)
        return false;
    callback->fn(callback->arg);
    free(callback);
    return true;
}

void gpupool_disconnect(gpupool *pool)
{
    /* In a child even the locks cannot be trusted, so the parent's state is left as it lies. */
    if (!pool || pool->forked)
        return;
    while (run_last_callback(pool))
        continue;
    context_free(pool);
}

gpupool_status gpupool_on_destroy(gpupool *pool, void (*fn)(void *), void *arg)
{
    int rc = context_check(pool, thread_error());
    if (rc != 0)
        return rc;
    if (!fn)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_on_destroy() was given no function");

    struct destroy_callback *callback = malloc(sizeof(*callback));
    if (!callback)
        return error_no_heap(thread_error());
    *callback = (struct destroy_callback){.fn = fn, .arg = arg};
    pthread_mutex_lock(&pool->lock);
    list_append(pool->destroy_callbacks.next, &callback->link); /* before the first */
    pthread_mutex_unlock(&pool->lock);
    return GPUPOOL_OK;
}

void context_notify(gpupool *pool, gpupool_event event)
{
    event.struct_size = sizeof(event);
    if (pool->options.notify)
        pool->options.notify(&event, pool->options.notify_arg);
}

void gpupool_interrupt(gpupool *pool)
{
    if (pool)
        atomic_fetch_add(&pool->interrupts, 1);
}

bool wait_is_interrupted(struct wait *wait, struct error *err)
{
    unsigned interrupts = atomic_load(&wait->pool->interrupts);
    bool interrupted;

    /* An interrupt is meant for the application's threads. Only disconnecting ends a wait of the keeper's. */
    if (!keeper_is_caller(wait->pool, &interrupted)) {
        interrupted = interrupts != wait->reported;
        if (interrupted)
            atomic_store(&wait->pool->interrupts_reported, interrupts);
    }
    if (interrupted)
        error_set(err, GPUPOOL_E_INTERRUPTED, "the wait was interrupted");
    return interrupted;
}

gpupool_status gpupool_find(gpupool *pool, const void *inside, gpupool_range *out)
{
    int rc = context_check(pool, thread_error());
    if (rc != 0)
        return rc;
    if (!out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_find() was given no place for the range");

    for (int i = 0; i < PART_COUNT; i++) {
        gpupool_range range = {0};
        if (pool->parts[i] && parts[i]->find && parts[i]->find(pool->parts[i], inside, &range)) {
            *out = range;
            return GPUPOOL_OK;
        }
    }
    return error_set(thread_error(), GPUPOOL_E_NOT_FOUND, "%p is not inside anything that this context handed out",
                     inside);
}

const char *gpupool_version(void)
{
    return GPUPOOL_VERSION;
}
