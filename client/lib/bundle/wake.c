/*
 * Waking handles. While their bytes are mapped and nobody insists on the room, that is only a count. Otherwise the
 * daemon grants the wake once each bundle has a node, and the client maps those while the daemon fills them.
 */
#include <gpupool/binding.h>

#include "client/lib/bundle/handle.h"
#include "client/lib/bundle/owners.h"
#include "client/lib/bundle/request.h"
#include "client/lib/session/options.h"

/* A wake begins again if the daemon restarts, but not without end: the wake may be what crashes it. */
enum {
    MAX_ATTEMPTS = 8
};

struct wake {
    gpupool *pool;
    gpupool_wake_options options;
    uint64_t deadline;
    bool may_try_again; /* after this attempt's failure */
    size_t n;
    gpupool_bundle *bundles[GPUPOOL_MAX_WAKE]; /* only those that can sleep */
};

/* Whoever insists on a bundle that the owner has awake is waiting for the owner, who so must not wait for them. */
static bool is_awaited(const struct wake *wake)
{
    for_each_residence(residence, wake->pool)
        if (residence_ask(residence) == ASK_FIRMLY && owner_has_wake(residence, wake->options.owner))
            return true;
    return false;
}

static void count_wakes(const struct wake *wake)
{
    for (size_t i = 0; i < wake->n; i++) {
        owner_add_wake(&wake->bundles[i]->residence, wake->options.owner);
        residence_publish(&wake->bundles[i]->residence);
    }
}

static bool wake_at_once(const struct wake *wake)
{
    bool are_ready = true, is_held_up = false;

    pthread_mutex_lock(&wake->pool->residences->lock);
    for (size_t i = 0; i < wake->n; i++) {
        are_ready &= wake->bundles[i]->residence.is_ready;
        is_held_up |= residence_ask(&wake->bundles[i]->residence) == ASK_FIRMLY;
    }
    bool may = are_ready && (!is_held_up || is_awaited(wake));
    if (may)
        count_wakes(wake);
    pthread_mutex_unlock(&wake->pool->residences->lock);
    return may;
}

/* ---- Through the daemon ---- */

static bool is_cancelled(void *arg)
{
    const struct wake *wake = arg;

    return wake->options.should_cancel && wake->options.should_cancel(wake->options.arg);
}

static int call_for(struct wake *wake, struct call *call, Wire__BundleRequest request,
                    Wire__BundleReply__BodyCase expect, struct error *err)
{
    *call = (struct call){CALL_INIT, .slow = true, .once = true, .should_cancel = is_cancelled, .arg = wake};
    int rc = bundle_call(wake->pool, call, &request, expect, err);

    wake->may_try_again = rc == GPUPOOL_E_NO_DAEMON && call->generation != 0;
    return rc;
}

static int await_grant(struct wake *wake, struct call *call, struct error *err)
{
    uint64_t readers[GPUPOOL_MAX_WAKE], within[GPUPOOL_MAX_WAKE];
    Wire__BundleWake body = WIRE__BUNDLE_WAKE__INIT;

    body.readers = readers;
    body.within = within;
    body.timeout_ms = timeout_until(wake->deadline);
    for (; body.n_readers < wake->n; body.n_readers++)
        readers[body.n_readers] = wake->bundles[body.n_readers]->link.key;
    pthread_mutex_lock(&wake->pool->residences->lock);
    for_each_residence(residence, wake->pool)
        if (body.n_within < ARRAY_SIZE(within) && owner_has_wake(residence, wake->options.owner))
            within[body.n_within++] = residence->hold;
    pthread_mutex_unlock(&wake->pool->residences->lock);

    int rc = call_for(wake, call, BUNDLE_REQUEST(WAKE, .wake = &body), WIRE__BUNDLE_REPLY__BODY_NODES, err);
    if (rc != 0 || call->reply->bundle->nodes->n_ids == wake->n)
        return rc;
    call_end(call);
    rpc_release(wake->pool, call->request.id, 0);
    return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon granted a wake of other bundles than were asked for");
}

static int map_node(struct wake *wake, gpupool_bundle *bundle, struct error *err)
{
    struct call call;

    mapping_detach(bundle->mapping);
    int rc = call_for(wake, &call, BUNDLE_REQUEST(MAP, .map = bundle->link.key), WIRE__BUNDLE_REPLY__BODY_MEMORY, err);
    if (rc == 0)
        rc = mapping_attach(wake->pool, bundle->mapping, call.reply->bundle->memory, &call, err);
    call_end(&call);
    if (rc != 0)
        residence_unmap(&bundle->residence);
    return rc;
}

/* With the lock held, which it gives up meanwhile. Another thread's wake may have mapped it already. */
static int ensure_mapped(struct wake *wake, gpupool_bundle *bundle, uint64_t node, struct error *err)
{
    struct residence *residence = &bundle->residence;

    if (residence->is_ready)
        return 0;
    residence_take(residence, &residence->is_busy);
    /* Only a thread that has `is_busy` changes `is_ready` while a wake is under way. */
    int rc = residence->is_ready || bundle->mapping->node == node ? 0 : map_node(wake, bundle, err);
    residence_give_up(residence, &residence->is_busy);
    return rc;
}

/* The same. The node is full now, but a wake that was granted by an earlier daemon may have unmapped it again. */
static int set_ready(gpupool_bundle *bundle, uint64_t node, struct error *err)
{
    struct residences *residences = bundle->pool->residences;
    struct residence *residence = &bundle->residence;

    while (!residence->is_ready && residence->is_busy)
        pthread_cond_wait(&residences->changed, &residences->lock);
    if (!residence->is_ready && bundle->mapping->node != node)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "the daemon was restarted during the wake");
    if (!residence->is_ready) /* else another thread may be reading it, under `is_busy` */
        residence->is_ready = true;
    return 0;
}

static int take_up_grant(struct wake *wake, const struct call *grant, struct error *err)
{
    pthread_mutex_t *lock = &wake->pool->residences->lock;
    const uint64_t *nodes = grant->reply->bundle->nodes->ids;
    struct call filled;
    int rc = 0;

    pthread_mutex_lock(lock);
    for (size_t i = 0; i < wake->n; i++) {
        wake->bundles[i]->residence.n_waking++;
        residence_publish(&wake->bundles[i]->residence);
    }
    for (size_t i = 0; rc == 0 && i < wake->n; i++)
        rc = ensure_mapped(wake, wake->bundles[i], nodes[i], err);
    pthread_mutex_unlock(lock);

    if (rc == 0) {
        rc = call_for(wake, &filled, BUNDLE_REQUEST(FILLED, .filled = grant->request.id),
                      WIRE__BUNDLE_REPLY__BODY__NOT_SET, err);
        call_end(&filled);
    }
    if (rc != 0)
        rpc_release(wake->pool, grant->request.id, 0);

    pthread_mutex_lock(lock);
    for (size_t i = 0; rc == 0 && i < wake->n; i++)
        rc = set_ready(wake->bundles[i], nodes[i], err);
    if (rc == 0)
        count_wakes(wake);
    for (size_t i = 0; i < wake->n; i++) {
        wake->bundles[i]->residence.n_waking--;
        residence_publish(&wake->bundles[i]->residence);
    }
    pthread_mutex_unlock(lock);
    /* The daemon gives up the grant of a process that has been stopped, and forgets all at a restart. */
    wake->may_try_again |= rc == GPUPOOL_E_NOT_FOUND;
    return rc;
}

static int wake_through_daemon(struct wake *wake, struct error *err)
{
    struct call grant;

    wake->may_try_again = false;
    int rc = await_grant(wake, &grant, err);
    if (rc == 0)
        rc = take_up_grant(wake, &grant, err);
    call_end(&grant);
    return rc;
}

static int run(struct wake *wake, struct error *err)
{
    int rc = 0;

    if (wake->n == 0 || wake_at_once(wake))
        return 0;
    if (wake->options.flags & GPUPOOL_WAKE_AT_ONCE)
        return error_set(err, GPUPOOL_E_ASLEEP, "waking bundle '%s' needs the daemon", wake->bundles[0]->info->name);
    wake->deadline = deadline_after(wake->options.timeout_ms);
    pthread_mutex_lock(&wake->pool->residences->lock);
    for (size_t i = 0; rc == 0 && i < wake->n; i++)
        rc = residence_watch(&wake->bundles[i]->residence, err);
    pthread_mutex_unlock(&wake->pool->residences->lock);
    if (rc != 0)
        return rc;
    for (int attempt = 1; (rc = wake_through_daemon(wake, err)) != 0; attempt++) {
        /* What was held up only for a daemon that has gone needs no daemon. */
        if (rc == GPUPOOL_E_NO_DAEMON && wake_at_once(wake))
            return 0;
        if (!wake->may_try_again || attempt == MAX_ATTEMPTS)
            break;
    }
    return rc;
}

/* ---- The public calls ---- */

static int add_bundle(struct wake *wake, gpupool_bundle *bundle, bool accepts_ipc, struct error *err)
{
    if (bundle_handle_is_on_host(bundle))
        return 0;
    int rc = bundle_handle_check_sleep(bundle, accepts_ipc, "gpupool_bundle_wake", err);
    if (rc != 0 || !bundle->residence.pool)
        return rc;
    if (wake->n > 0 && bundle->pool != wake->pool)
        return error_set(err, GPUPOOL_E_INVALID,
                         "bundles '%s' and '%s' were opened through different contexts, and so cannot wake together",
                         wake->bundles[0]->info->name, bundle->info->name);
    wake->pool = bundle->pool;
    wake->bundles[wake->n++] = bundle;
    return 0;
}

static int wake_bundles(gpupool_bundle *const *bundles, size_t n, gpupool_wake_options options, bool accepts_ipc)
{
    struct error *err = thread_error();
    struct wake wake; /* not cleared, as it is large and this is the fast path */
    int rc = 0;

    if (n > 0 && !bundles)
        return error_set(err, GPUPOOL_E_INVALID, "the bundles to wake are NULL");
    if (n > GPUPOOL_MAX_WAKE)
        return error_set(err, GPUPOOL_E_LIMIT, "one call wakes at most %d bundles, not %zu", GPUPOOL_MAX_WAKE, n);
    wake.n = 0;
    wake.options = options;
    wake.options.owner = owner_or_thread(options.owner);
    for (size_t i = 0; rc == 0 && i < n; i++)
        rc = add_bundle(&wake, bundles[i], accepts_ipc, err);
    return rc != 0 ? rc : run(&wake, err);
}

gpupool_status gpupool_bundle_wake_for(gpupool_bundle *const *bundles, size_t n, const gpupool_wake_options *options)
{
    gpupool_wake_options copy;

    int rc = options_read(&copy, sizeof(copy), options, thread_error());
    if (rc == 0 && ((copy.flags & ~GPUPOOL_WAKE_AT_ONCE) || (copy.owner != 0 && copy.owner % 2 == 0)))
        rc = error_set(thread_error(), GPUPOOL_E_INVALID, "a wake has flags that are not known, or an even owner");
    return rc != 0 ? rc : wake_bundles(bundles, n, copy, false);
}

gpupool_status gpupool_bundle_wake_all(gpupool_bundle *const *bundles, size_t n, int timeout_ms)
{
    return wake_bundles(bundles, n, (gpupool_wake_options){.timeout_ms = timeout_ms}, true);
}

gpupool_status gpupool_bundle_wake(gpupool_bundle *bundle, int timeout_ms)
{
    return gpupool_bundle_wake_all(&bundle, 1, timeout_ms);
}
