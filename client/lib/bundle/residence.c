#include "client/lib/bundle/residence.h"

#include <stdlib.h>

#include "client/lib/bundle/handle.h"
#include "client/lib/bundle/request.h"
#include "client/lib/session/page.h"

/* Nothing tells the background thread when the GPU has passed a fence. */
#define FENCE_POLL_NS (NS_PER_MS / 4)
#define BUSY_POLL_NS (10 * NS_PER_MS)

/* A stopped daemon must not hold up a sleep for long. The background thread tries again at the same interval. */
#define WATCH_NS NS_PER_S

void residence_take(gpupool_bundle *bundle, bool *flag)
{
    struct residences *residences = bundle->pool->residences;

    while (*flag)
        pthread_cond_wait(&residences->changed, &residences->lock);
    *flag = true;
    pthread_mutex_unlock(&residences->lock);
}

void residence_give_up(gpupool_bundle *bundle, bool *flag)
{
    pthread_mutex_lock(&bundle->pool->residences->lock);
    *flag = false;
    pthread_cond_broadcast(&bundle->pool->residences->changed);
}

static bool is_idle(const struct residence *residence)
{
    return !residence_is_awake(residence) && residence->n_waking + residence->n_fencing + residence->n_copies == 0;
}

void residence_publish(gpupool_bundle *bundle)
{
    struct residence *residence = &bundle->residence;

    if (!residence->page)
        return;
    atomic_store(&residence->page->state, residence->is_open   ? RESIDENCE_OPEN
                                          : is_idle(residence) ? RESIDENCE_ASLEEP
                                                               : RESIDENCE_BUSY);
    if (is_idle(residence) && (residence_ask(residence) != ASK_NOTHING || !residence->is_ready))
        session_wake(bundle->pool);
}

void residence_unmap(gpupool_bundle *bundle)
{
    Wire__BundleRequest body = BUNDLE_REQUEST(UNMAPPED, .unmapped = bundle->link.key);
    Wire__Request request = WIRE__REQUEST__INIT;

    mapping_detach(bundle->mapping);
    request.body_case = WIRE__REQUEST__BODY_BUNDLE;
    request.bundle = &body;
    /* A daemon that misses it learns it when it is given the page. */
    rpc_post(bundle->pool, &request, rpc_session(bundle->pool).generation);
}

/* With the lock held, which it gives up meanwhile. */
static int send_page(gpupool_bundle *bundle, struct error *err)
{
    struct residence *residence = &bundle->residence;
    Wire__BundleWatch watch = WIRE__BUNDLE_WATCH__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(WATCH, .watch = &watch);
    struct call call = {CALL_INIT,    .fds = {residence->page_fd}, .n_fds = 1,
                        .once = true, .now_or_never = true,        .deadline = now_ns() + WATCH_NS};

    /* Set first, as a reconnection during the request clears it. */
    residence->is_watched = true;
    residence_take(bundle, &residence->is_busy);
    watch.reader = bundle->link.key;
    watch.node = bundle->mapping->node;
    int rc = bundle_call(bundle->pool, &call, &request, WIRE__BUNDLE_REPLY__BODY__NOT_SET, err);
    call_end(&call);
    residence_give_up(bundle, &residence->is_busy);
    /* A daemon that has lost the bundle will never ask for its memory. */
    if (rc == 0 || rc == GPUPOOL_E_NOT_FOUND)
        return 0;
    residence->is_watched = false;
    return rc;
}

int residence_watch(gpupool_bundle *bundle, struct error *err)
{
    struct residence *residence = &bundle->residence;
    int rc = 0;

    pthread_mutex_lock(&bundle->pool->residences->lock);
    if (!residence->page) {
        residence->page = page_new("gpupool-residence", sizeof(*residence->page), &residence->page_fd, err);
        if (residence->page)
            atomic_store(&residence->page->last_used, now_ns());
        residence_publish(bundle);
        rc = residence->page ? send_page(bundle, err) : (int)err->status;
    }
    pthread_mutex_unlock(&bundle->pool->residences->lock);
    if (rc != 0)
        session_wake(bundle->pool);
    return rc == GPUPOOL_E_NO_DAEMON || rc == GPUPOOL_E_TIMEOUT ? 0 : rc;
}

/* ---- The background thread ---- */

/* Memory whose wake has failed before it was full goes without being asked for. */
static bool should_unmap(const gpupool_bundle *bundle)
{
    const struct residence *residence = &bundle->residence;

    return is_idle(residence) && !residence->is_busy && bundle->mapping->view.mapped &&
           (residence_ask(residence) != ASK_NOTHING || !residence->is_ready);
}

/* With the lock held, which it gives up meanwhile. Returns false if the GPU is not through yet. */
static bool try_unmap(gpupool_bundle *bundle)
{
    struct residence *residence = &bundle->residence;

    /* A sleep that comes in between waits for the fence, and so is still counted below. */
    residence_take(bundle, &residence->fence_in_use);
    bool has_passed = barrier_has_passed(&residence->fence);
    residence_give_up(bundle, &residence->fence_in_use);
    if (!has_passed || !should_unmap(bundle))
        return has_passed;
    residence->is_ready = false;
    residence_take(bundle, &residence->is_busy);
    residence_unmap(bundle);
    residence_give_up(bundle, &residence->is_busy);
    return true;
}

uint64_t residences_tick(gpupool *pool, uint64_t now)
{
    uint64_t next = NEVER;
    struct error ignored;

    pthread_mutex_lock(&pool->residences->lock);
    for_each_resident(bundle, pool)
        if (bundle->residence.page)
            atomic_store(&bundle->residence.page->heard, atomic_load(&bundle->residence.page->ask_number));
    /* The handle in hand stays listed while the lock is given up, since closing it waits for its flags. */
    for_each_resident(bundle, pool) {
        const struct residence *residence = &bundle->residence;

        if (!residence->page)
            continue;
        if (residence->is_busy) {
            next = min_u64(next, now + BUSY_POLL_NS);
            continue;
        }
        if (!residence->is_watched && send_page(bundle, &ignored) != 0)
            next = min_u64(next, now + WATCH_NS);
        if (should_unmap(bundle) && !try_unmap(bundle))
            next = min_u64(next, now + FENCE_POLL_NS);
    }
    pthread_mutex_unlock(&pool->residences->lock);
    return next;
}

void residences_lost(gpupool *pool, uint64_t generation)
{
    (void)generation;
    pthread_mutex_lock(&pool->residences->lock);
    for_each_resident(bundle, pool)
        if (bundle->residence.page)
            atomic_store(&bundle->residence.page->ask, ASK_NOTHING);
    pthread_mutex_unlock(&pool->residences->lock);
}

void residences_reconnected(gpupool *pool)
{
    pthread_mutex_lock(&pool->residences->lock);
    for_each_resident(bundle, pool)
        bundle->residence.is_watched = false;
    pthread_mutex_unlock(&pool->residences->lock);
}

/* ---- Beginning and ending ---- */

void residence_begin(gpupool_bundle *bundle)
{
    struct residences *residences = bundle->pool->residences;
    bool is_mapped = bundle->mapping->view.mapped;

    bundle->residence = (struct residence){.is_listed = true, .is_open = is_mapped, .is_ready = is_mapped};
    pthread_mutex_lock(&residences->lock);
    list_append(&residences->all, &bundle->residence.link);
    pthread_mutex_unlock(&residences->lock);
}

void residence_end(gpupool_bundle *bundle)
{
    struct residence *residence = &bundle->residence;
    struct residences *residences = bundle->pool->residences;

    if (!residence->is_listed)
        return;
    pthread_mutex_lock(&residences->lock);
    while (residence->is_busy || residence->fence_in_use)
        pthread_cond_wait(&residences->changed, &residences->lock);
    list_remove(&residence->link);
    /* Closing waits for the GPU. Meanwhile the daemon must neither count on an answer nor take the lack of one amiss.
     */
    residence->is_open = true;
    residence_publish(bundle);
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
