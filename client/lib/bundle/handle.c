/* A context's bundle handles, and the news of their names. */
#include "client/lib/bundle/handle.h"

#include <fcntl.h>
#include <gpupool/binding.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/bundle/request.h"
#include "client/lib/fence/barrier.h"
#include "client/lib/session/fork.h"

struct bundles {
    gpupool *pool;
    pthread_mutex_t lock; /* never held across a call */
    struct map handles;
    uint64_t dropped_news;
    bool must_ask;
};

uint64_t bundle_news_mark(gpupool *pool)
{
    struct bundles *bundles = pool->bundles;

    pthread_mutex_lock(&bundles->lock);
    uint64_t mark = bundles->dropped_news;
    pthread_mutex_unlock(&bundles->lock);
    return mark;
}

int bundle_handle_new(gpupool *pool, uint64_t hold, gpupool_bundle **out, struct error *err)
{
    struct bundles *bundles = pool->bundles;
    gpupool_bundle *bundle = malloc(sizeof(*bundle));

    if (!bundle) {
        rpc_release(pool, hold, 0);
        return error_no_heap(err);
    }
    *bundle = (gpupool_bundle){.pool = pool, .node_fd = -1, .current = true};
    pthread_mutex_lock(&bundles->lock);
    map_insert(&bundles->handles, &bundle->link, hold);
    pthread_mutex_unlock(&bundles->lock);
    *out = bundle;
    return 0;
}

void bundle_handle_set_mapping(gpupool_bundle *bundle, struct mapping *mapping, struct device *device)
{
    struct bundles *bundles = bundle->pool->bundles;

    pthread_mutex_lock(&bundles->lock);
    bundle->mapping = mapping;
    bundle->device = device;
    pthread_mutex_unlock(&bundles->lock);
}

/* 0 unless it is a sealed memfd. */
static ino_t inode_of(int fd)
{
    struct stat file;

    return fcntl(fd, F_GET_SEALS) > 0 && fstat(fd, &file) == 0 ? file.st_ino : 0;
}

void bundle_handle_opened(gpupool_bundle *bundle, uint64_t mark)
{
    struct bundles *bundles = bundle->pool->bundles;

    bundle->stage = STAGE_OPEN;
    bundle->info->author = bundle->catalog.mapped ? bundle->catalog.author : geteuid();
    if (bundle->mapping->kind == NODE_VMM)
        residence_begin(&bundle->residence, bundle->pool, bundle->link.key, bundle->mapping);
    if (bundle->node_fd >= 0) {
        bundle->node_inode = inode_of(bundle->node_fd);
        fd_untrack(bundle->node_fd);
    }
    pthread_mutex_lock(&bundles->lock);
    snprintf(bundle->name, sizeof(bundle->name), "%s", bundle->info->name);
    bundle->version = bundle->newest = bundle->highest = bundle->info->version;
    bool outdated = bundle->info->standing != GPUPOOL_BUNDLE_CURRENT; /* it was opened by its id */
    bool missed = outdated || bundles->dropped_news != mark;
    if (outdated)
        atomic_store(&bundle->current, false);
    bundles->must_ask |= missed;
    pthread_mutex_unlock(&bundles->lock);
    if (missed)
        session_wake(bundle->pool);
}

gpupool_status gpupool_bundle_memory(const gpupool_bundle *bundle, gpupool_range *out, int *fd)
{
    struct error *err = thread_error();

    if (!bundle || !out || !fd || bundle->stage != STAGE_OPEN || !bundle->mapping)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_bundle_memory() needs an open bundle, and both outputs");
    if (bundle->node_fd >= 0 && inode_of(bundle->node_fd) != bundle->node_inode)
        return error_set(err, GPUPOOL_E_CLOSED, "this process has closed the descriptor of bundle '%s'; open it again",
                         bundle->info->name);
    *out = (gpupool_range){
        .base = bundle->mapping->view.base, .size = bundle->mapping->view.size, .device = bundle->device->ordinal};
    *fd = bundle->node_fd;
    return 0;
}

void gpupool_bundle_close(gpupool_bundle *bundle)
{
    if (!bundle || bundle->pool->forked)
        return;

    struct bundles *bundles = bundle->pool->bundles;
    unsigned flags = 0;

    residence_end(&bundle->residence);
    pthread_mutex_lock(&bundles->lock);
    map_remove(&bundles->handles, &bundle->link);
    pthread_mutex_unlock(&bundles->lock);

    if (bundle->mapping) {
        struct error ignored;

        /* Unmapping does not wait for kernels, and the streams that use the blocks are unknown. */
        if (bundle->device->gpu && bundle->mapping->view.mapped && barrier_wait(&ignored) != 0)
            flags = RELEASE_TAINTED;
        flags |= mapping_put(bundle->mapping);
    }
    fd_close(bundle->node_fd);
    catalog_free(&bundle->catalog);
    rpc_release(bundle->pool, bundle->link.key, flags);
    free(bundle->info);
    free(bundle);
}

/* ---- News ---- */

struct notice {
    gpupool_event event;
    char name[GPUPOOL_MAX_NAME + 1];
    char message[GPUPOOL_MAX_NAME + 160];
};

/* With the lock held. Says whether there is anything new to tell. */
static bool note_news(gpupool_bundle *bundle, uint64_t newest, bool lost, struct notice *out)
{
    bundle->unconfirmed = false;
    /* The answer to a question can overtake older events. */
    if (newest == bundle->newest || (newest != 0 && newest < bundle->highest))
        return false;
    bundle->newest = newest;
    bundle->highest = max_u64(bundle->highest, newest);
    atomic_store(&bundle->current, false);

    memcpy(out->name, bundle->name, sizeof(out->name));
    out->event = (gpupool_event){.type = newest ? GPUPOOL_EVENT_BUNDLE_REPLACED : GPUPOOL_EVENT_BUNDLE_REMOVED,
                                 .status = lost && !newest ? GPUPOOL_E_NOT_FOUND : GPUPOOL_OK,
                                 .message = out->message,
                                 .name = out->name,
                                 .version = newest};
    if (newest)
        snprintf(out->message, sizeof(out->message),
                 "bundle '%s' now has version %" PRIu64 "; version %" PRIu64 " stays readable until it is closed",
                 bundle->name, newest, bundle->version);
    else
        snprintf(out->message, sizeof(out->message), "bundle '%s' %s; it stays readable here until it is closed",
                 bundle->name,
                 lost ? "did not survive the daemon's restart, or a failure of its driver" : "was removed");
    return true;
}

static void hear(struct bundles *bundles, const Wire__BundleEvent *news)
{
    struct notice notice;
    bool tell = false;

    pthread_mutex_lock(&bundles->lock);
    gpupool_bundle *bundle = map_get(&bundles->handles, news->hold, gpupool_bundle, link);
    if (bundle && bundle->version != 0)
        tell = note_news(bundle, news->newest, news->lost, &notice);
    else
        bundles->dropped_news++;
    pthread_mutex_unlock(&bundles->lock);
    if (tell)
        context_notify(bundles->pool, notice.event);
}

/* The readers that the daemon has to be asked about, if any; the caller frees the list. */
static uint64_t *begin_asking(struct bundles *bundles, size_t *n)
{
    uint64_t *holds = NULL;

    *n = 0;
    pthread_mutex_lock(&bundles->lock);
    if (bundles->must_ask && (holds = calloc(bundles->handles.count + 1, sizeof(*holds)))) {
        bundles->must_ask = false;
        map_for_each(gpupool_bundle, bundle, &bundles->handles, link) {
            bundle->unconfirmed = bundle->version != 0;
            if (bundle->unconfirmed)
                holds[(*n)++] = bundle->link.key;
        }
    }
    pthread_mutex_unlock(&bundles->lock);
    return holds;
}

static void lose_if_unconfirmed(struct bundles *bundles, uint64_t hold)
{
    struct notice notice;

    pthread_mutex_lock(&bundles->lock);
    gpupool_bundle *bundle = map_get(&bundles->handles, hold, gpupool_bundle, link);
    bool tell = bundle && bundle->unconfirmed && note_news(bundle, 0, true, &notice);
    pthread_mutex_unlock(&bundles->lock);
    if (tell)
        context_notify(bundles->pool, notice.event);
}

static bool ask(struct bundles *bundles, const uint64_t *holds, size_t n)
{
    Wire__Empty empty = WIRE__EMPTY__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(CHECK, .check = &empty);
    struct call call = {CALL_INIT};
    struct error ignored;

    if (bundle_call(bundles->pool, &call, &request, WIRE__BUNDLE_REPLY__BODY_NEWS, &ignored) != 0)
        return false;
    for (size_t i = 0; i < call.reply->bundle->news->n_readers; i++)
        hear(bundles, call.reply->bundle->news->readers[i]);
    call_end(&call);
    for (size_t i = 0; i < n; i++)
        lose_if_unconfirmed(bundles, holds[i]);
    return true;
}

static uint64_t bundles_tick(gpupool *pool, uint64_t now)
{
    struct bundles *bundles = pool->bundles;
    size_t n;
    uint64_t *holds = begin_asking(bundles, &n);
    bool failed = n > 0 && !ask(bundles, holds, n);

    free(holds);
    pthread_mutex_lock(&bundles->lock);
    bool again = bundles->must_ask |= failed;
    pthread_mutex_unlock(&bundles->lock);
    return min_u64(again ? now + NS_PER_S : NEVER, residences_tick(pool, now));
}

static void bundles_event(gpupool *pool, const Wire__Event *event)
{
    if (event->body_case == WIRE__EVENT__BODY_BUNDLE)
        hear(pool->bundles, event->bundle);
}

static void bundles_reconnected(gpupool *pool, bool resumed)
{
    struct bundles *bundles = pool->bundles;

    (void)resumed; /* a daemon that has forgotten the session confirms none of its readers */
    pthread_mutex_lock(&bundles->lock);
    bundles->dropped_news++;
    bundles->must_ask = true;
    pthread_mutex_unlock(&bundles->lock);
    residences_reconnected(pool);
}

/* ---- Finding, starting and stopping ---- */

static bool find_in(const gpupool_bundle *bundle, uintptr_t address, gpupool_range *out)
{
    uint64_t offset = address - (uintptr_t)bundle->mapping->view.base;
    uint32_t index = offset < bundle->catalog.size ? catalog_block_near(&bundle->catalog, offset) : NO_ENTRY;
    gpupool_block block;
    struct error ignored;

    if (index == NO_ENTRY ||
        catalog_block(&bundle->catalog, index, bundle->mapping->view.base, &block, &ignored) != 0 ||
        address - (uintptr_t)block.data >= block.size || mapping_is_stale(bundle->mapping))
        return false;
    *out = (gpupool_range){.base = block.data, .size = block.size, .device = bundle->device->ordinal};
    return true;
}

bool bundles_find(gpupool *pool, const void *inside, gpupool_range *out)
{
    struct bundles *bundles = pool->bundles;
    bool found = false;

    pthread_mutex_lock(&bundles->lock);
    map_for_each(gpupool_bundle, bundle, &bundles->handles, link) {
        found = bundle->mapping && find_in(bundle, (uintptr_t)inside, out);
        if (found)
            break;
    }
    pthread_mutex_unlock(&bundles->lock);
    return found;
}

int bundles_new(gpupool *pool, struct error *err)
{
    struct bundles *bundles = calloc(1, sizeof(*bundles));

    if (!bundles)
        return error_no_heap(err);
    bundles->pool = pool;
    pthread_mutex_init(&bundles->lock, NULL);
    pool->bundles = bundles;
    return 0;
}

void bundles_free(gpupool *pool)
{
    struct bundles *bundles = pool->bundles;

    if (!bundles)
        return;
    map_for_each(gpupool_bundle, bundle, &bundles->handles, link)
        gpupool_bundle_close(bundle);
    map_clear(&bundles->handles);
    pthread_mutex_destroy(&bundles->lock);
    free(bundles);
}

const struct listener bundle_listener = {
    .event = bundles_event,
    .tick = bundles_tick,
    .lost = residences_lost,
    .reconnected = bundles_reconnected,
};
