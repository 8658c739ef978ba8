/* Decodes and checks bundle requests, and ties the registry to the server. */
#include <stdlib.h>
#include <string.h>

#include "daemon/bundle/describe.h"
#include "daemon/bundle/draft.h"
#include "daemon/bundle/eviction.h"
#include "daemon/bundle/host_copy.h"
#include "daemon/bundle/records.h"
#include "daemon/bundle/sleep_handlers.h"
#include "daemon/bundle/victims.h"
#include "daemon/server/reply.h"
#include "proto/object_name.h"

struct bundles {
    struct server *server;
    struct registry registry;
};

static int read_source_key(const char *given, char out[GPUPOOL_MAX_NAME + 1], struct error *err)
{
    int rc = source_key_check(given, err);

    if (rc == 0)
        memcpy(out, given, strlen(given) + 1);
    return rc;
}

static int read_settings(const struct request *request, const Wire__BundleSettings *given, struct intent *intent,
                         struct error *err)
{
    struct bundle_settings *out = &intent->settings;

    if (!given || (unsigned)given->sharing > WIRE__SHARING__SHARING_VMM)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the bundle's settings are missing, or name no known sharing");
    *out = (struct bundle_settings){
        .replace = given->replace,
        .spillable = given->spillable,
        .commit_ready = given->commit_ready,
        .may_sleep = given->may_sleep,
        .ttl_ms = min_u64(given->ttl_ms, INT64_MAX),
    };

    intent->sharing = (gpupool_sharing)given->sharing;
    intent->given.group = given->has_group;
    intent->given.mode = given->mode != 0;
    intent->given.spillable = given->spillable || given->not_spillable;
    intent->given.ttl = given->ttl_ms != 0 || given->no_ttl;

    int rc = server_device(request->server, given->device, &out->device, err);
    /* A conflict is refused at once, but a GPU that is away is not, as an open may wait for it. */
    if (rc == 0 && device_is_available(out->device))
        rc = device_choose_kind(out->device, intent->sharing, &out->kind, err);
    if (rc == 0)
        rc = access_init(&out->access, request->session, given->has_group, given->group, given->mode, err);
    return rc != 0 ? rc : read_source_key(given->source_key, out->source_key, err);
}

static int read_title(struct registry *registry, const struct request *request, const Wire__BundleName *name,
                      struct title **out, struct error *err)
{
    if (!name)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the request names no bundle");

    int rc = name_check("bundle", name->text, err);
    if (rc != 0)
        return rc;
    return title_get(registry, name->has_owner ? name->owner : request->session->peer.tenant, name->text, out, err);
}

static int handle_create(struct registry *registry, struct request *request, const Wire__BundleCreate *create,
                         struct error *err)
{
    struct intent intent = {.kind = INTENT_CREATE};
    struct title *title;
    int rc = read_title(registry, request, create->name, &title, err);

    if (rc == 0 && title->owner != request->session->peer.tenant)
        rc = error_set(err, GPUPOOL_E_DENIED,
                       "%s cannot create a bundle under the names of %s; create its own, with a group and mode",
                       tenant_text(registry->core, request->session->peer.tenant).chars, title_owner(title).chars);
    if (rc == 0)
        rc = read_settings(request, create->settings, &intent, err);
    return rc != 0 ? rc : waiter_start(title, request->session, request->message->id, &intent, err);
}

static int handle_open(struct registry *registry, struct request *request, const Wire__BundleOpen *open,
                       struct error *err)
{
    struct intent intent = {
        .kind = open->or_create ? INTENT_OPEN_OR_CREATE : INTENT_OPEN,
        .id = open->id,
        .other_than = open->other_than,
        .no_load = open->no_load,
        .catalog_only = open->catalog_only,
        .may_sleep = open->may_sleep,
        .timeout_ms = open->timeout_ms,
        .alloc_timeout_ms = open->alloc_timeout_ms,
    };
    struct title *title;
    int rc = read_title(registry, request, open->name, &title, err);

    if (rc == 0)
        rc = read_source_key(open->source_key, intent.source_key, err);
    if (rc == 0 && open->check_device)
        rc = server_device(request->server, open->device, &intent.device, err);
    if (rc == 0 && open->or_create)
        rc = read_settings(request, open->or_create, &intent, err);
    intent.settings.replace = true; /* whatever has the name when the loader wins is stale */
    return rc != 0 ? rc : waiter_start(title, request->session, request->message->id, &intent, err);
}

static int find_author(const struct request *request, uint64_t id, struct holder **out, struct error *err)
{
    struct hold *hold = hold_find(request->session, id, &holder_type);

    if (!hold || !container_of(hold, struct holder, hold)->bundle)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "the daemon does not know this draft, which did not survive a restart or a lost connection; "
                         "close it and create it again");
    *out = container_of(hold, struct holder, hold);
    return 0;
}

static int handle_allocate(struct request *request, const Wire__BundleAllocate *allocate, struct error *err)
{
    struct holder *author;
    int rc = find_author(request, allocate->draft, &author, err);
    if (rc != 0)
        return rc;
    return draft_allocate(author, request->message->id, allocate->size, allocate->n_blocks, allocate->alloc_timeout_ms,
                          err);
}

static int handle_commit(struct request *request, const Wire__BundleCommit *commit, struct error *err)
{
    struct holder *author;

    if (request->n_fds != 1)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a commit carries one descriptor, not %u", request->n_fds);

    int rc = find_author(request, commit->draft, &author, err);
    return rc != 0 ? rc : draft_commit(author, request->message->id, &request->fds[0], err);
}

static int handle_remove(struct registry *registry, struct request *request, const Wire__BundleName *name,
                         struct error *err)
{
    struct title *title;
    int rc = read_title(registry, request, name, &title, err);

    if (rc == 0)
        rc = title_remove(title, &request->session->peer, err);
    if (rc == 0)
        reply_ok(request->session, request->message->id);
    return rc;
}

static int handle_spill(struct registry *registry, struct request *request, const Wire__BundleName *name,
                        struct error *err)
{
    struct title *title;
    int rc = read_title(registry, request, name, &title, err);
    if (rc != 0)
        return rc;
    return waiter_start(title, request->session, request->message->id, &(struct intent){.kind = INTENT_SPILL}, err);
}

static int handle_list(struct registry *registry, struct request *request, const Wire__BundleName *name,
                       struct error *err)
{
    struct title *only = NULL;
    int rc = name->text[0] ? read_title(registry, request, name, &only, err) : 0;

    return rc != 0 ? rc : describe_listing(registry, only, request, err);
}

static int bundles_handle(void *state, struct request *request, struct error *err)
{
    struct registry *registry = &((struct bundles *)state)->registry;
    const Wire__BundleRequest *message = request->message->bundle;

    switch (message->body_case) {
    case WIRE__BUNDLE_REQUEST__BODY_CREATE:
        return handle_create(registry, request, message->create, err);
    case WIRE__BUNDLE_REQUEST__BODY_ALLOCATE:
        return handle_allocate(request, message->allocate, err);
    case WIRE__BUNDLE_REQUEST__BODY_COMMIT:
        return handle_commit(request, message->commit, err);
    case WIRE__BUNDLE_REQUEST__BODY_OPEN:
        return handle_open(registry, request, message->open, err);
    case WIRE__BUNDLE_REQUEST__BODY_REMOVE:
        return handle_remove(registry, request, message->remove, err);
    case WIRE__BUNDLE_REQUEST__BODY_SPILL:
        return handle_spill(registry, request, message->spill, err);
    case WIRE__BUNDLE_REQUEST__BODY_LIST:
        return handle_list(registry, request, message->list, err);
    case WIRE__BUNDLE_REQUEST__BODY_CHECK:
        return describe_news(request, err);
    case WIRE__BUNDLE_REQUEST__BODY_WATCH:
        return handle_watch(request, message->watch, err);
    case WIRE__BUNDLE_REQUEST__BODY_UNMAPPED:
        return handle_unmapped(request, message->unmapped);
    case WIRE__BUNDLE_REQUEST__BODY_WAKE:
        return handle_wake(request, message->wake, err);
    case WIRE__BUNDLE_REQUEST__BODY_MAP:
        return handle_map(request, message->map, err);
    case WIRE__BUNDLE_REQUEST__BODY_FILLED:
        return handle_filled(request, message->filled, err);
    default:
        return error_set(err, GPUPOOL_E_PROTOCOL, "this daemon does not know that bundle request; upgrade it");
    }
}

static int bundles_start(struct server *server, void **state, struct error *err)
{
    static const struct registry_hooks hooks = {
        .grant = describe_grant,
        .show = describe_catalog,
        .answer = describe_answer,
        .tell = describe_tell,
        .show_nodes = describe_nodes,
        .ask = describe_ask,
        .save_bundle = bundle_record_save,
        .save_reader = bundle_record_save_reader,
    };
    struct bundles *bundles = malloc(sizeof(*bundles));
    if (!bundles)
        return error_no_heap(err);
    bundles->server = server;
    *state = bundles;
    return registry_init(&bundles->registry, server->core, hooks, err);
}

static void bundles_stop(void *state)
{
    registry_clear(&((struct bundles *)state)->registry);
}

static bool bundles_restore(void *state, const Wire__Record *record, ledger_slot slot, struct session *session)
{
    struct bundles *bundles = state;

    return bundle_record_restore(bundles->server, &bundles->registry, record, slot, session);
}

static void bundles_restored(void *state)
{
    bundle_records_restored(&((struct bundles *)state)->registry);
}

static void bundles_make_room(void *state, struct demand *demand)
{
    struct registry *registry = &((struct bundles *)state)->registry;

    if (demand->device->gpu)
        victims_choose(registry, demand);
    else
        host_copies_make_room(registry, demand);
}

static void bundles_spare_victims(void *state, struct demand *demand)
{
    evictions_end_all(&((struct bundles *)state)->registry, demand);
}

static void bundles_explain(void *state, const struct refusal *refusal, struct error *err)
{
    victims_explain(&((struct bundles *)state)->registry, refusal, err);
}

static void bundles_device_changed(void *state, struct device *device)
{
    map_for_each(struct bundle, bundle, &((struct bundles *)state)->registry.bundles, link)
        if (bundle->settings.device == device)
            bundle_follow_device(bundle);
}

static int bundles_find_target(void *state, uint64_t id, const struct peer *asker, struct stay_target **out,
                               struct error *err)
{
    struct bundle *bundle = map_get(&((struct bundles *)state)->registry.bundles, id, struct bundle, link);

    /* Whoever may not read it does not learn its name from the error either. */
    if (!bundle || !bundle_is_whole(bundle) || bundle_state(bundle) != GPUPOOL_BUNDLE_LOADED ||
        (asker && access_check(bundle->tenant->core, &bundle->settings.access, asker, ACCESS_READ, "open", "bundle", "",
                               err) != 0))
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "no bundle that is loaded, and that this user may read, has this id");
    bundle->held.bundle = id;
    bundle->held.device = bundle->node->device;
    bundle->held.size = bundle->size;
    *out = &bundle->held;
    return 0;
}

const struct feature bundle_feature = {
    .start = bundles_start,
    .stop = bundles_stop,
    .free = free,
    .handle = bundles_handle,
    .restore = bundles_restore,
    .restored = bundles_restored,
    .make_room = bundles_make_room,
    .spare_victims = bundles_spare_victims,
    .explain_bundles = bundles_explain,
    .device_changed = bundles_device_changed,
    .find_target = bundles_find_target,
};
