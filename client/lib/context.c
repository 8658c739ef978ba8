/* Making and ending a context. This file puts the layers together, and nothing includes it. */
#include <gpupool/binding.h>
#include <stdlib.h>

#include "client/lib/bundle/handle.h"
#include "client/lib/channel/registry.h"
#include "client/lib/fence/barrier.h"
#include "client/lib/fence/deferral.h"
#include "client/lib/session/fork.h"
#include "client/lib/session/options.h"
#include "client/lib/ticket/open.h"
#include "client/lib/ticket/share.h"
#include "client/lib/upkeep.h"

/* A stopped daemon must not keep a program from ending. It takes everything back anyway when it sees the hang-up. */
enum {
    GOODBYE_TIMEOUT_MS = 2000
};

static const struct listener *const listeners[] = {&upkeep_listener, &bundle_listener, &channel_listener, NULL};

static void forget_tickets(struct allocator *allocator)
{
    shares_forget(allocator);
    opens_forget(allocator);
    attachments_forget(allocator);
}

static const struct ticket_hooks ticket_hooks = {
    .collect = shares_collect, .hand_back = attachments_hand_back, .forget = forget_tickets};

/* They make no driver call. */
static int (*const constructors[])(gpupool *pool, struct error *err) = {
    deferrals_new, shares_new, opens_new, attachments_new, upkeep_new, residences_new, bundles_new, channels_new};

struct destroy_callback {
    struct list link;
    void (*fn)(void *);
    void *arg;
};

/* Says whether all work on the context's memory is known to have stopped. */
static bool await_gpu_work(gpupool *pool)
{
    bool uses_gpu = false, is_known = true;
    struct error ignored;

    for_each_allocator(allocator, pool)
        uses_gpu |= allocator->gpu != NULL;
    if (uses_gpu && barrier_wait(&ignored) != 0)
        return false;
    /* The barrier misses a context from cuCtxCreate that is not current. The fences of its frees can still be awaited.
     */
    for_each_allocator(allocator, pool) {
        is_known &= !allocator->for_created_contexts;
        for_each_arena(arena, allocator)
            is_known &= timeline_wait(&arena->timeline, UINT64_MAX, NEVER, NULL, &ignored) == 0;
    }
    return is_known;
}

/* Hands back every lease and ticket. If work may still be running on a node, nobody else may get it. */
static void end_allocators(gpupool *pool)
{
    unsigned flags = await_gpu_work(pool) ? 0 : RELEASE_TAINTED;

    opens_leave_to_children(pool);
    deferrals_flush(pool);
    for_each_allocator(allocator, pool) {
        shares_forget(allocator);
        opens_forget(allocator);
    }
    allocators_free(pool, flags);
    attachments_free(pool, flags);
    pool->attachments = NULL;
}

static void context_free(gpupool *pool)
{
    background_stop(pool);
    channels_free(pool);
    bundles_free(pool);
    residences_free(pool);
    if (pool->allocators)
        end_allocators(pool);
    if (pool->connection && pool->connection->welcome) {
        waits_begin(pool);
        rpc_goodbye(pool, deadline_after(GOODBYE_TIMEOUT_MS));
    }

    upkeep_free(pool);
    attachments_free(pool, 0);
    opens_free(pool);
    shares_free(pool);
    deferrals_free(pool);
    connection_free(pool);
    background_free(pool);
    devices_free(pool);
    fork_unwatch(pool);
    context_options_free(&pool->options);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

gpupool *gpupool_context_new(void)
{
    gpupool *pool = calloc(1, sizeof(*pool));
    if (!pool)
        return NULL;

    pool->wake_fd = -1;
    pthread_mutex_init(&pool->lock, NULL);
    list_init(&pool->devices);
    list_init(&pool->destroy_callbacks);
    list_init(&pool->process_link);
    return pool;
}

gpupool_status gpupool_context_start(gpupool *pool, const gpupool_options *options)
{
    struct error *err = thread_error();
    struct job_setting job;
    struct device *device;

    int rc = context_check(pool, err);
    if (rc == 0 && pool->options.struct_size != 0)
        return error_set(err, GPUPOOL_E_INVALID, "a context can be started only once; make a new one");
    if (rc == 0 && pool->job.id == 0 && !pool->for_control && job_read_environment(&job))
        pool->job = job.terms;
    if (rc == 0)
        rc = context_options_copy(&pool->options, options, err);
    if (rc == 0)
        rc = fork_watch(pool, err);
    if (rc == 0)
        rc = background_new(pool, listeners, err);
    if (rc == 0)
        rc = rpc_connect(pool, err);
    for (size_t i = 0; rc == 0 && i < pool->options.n_devices; i++)
        rc = device_by_ordinal(pool, pool->options.devices[i], &device, err);
    for (size_t i = 0; rc == 0 && i < ARRAY_SIZE(constructors); i++)
        rc = constructors[i](pool, err);
    if (rc == 0)
        rc = allocators_new(pool, &ticket_hooks, err);
    return rc == 0 ? background_start(pool, err) : rc;
}

gpupool_status gpupool_connect(const gpupool_options *options, gpupool **out)
{
    if (!out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_connect() was given no place for the context");

    gpupool *pool = gpupool_context_new();
    if (!pool)
        return error_no_heap(thread_error());

    int rc = gpupool_context_start(pool, options);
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

const char *gpupool_version(void)
{
    return GPUPOOL_VERSION;
}
