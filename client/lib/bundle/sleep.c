/* Putting a handle to sleep, and the calls that depend on whether it is. */
#include <gpupool/binding.h>

#include "client/lib/bundle/handle.h"
#include "client/lib/bundle/owners.h"

bool bundle_handle_is_on_host(const gpupool_bundle *bundle)
{
    return bundle && bundle->stage == STAGE_OPEN && bundle->mapping && !bundle->device->gpu;
}

int bundle_handle_check_sleep(const gpupool_bundle *bundle, bool accepts_ipc, const char *function, struct error *err)
{
    int rc = bundle_handle_check(bundle, function, err);

    if (rc != 0 || bundle->residence.pool)
        return rc;
    if (bundle->stage != STAGE_OPEN)
        return error_set(err, GPUPOOL_E_INVALID, "bundle '%s' cannot sleep or wake until it has been committed",
                         bundle->info->name);
    if (!bundle->mapping)
        return error_set(err, GPUPOOL_E_INVALID,
                         "only the catalog of bundle '%s' was opened, which cannot sleep or wake", bundle->info->name);
    if (accepts_ipc)
        return 0;
    return error_set(err, GPUPOOL_E_INVALID,
                     "bundle '%s' cannot sleep: it is shared by CUDA IPC handle, which cannot keep an address. Set "
                     "sharing = vmm or auto, in the daemon's config and in its creator's options, and load it again",
                     bundle->info->name);
}

/* With the lock held, which it gives up meanwhile. */
static int mark_queued_work(struct residence *residence, struct error *err)
{
    residence->n_fencing++;
    residence_take(residence, &residence->fence_in_use);
    int rc = barrier_record(&residence->fence, err);
    residence_give_up(residence, &residence->fence_in_use);
    residence->n_fencing--;
    residence->is_open |= rc != 0;
    return rc;
}

gpupool_status gpupool_bundle_sleep_for(gpupool_bundle *bundle, uint64_t owner)
{
    struct error *err = thread_error();

    if (bundle_handle_is_on_host(bundle))
        return GPUPOOL_OK;
    int rc = bundle_handle_check_sleep(bundle, false, "gpupool_bundle_sleep", err);
    if (rc != 0)
        return rc;

    struct residence *residence = &bundle->residence;
    pthread_mutex_lock(&bundle->pool->residences->lock);
    rc = residence_is_awake(residence) ? residence_watch(residence, err) : 0;
    if (residence_is_awake(residence)) {
        residence->is_open = rc != 0;
        owner_end_wake(residence, owner_or_thread(owner));
        if (!residence_is_awake(residence))
            rc = mark_queued_work(residence, err);
        if (residence->page)
            atomic_store(&residence->page->last_used, now_ns());
        residence_publish(&bundle->residence);
    }
    pthread_mutex_unlock(&bundle->pool->residences->lock);
    return rc != 0 ? error_append(err, "; bundle '%s' stays awake until its next sleep", bundle->info->name) : 0;
}

gpupool_status gpupool_bundle_sleep(gpupool_bundle *bundle)
{
    return gpupool_bundle_sleep_for(bundle, 0);
}

/* In a forked child the lock cannot be trusted, and no GPU memory can be used. */
static bool can_sleep(const gpupool_bundle *bundle)
{
    return bundle && bundle->residence.pool && !bundle->pool->forked;
}

int gpupool_bundle_is_asleep(gpupool_bundle *bundle)
{
    if (!can_sleep(bundle))
        return 0;
    pthread_mutex_lock(&bundle->pool->residences->lock);
    bool is_awake = residence_is_awake(&bundle->residence);
    pthread_mutex_unlock(&bundle->pool->residences->lock);
    return !is_awake;
}

gpupool_status gpupool_bundle_begin_copy(gpupool_bundle *bundle)
{
    if (!can_sleep(bundle))
        return bundle_handle_is_on_host(bundle) ? GPUPOOL_OK : bundle_handle_check(bundle, __func__, thread_error());

    pthread_mutex_lock(&bundle->pool->residences->lock);
    bool is_awake = residence_is_awake(&bundle->residence);
    bundle->residence.n_copies += is_awake;
    pthread_mutex_unlock(&bundle->pool->residences->lock);
    if (is_awake)
        return GPUPOOL_OK;
    return error_set(
        thread_error(), GPUPOOL_E_ASLEEP,
        "bundle '%s' is asleep, so its bytes may not be on the GPU; wake it first, or use it in a resident "
        "block",
        bundle->info->name);
}

void gpupool_bundle_end_copy(gpupool_bundle *bundle)
{
    if (!can_sleep(bundle))
        return;
    pthread_mutex_lock(&bundle->pool->residences->lock);
    bundle->residence.n_copies -= bundle->residence.n_copies > 0;
    residence_publish(&bundle->residence);
    pthread_mutex_unlock(&bundle->pool->residences->lock);
}
