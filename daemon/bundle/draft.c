#include "daemon/bundle/draft.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/backend/host.h"
#include "daemon/bundle/move.h"
#include "proto/bundle_limits.h"

/* Sealing scans the node's pages, so it runs on the host's worker. It may outlive the draft. */
struct sealing {
    struct task task;
    struct bundle *draft; /* NULL once cancelled */
    struct node *node;
    int status;
    struct error err;
};

int draft_new(struct title *title, const struct bundle_settings *settings, struct bundle **out, struct error *err)
{
    struct bundle *draft;
    int rc = bundle_new(title, core_new_id(title->registry->core), settings, &draft, err);
    if (rc != 0)
        return rc;

    rc = charge_take(&draft->object, draft->tenant, RESOURCE_OBJECTS, 1, err);
    if (rc == 0)
        rc = charge_take(&draft->catalog_descriptor, draft->tenant, RESOURCE_DESCRIPTORS, 1, err);
    if (rc != 0) {
        bundle_free(draft);
        return rc;
    }
    *out = draft;
    return 0;
}

void draft_cancel(struct bundle *draft)
{
    claim_cancel(draft->claim);
    draft->claim = NULL;
    if (draft->sealing)
        draft->sealing->draft = NULL;
    draft->sealing = NULL;
}

int draft_name_taken(const struct title *title, struct error *err)
{
    return error_set(err, GPUPOOL_E_EXISTS,
                     "bundle '%s' exists already, as version %" PRIu64 "; ask to replace it, or remove it first",
                     title->name, title->current->version);
}

/* The author gave up on the earlier request, or could not map what it got. */
static void forget_memory(struct holder *author)
{
    struct bundle *draft = author->bundle;
    struct node *node = draft->node;

    draft_cancel(draft);
    if (!node)
        return;
    node_unref(author->hold.node);
    author->hold.node = draft->node = NULL;
    bundle_resave(draft);
    node_unref(node);
}

/* The usual reason why new weights do not fit is that the old ones stay until the commit. */
static struct error explain_refusal(const struct bundle *draft, const struct error *cause)
{
    const struct bundle *old = draft->title->current;
    const struct device *device = draft->settings.device;
    bool on_gpu = device->gpu != NULL;
    struct error err = *cause;

    if (is_lack_of_room(&err) && old && old->node->device == device && !(on_gpu && draft->settings.commit_ready))
        error_append(&err, "; version %" PRIu64 " keeps its %s until the commit, so remove it first%s", old->version,
                     size_text(old->node->size).chars, on_gpu ? ", spill it, or commit the new one as READY" : "");
    return err;
}

static bool may_sleep(const struct bundle_settings *settings)
{
    return settings->may_sleep && settings->spillable && settings->kind == NODE_VMM && !settings->commit_ready;
}

static void on_claimed(void *arg, struct node *node, const struct error *err);

static int claim_memory(struct bundle *draft, enum node_kind kind, struct error *err)
{
    const struct bundle_settings *settings = &draft->settings;

    draft->falls_back = kind != NODE_HOST && may_sleep(settings);
    struct claim_spec spec = {
        .device = kind == NODE_HOST ? bundle_registry(draft)->core->devices[0] : settings->device,
        .tenant = draft->tenant,
        .asker = draft_author(draft)->hold.session,
        .kind = kind,
        .use = NODE_BUNDLE,
        .min_size = max_u64(draft->size, 1),
        .timeout_ms = draft->falls_back ? 0 : draft->timeout_ms,
        .sealable = kind == NODE_HOST,
        .after_frees = true, /* a killed loader's node, for one */
        .done = on_claimed,
        .arg = draft,
    };
    return claim_start(&spec, &draft->claim, err);
}

static void on_claimed(void *arg, struct node *node, const struct error *err)
{
    struct bundle *draft = arg;
    struct holder *author = draft_author(draft);
    const struct registry_hooks *hooks = &bundle_registry(draft)->hooks;
    struct error unsaved;

    draft->claim = NULL;
    if (!node) {
        struct error refusal = explain_refusal(draft, err);

        if (!draft->falls_back || !is_lack_of_room(err) || claim_memory(draft, NODE_HOST, &refusal) != 0)
            hooks->answer(author->hold.session, draft->request, &refusal);
        return;
    }
    draft->node = node;
    author->hold.node = node_ref(node);
    if (node_store(node, &unsaved) == 0 && hooks->save_bundle(draft, &unsaved) == 0) {
        hooks->grant(author, draft->request, true, false);
    } else {
        forget_memory(author);
        hooks->answer(author->hold.session, draft->request, &unsaved);
    }
}

int draft_allocate(struct holder *author, uint64_t request, uint64_t size, uint64_t n_blocks, int64_t timeout_ms,
                   struct error *err)
{
    struct bundle *draft = author->bundle;
    const struct bundle_settings *settings = &draft->settings;

    if (draft->version != 0 || draft->catalog >= 0)
        return error_set(err, GPUPOOL_E_INVALID, "bundle '%s' is being committed, or has been", draft->title->name);
    if (size > BUNDLE_MAX_SIZE || n_blocks > GPUPOOL_MAX_BLOCKS)
        return error_set(err, GPUPOOL_E_LIMIT, "a bundle of %" PRIu64 " blocks and %s is beyond the limits", n_blocks,
                         size_text(size).chars);
    if (device_check(settings->device, err) != 0)
        return (int)err->status;
    if (settings->commit_ready && size > settings->device->limit)
        return error_set(err, GPUPOOL_E_NO_MEMORY, "bundle '%s' of %s could never be loaded: the limit on %s is %s",
                         draft->title->name, size_text(size).chars, settings->device->name,
                         size_text(settings->device->limit).chars);
    forget_memory(author);
    draft->request = request;
    draft->size = size;
    draft->n_blocks = n_blocks;
    draft->timeout_ms = timeout_ms;
    return claim_memory(draft, settings->commit_ready ? NODE_HOST : settings->kind, err);
}

/* The bundle's own record comes last: that one write is the commit, as far as a restart can tell. */
static int persist(struct bundle *bundle, struct error *err)
{
    struct registry *registry = bundle_registry(bundle);
    int rc = ledger_store_fd(registry->core->ledger, bundle_id(bundle), bundle->catalog, err);

    if (rc == 0)
        rc = registry->hooks.save_reader(draft_author(bundle), err);
    if (rc == 0)
        rc = registry->hooks.save_bundle(bundle, err);
    return rc != 0 ? error_append(err, "; bundle '%s' was not committed", bundle->title->name) : 0;
}

static int publish(struct bundle *bundle, struct error *err)
{
    struct title *title = bundle->title;

    if (title->current && !bundle->settings.replace)
        return draft_name_taken(title, err);
    bundle->version = title->last_version + 1;
    bundle->born = bundle->last_used = bundle->resident_since = now_ns();
    if (bundle->node->kind == NODE_HOST && may_sleep(&bundle->settings)) {
        node_unref(draft_author(bundle)->hold.node);
        draft_author(bundle)->hold.node = NULL;
    }

    int rc = persist(bundle, err);
    if (rc != 0) {
        bundle->version = 0;
        return rc;
    }
    if (title->current)
        bundle_retire(title->current, GPUPOOL_BUNDLE_REPLACED);
    title->current = bundle;
    title->last_version = bundle->version;
    title->loss = NULL;
    title->registry->hooks.grant(draft_author(bundle), bundle->request, false, false);
    title_announce(title);
    title_advance(title);
    return 0;
}

static bool sealing_step(struct task *task)
{
    struct sealing *sealing = container_of(task, struct sealing, task);
    int fd = sealing->node->backing.handle.fd;
    int seals = fcntl(fd, F_GET_SEALS);

    /* The last run of the daemon may have got this far. */
    if (seals < 0 || !(seals & F_SEAL_WRITE))
        sealing->status = host_seal(fd, &sealing->err);
    return true;
}

static void sealing_done(struct task *task)
{
    struct sealing *sealing = container_of(task, struct sealing, task);
    struct bundle *draft = sealing->draft;

    if (draft) {
        draft->sealing = NULL;
        if (sealing->status != 0 || publish(draft, &sealing->err) != 0)
            bundle_registry(draft)->hooks.answer(draft_author(draft)->hold.session, draft->request, &sealing->err);
    }
    node_unref(sealing->node);
    free(sealing);
}

static int start_sealing(struct bundle *draft, struct error *err)
{
    struct sealing *sealing = malloc(sizeof(*sealing));
    if (!sealing)
        return error_no_heap(err);
    *sealing = (struct sealing){
        .task = {.step = sealing_step, .done = sealing_done},
        .draft = draft,
        .node = node_ref(draft->node),
    };
    draft->sealing = sealing;
    worker_submit(draft->node->device->worker, &sealing->task);
    return 0;
}

int draft_commit(struct holder *author, uint64_t request, int *catalog, struct error *err)
{
    struct bundle *draft = author->bundle;

    if (draft->version != 0) {
        /* The answer was lost with the last run of the daemon. */
        bundle_registry(draft)->hooks.grant(author, request, false, false);
        return 0;
    }
    if (!draft->node || draft->catalog >= 0)
        return error_set(err, GPUPOOL_E_INVALID, "bundle '%s' has no memory yet, or a commit has been tried already",
                         draft->title->name);
    if (draft->node->absent)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "the memory of bundle '%s' did not survive the daemon's restart, or a failure of its driver; "
                         "close it and create it again",
                         draft->title->name);

    int rc = bundle_set_catalog(draft, *catalog, false, err);
    if (rc != 0)
        return rc;
    *catalog = -1;
    draft->request = request;
    return draft->node->kind == NODE_HOST ? start_sealing(draft, err) : publish(draft, err);
}
