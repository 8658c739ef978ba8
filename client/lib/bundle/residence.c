#include "client/lib/bundle/residence.h"

#include <stdlib.h>

#include "client/lib/bundle/request.h"
#include "client/lib/session/page.h"

/* Nothing tells the background thread when the GPU has passed a fence. */
#define FENCE_POLL_NS (NS_PER_MS / 4)
#define BUSY_POLL_NS (10 * NS_PER_MS)

/* A stopped daemon must not hold up a sleep for long. The background thread tries again at the same interval. */
#define WATCH_NS NS_PER_S

void residence_take(struct residence *residence, bool *flag)
{
    struct residences *residences = residence->pool->residences;

    while (*flag)
        pthread_cond_wait(&residences->changed, &residences->lock);
    *flag = true;
    pthread_mutex_unlock(&residences->lock);
}

void residence_give_up(struct residence *residence, bool *flag)
{
    pthread_mutex_lock(&residence->pool->residences->lock);
    *flag = false;
    pthread_cond_broadcast(&residence->pool->residences->changed);
}

static bool is_idle(const struct residence *residence)
{
    return !residence_is_awake(residence) && residence->n_waking + residence->n_fencing + residence->n_copies == 0;
}

void residence_publish(struct residence *residence)
{
    if (!residence->page)
        return;
    atomic_store(&residence->page->state, residence->is_open   ? RESIDENCE_OPEN
                                          : is_idle(residence) ? RESIDENCE_ASLEEP
                                                               : RESIDENCE_BUSY);
    if (is_idle(residence) && (residence_ask(residence) != ASK_NOTHING || !residence->is_ready))
        session_wake(residence->pool);
}

void residence_unmap(struct residence *residence)
{
    Wire__BundleRequest body = BUNDLE_REQUEST(UNMAPPED, .unmapped = residence->hold);
    Wire__Request request = WIRE__REQUEST__INIT;

    mapping_detach(residence->mapping);
    request.body_case = WIRE__REQUEST__BODY_BUNDLE;
    request.bundle = &body;
    /* A daemon that misses it learns it when it is given the page. */
    rpc_post(residence->pool, &request, rpc_session(residence->pool).generation);
}

/* With the lock held, which it gives up meanwhile. */
static int send_page(struct residence *residence, struct error *err)
{
    Wire__BundleWatch watch = WIRE__BUNDLE_WATCH__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(WATCH, .watch = &watch);
    struct call call = {CALL_INIT,    .fds = {residence->page_fd}, .n_fds = 1,
                        .once = true, .now_or_never = true,        .deadline = now_ns() + WATCH_NS};

    /* Set first, as a reconnection during the request clears it. */
    residence->is_watched = true;
    residence_take(residence, &residence->is_busy);
    watch.reader = residence->hold;
    watch.node = residence->mapping->node;
    int rc = bundle_call(residence->pool, &call, &request, WIRE__BUNDLE_REPLY__BODY__NOT_SET, err);
    call_end(&call);
    residence_give_up(residence, &residence->is_busy);
    /* A daemon that has lost the bundle will never ask for its memory. */
    if (rc == 0 || rc == GPUPOOL_E_NOT_FOUND)
        return 0;
    residence->is_watched = false;
    return rc;
}

int residence_watch(struct residence *residence, struct error *err)
{
    if (residence->page)
        return 0;
    residence->page = page_new("gpupool-residence", sizeof(*residence->page), &residence->page_fd, err);
    if (!residence->page)
        return (int)err->status;
    residence_publish(residence);

    int rc = send_page(residence, err);
    if (rc != 0)
        session_wake(residence->pool);
    return rc == GPUPOOL_E_NO_DAEMON || rc == GPUPOOL_E_TIMEOUT ? 0 : rc;
}

/* ---- The background thread ---- */

/* Memory whose wake has failed before it was full goes without being asked for. */
static bool should_unmap(const struct residence *residence)
{
    return is_idle(residence) && !residence->is_busy && residence->mapping->view.mapped &&
           (residence_ask(residence) != ASK_NOTHING || !residence->is_ready);
}

/* With the lock held, which it gives up meanwhile. Returns false if the GPU is not through yet. */
static bool try_unmap(struct residence *residence)
{
    /* A sleep that comes in between waits for the fence, and so is still counted below. */
    residence_take(residence, &residence->fence_in_use);
    bool has_passed = barrier_has_passed(&residence->fence);
    residence_give_up(residence, &residence->fence_in_use);
    if (!has_passed || !should_unmap(residence))
        return has_passed;
    residence->is_ready = false;
    residence_take(residence, &residence->is_busy);
    residence_unmap(residence);
    residence_give_up(residence, &residence->is_busy);
    return true;
}

uint64_t residences_tick(gpupool *pool, uint64_t now)
{
    uint64_t next = NEVER;
    struct error ignored;

    pthread_mutex_lock(&pool->residences->lock);
    for_each_residence(residence, pool)
        if (residence->page)
            atomic_store(&residence->page->heard, atomic_load(&residence->page->ask_number));
    /* The one in hand stays listed while the lock is given up, since closing it waits for its flags. */
    for_each_residence(residence, pool) {
        if (!residence->page)
            continue;
        if (residence->is_busy) {
            next = min_u64(next, now + BUSY_POLL_NS);
            continue;
        }
        if (!residence->is_watched && send_page(residence, &ignored) != 0)
            next = min_u64(next, now + WATCH_NS);
        if (should_unmap(residence) && !try_unmap(residence))
            next = min_u64(next, now + FENCE_POLL_NS);
    }
    pthread_mutex_unlock(&pool->residences->lock);
    return next;
}

void residences_lost(gpupool *pool, uint64_t generation)
{
    (void)generation;
    pthread_mutex_lock(&pool->residences->lock);
    for_each_residence(residence, pool)
        if (residence->page)
            atomic_store(&residence->page->ask, ASK_NOTHING);
    pthread_mutex_unlock(&pool->residences->lock);
}

void residences_reconnected(gpupool *pool)
{
    pthread_mutex_lock(&pool->residences->lock);
    for_each_residence(residence, pool)
        residence->is_watched = false;
    pthread_mutex_unlock(&pool->residences->lock);
}

/* ---- Beginning and ending ---- */

void residence_begin(struct residence *residence, gpupool *pool, uint64_t hold, struct mapping *mapping)
{
    struct residences *residences = pool->residences;
    bool is_mapped = mapping->view.mapped;

    *residence =
        (struct residence){.pool = pool, .hold = hold, .mapping = mapping, .is_open = is_mapped, .is_ready = is_mapped};
    pthread_mutex_lock(&residences->lock);
    list_append(&residences->all, &residence->link);
    pthread_mutex_unlock(&residences->lock);
}

void residence_end(struct residence *residence)
{
    if (!residence->pool)
        return;
    struct residences *residences = residence->pool->residences;

    pthread_mutex_lock(&residences->lock);
    while (residence->is_busy || residence->fence_in_use)
        pthread_cond_wait(&residences->changed, &residences->lock);
    list_remove(&residence->link);
    /* Closing waits for the GPU. Meanwhile the daemon must neither count on an answer nor take the lack of one amiss.
     */
    residence->is_open = true;
    residence_publish(residence);
    pthread_mutex_unlock(&residences->lock);
    barrier_fence_free(&residence->fence);
    page_free(residence->page, sizeof(*residence->page), residence->page_fd);
    free(residence->owners);
}

int residences_new(gpupool *pool, struct error *err)
{
    struct residences *residences = pool->residences = malloc(sizeof(*residences));

    if (!residences)
        return error_no_heap(err);
    pthread_mutex_init(&residences->lock, NULL);
    pthread_cond_init(&residences->changed, NULL);
    list_init(&residences->all);
    return 0;
}

void residences_free(gpupool *pool)
{
    if (!pool->residences)
        return;
    pthread_cond_destroy(&pool->residences->changed);
    pthread_mutex_destroy(&pool->residences->lock);
    free(pool->residences);
}
