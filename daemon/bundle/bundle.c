#include "daemon/bundle/bundle.h"

#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "daemon/bundle/draft.h"
#include "daemon/bundle/eviction.h"
#include "daemon/bundle/host_copy.h"
#include "daemon/bundle/move.h"
#include "daemon/bundle/wake.h"
#include "daemon/core/closer.h"
#include "daemon/log.h"
#include "proto/bundle_limits.h"

/* A catalog counts as one more object for each of these, and from this size on closing it is too slow for the loop. */
#define CATALOG_UNIT MIB

static void on_expiry(evutil_socket_t fd, short what, void *arg)
{
    struct bundle *bundle = arg;
    struct title *title = bundle->title;

    (void)fd, (void)what;
    if (bundle_is_held(bundle)) /* by a stay that began after the timer was set */
        return;
    log_info("removing bundle '%s' of %s: it has been unused for its time to live of %" PRIu64 " ms", title->name,
             title_owner(title).chars, bundle->settings.ttl_ms);
    bundle_retire(bundle, GPUPOOL_BUNDLE_REMOVED);
    title_announce(title);
}

static void on_stays_ended(struct stay_target *held)
{
    struct bundle *bundle = container_of(held, struct bundle, held);

    if (!bundle_registry(bundle)->core->stopping)
        bundle_let_go(bundle);
}

int bundle_new(struct title *title, uint64_t id, const struct bundle_settings *settings, struct bundle **out,
               struct error *err)
{
    struct core *core = title->registry->core;
    struct tenant *tenant;
    int rc = tenant_get(core, title->owner, &tenant, err);
    if (rc != 0)
        return rc;

    struct bundle *bundle = malloc(sizeof(*bundle));
    if (!bundle)
        return error_no_heap(err);
    *bundle = (struct bundle){.title = title, .tenant = tenant, .settings = *settings, .catalog = -1, .born = now_ns()};
    list_init(&bundle->holders);
    list_init(&bundle->wakes);
    stay_target_init(&bundle->held, on_stays_ended);
    list_append(&title->bundles, &bundle->title_link);
    map_insert(&title->registry->bundles, &bundle->link, id);
    settings->device->n_bundles++;
    if (settings->ttl_ms) {
        bundle->expiry = evtimer_new(core->loop, on_expiry, bundle);
        if (!bundle->expiry) {
            bundle_free(bundle);
            return error_no_heap(err);
        }
    }
    *out = bundle;
    return 0;
}

static void drop_catalog(struct bundle *bundle)
{
    struct core *core = bundle_registry(bundle)->core;

    if (bundle->catalog < 0)
        return;
    ledger_drop_fd(core->ledger, bundle_id(bundle));
    closer_close(bundle->tenant->id, bundle->catalog);
    bundle->catalog = -1;
    charge_refund(&bundle->catalog_objects);
    charge_refund(&bundle->catalog_descriptor);
}

void bundle_free(struct bundle *bundle)
{
    struct title *title = bundle->title;

    draft_cancel(bundle);
    eviction_call_off(bundle);
    move_cancel(bundle);
    ledger_erase(title->registry->core->ledger, &bundle->slot);
    drop_catalog(bundle);
    struct node *host_copy = bundle->host_copy;
    host_copy_set(bundle, NULL);
    node_unref(host_copy);
    pinning_unref(bundle->pinning);
    free(bundle->spill_failure);
    node_unref(bundle->node);
    timer_free(bundle->expiry);
    charge_refund(&bundle->object);
    charge_refund(&bundle->catalog_descriptor);
    if (title->current == bundle)
        title->current = NULL;
    bundle->settings.device->n_bundles--;
    list_remove(&bundle->title_link);
    map_remove(&title->registry->bundles, &bundle->link);
    free(bundle);
    title_advance(title);
}

gpupool_bundle_state bundle_state(const struct bundle *bundle)
{
    if (bundle->version == 0)
        return GPUPOOL_BUNDLE_EMPTY;
    return bundle->node->device == bundle->settings.device ? GPUPOOL_BUNDLE_LOADED : GPUPOOL_BUNDLE_READY;
}

bool bundle_is_held(const struct bundle *bundle)
{
    return !list_is_empty(&bundle->holders) || bundle->held.n_stays > 0;
}

bool bundle_is_whole(const struct bundle *bundle)
{
    return bundle->version != 0 && bundle->catalog >= 0 && !bundle->node->absent;
}

struct node *bundle_gpu_node(const struct bundle *bundle)
{
    return bundle_state(bundle) == GPUPOOL_BUNDLE_LOADED ? bundle->node : move_target(bundle);
}

uint64_t bundle_gpu_size(const struct bundle *bundle)
{
    return round_up(max_u64(bundle->size, 1), bundle->settings.device->granularity);
}

static int check_catalog(int fd, uint64_t *size, struct error *err)
{
    struct stat status;
    struct statfs filesystem;

    /* Seals first: only a memfd has them, and fstat on another kind of file could block. */
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || (seals & CATALOG_SEALS) != CATALOG_SEALS || fstat(fd, &status) != 0 ||
        fstatfs(fd, &filesystem) != 0 || filesystem.f_type != TMPFS_MAGIC)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a catalog must be a memfd sealed against writing and resizing");
    *size = (uint64_t)status.st_size;
    if (*size > CATALOG_MAX_SIZE)
        return error_set(err, GPUPOOL_E_LIMIT, "the bundle's catalog takes %s, and the limit is %s",
                         size_text(*size).chars, size_text(CATALOG_MAX_SIZE).chars);
    return 0;
}

int bundle_set_catalog(struct bundle *bundle, int fd, bool restored, struct error *err)
{
    int rc = check_catalog(fd, &bundle->catalog_size, err);
    if (rc != 0)
        return rc;

    uint64_t objects = bundle->catalog_size / CATALOG_UNIT;
    if (restored) {
        charge_force(&bundle->catalog_descriptor, bundle->tenant, RESOURCE_DESCRIPTORS, 1);
        charge_force(&bundle->catalog_objects, bundle->tenant, RESOURCE_OBJECTS, objects);
    } else if (objects > 0) {
        /* The draft has paid for the descriptor since it began, so that no load is wasted on a full quota. */
        rc = charge_take(&bundle->catalog_objects, bundle->tenant, RESOURCE_OBJECTS, objects, err);
    }
    if (rc == 0)
        bundle->catalog = fd;
    return rc;
}

void bundle_resave(struct bundle *bundle)
{
    struct error err;

    if (bundle_registry(bundle)->hooks.save_bundle(bundle, &err) != 0)
        log_error("cannot update the restart record of bundle '%s': %s", bundle->title->name, err.text);
}

void bundle_demote(struct bundle *bundle, gpupool_bundle_standing standing)
{
    if (bundle->title->current == bundle)
        bundle->title->current = NULL;
    bundle->standing = standing;
    bundle_resave(bundle);
    title_advance(bundle->title);
}

void bundle_retire(struct bundle *bundle, gpupool_bundle_standing standing)
{
    bundle_demote(bundle, standing);
    bundle_settle(bundle);
}

static uint64_t expiry_time(const struct bundle *bundle)
{
    if (bundle != bundle->title->current || bundle_is_held(bundle) || bundle->move ||
        bundle->settings.ttl_ms > INT64_MAX / NS_PER_MS || !device_is_available(bundle->settings.device))
        return NEVER;
    /* Nobody could open it while the daemon or its GPU was away. */
    uint64_t usable_since = max_u64(bundle_registry(bundle)->started, bundle->settings.device->available_since);
    return max_u64(bundle->last_used, usable_since) + bundle->settings.ttl_ms * NS_PER_MS;
}

void bundle_settle(struct bundle *bundle)
{
    if (bundle != bundle->title->current && !bundle_is_held(bundle))
        bundle_free(bundle);
    else if (bundle->expiry)
        timer_set(bundle->expiry, expiry_time(bundle));
}

void bundle_follow_device(struct bundle *bundle)
{
    struct title *title = bundle->title;

    title_advance(title);
    wakes_advance(bundle);
    if (bundle != title->current || !bundle->node->absent) {
        bundle_settle(bundle);
        return;
    }
    title->loss = "a failure of the driver, as it was shared by CUDA IPC handles (sharing = vmm avoids that)";
    log_warning("bundle '%s' of %s did not survive %s", title->name, title_owner(title).chars, title->loss);
    bundle->lost = true;
    bundle_retire(bundle, GPUPOOL_BUNDLE_REMOVED);
    title_announce(title);
}

void bundle_let_go(struct bundle *bundle)
{
    bundle->last_used = now_ns();
    if (bundle == bundle->title->current && !bundle_is_held(bundle))
        bundle_resave(bundle);
    if (bundle->settings.spillable)
        claims_advance(bundle->settings.device);
    evictions_review_soon(bundle_registry(bundle));
    bundle_settle(bundle);
}
