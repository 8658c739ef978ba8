#include "daemon/bundle/records.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/bundle/host_copy.h"
#include "daemon/log.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"
#include "proto/object_name.h"

static Wire__Record record_of(Wire__BundleRecord *body)
{
    Wire__Record record = WIRE__RECORD__INIT;

    record.body_case = WIRE__RECORD__BODY_BUNDLE;
    record.bundle = body;
    return record;
}

static Wire__Node *describe_if_any(const struct node *node, Wire__Node *out)
{
    if (!node)
        return NULL;
    node_describe(node, out);
    return out;
}

int bundle_record_save(struct bundle *bundle, struct error *err)
{
    struct bundle_settings *settings = &bundle->settings;
    Wire__BundleSaved saved = WIRE__BUNDLE_SAVED__INIT;
    Wire__BundleRecord body = WIRE__BUNDLE_RECORD__INIT;
    Wire__Record record = record_of(&body);
    Wire__Node node, host_copy;

    saved.id = bundle_id(bundle);
    saved.name = (char *)bundle->title->name;
    saved.owner = settings->access.owner;
    saved.group = settings->access.group;
    saved.mode = settings->access.mode;
    saved.version = bundle->version;
    saved.last_version = bundle->title->last_version;
    saved.standing = (Wire__BundleStanding)bundle->standing;
    saved.device = uuid_to_wire(&settings->device->uuid);
    saved.kind = (Wire__Kind)settings->kind;
    saved.node = describe_if_any(bundle->node, &node);
    saved.host_copy = describe_if_any(bundle->host_copy, &host_copy);
    saved.size = bundle->size;
    saved.n_blocks = bundle->n_blocks;
    saved.spillable = settings->spillable;
    saved.ttl_ms = settings->ttl_ms;
    saved.source_key = settings->source_key;
    saved.committed_ns = bundle->born;
    saved.last_used_ns = bundle->last_used;
    saved.lost = bundle->lost;
    saved.replace = settings->replace;
    saved.commit_ready = settings->commit_ready;
    saved.may_sleep = settings->may_sleep;
    body.body_case = WIRE__BUNDLE_RECORD__BODY_BUNDLE;
    body.bundle = &saved;
    return record_write(bundle_registry(bundle)->core, &bundle->slot, &record, err);
}

int bundle_record_save_reader(struct holder *reader, struct error *err)
{
    Wire__BundleSavedReader saved = WIRE__BUNDLE_SAVED_READER__INIT;
    Wire__BundleRecord body = WIRE__BUNDLE_RECORD__INIT;
    Wire__Record record = record_of(&body);
    Wire__Node node;

    saved.bundle = bundle_id(reader->bundle);
    saved.node = describe_if_any(reader->hold.node, &node);
    body.body_case = WIRE__BUNDLE_RECORD__BODY_READER;
    body.reader = &saved;
    return record_hold(&reader->hold, &record, err);
}

static int read_settings(struct server *server, const Wire__BundleSaved *saved, struct bundle_settings *out,
                         struct error *err)
{
    *out = (struct bundle_settings){
        .access = {.owner = saved->owner, .group = saved->group, .mode = saved->mode},
        .kind = (enum node_kind)saved->kind,
        .replace = saved->replace,
        .spillable = saved->spillable,
        .commit_ready = saved->commit_ready,
        .may_sleep = saved->may_sleep,
        .ttl_ms = saved->ttl_ms,
    };
    snprintf(out->source_key, sizeof(out->source_key), "%s", saved->source_key);

    int rc = name_check("bundle", saved->name, err);
    if (rc == 0)
        rc = record_device(server, saved->device, &out->device, err);
    if (rc != 0)
        return rc;
    if (saved->id == 0 || (saved->version == 0 && saved->standing != WIRE__BUNDLE_STANDING__BUNDLE_CURRENT) ||
        max_u64(saved->version, saved->last_version) > INT64_MAX || saved->mode > 0777 ||
        (unsigned)saved->standing > GPUPOOL_BUNDLE_REMOVED || (unsigned)saved->kind > NODE_VMM ||
        (out->kind == NODE_HOST) != !out->device->gpu)
        return error_set(err, GPUPOOL_E_PROTOCOL, "its record makes no sense");
    return 0;
}

static int read_node(struct server *server, const Wire__BundleSaved *saved, const struct bundle_settings *settings,
                     struct node **out, struct error *err)
{
    struct node *node = record_restore_node(server, saved->node, NODE_BUNDLE);

    if (!node || node->size < saved->size || node->tenant->id != saved->owner ||
        (node->kind != NODE_HOST && node->device != settings->device)) {
        node_unref(node);
        return error_set(err, GPUPOOL_E_PROTOCOL, "its record names no fitting node");
    }
    *out = node;
    return 0;
}

/* The bundle is whole without it. */
static void restore_host_copy(struct server *server, struct bundle *bundle, const Wire__Node *saved)
{
    struct node *copy = record_restore_node(server, saved, NODE_BUNDLE);

    if (copy && copy->kind == NODE_HOST && !copy->absent && copy->size >= bundle->size &&
        copy->tenant == bundle->tenant && bundle->node->kind == NODE_VMM && bundle->settings.spillable)
        host_copy_set(bundle, copy);
    else
        node_unref(copy);
}

#define IN_RESTART(why) "the daemon's restart, as " why

/* NULL if it is whole, or else a title's loss. */
static const char *take_descriptors(struct bundle *bundle)
{
    struct error err;

    if (bundle->node->kind == NODE_IPC)
        return IN_RESTART("it was shared by CUDA IPC handles, which end with the daemon (sharing = vmm avoids that)");

    int catalog = bundle->node->absent ? -1 : ledger_take_fd(bundle_registry(bundle)->core->ledger, bundle_id(bundle));
    if (catalog < 0)
        return IN_RESTART("the store did not keep its descriptors");
    if (bundle_set_catalog(bundle, catalog, true, &err) != 0) {
        ledger_drop_fd(bundle_registry(bundle)->core->ledger, bundle_id(bundle));
        close(catalog);
        return IN_RESTART("its stored catalog was not a sealed memfd");
    }
    return NULL;
}

/* Of two versions that both claim the name, the higher was committed, and the daemon died before demoting the other. */
static void reclaim_name(struct bundle *bundle)
{
    struct title *title = bundle->title;

    if (bundle->version < title->last_version) {
        bundle_demote(bundle, GPUPOOL_BUNDLE_REPLACED);
        return;
    }
    if (title->current)
        bundle_demote(title->current, GPUPOOL_BUNDLE_REPLACED);
    title->loss = take_descriptors(bundle);
    if (!title->loss) {
        title->current = bundle;
        return;
    }
    log_warning("bundle '%s' of %s did not survive %s", title->name, title_owner(title).chars, title->loss);
    bundle->lost = true;
    bundle_demote(bundle, GPUPOOL_BUNDLE_REMOVED);
}

static int restore_bundle(struct server *server, struct registry *registry, const Wire__BundleSaved *saved,
                          ledger_slot slot, struct error *err)
{
    struct bundle_settings settings;
    struct node *node = NULL;
    struct title *title;
    struct bundle *bundle;

    if (map_find(&registry->bundles, saved->id))
        return error_set(err, GPUPOOL_E_PROTOCOL, "it is recorded twice");

    int rc = read_settings(server, saved, &settings, err);
    if (rc == 0 && (saved->node || saved->version != 0))
        rc = read_node(server, saved, &settings, &node, err);
    if (rc == 0)
        rc = title_get(registry, saved->owner, saved->name, &title, err);
    if (rc == 0)
        rc = bundle_new(title, saved->id, &settings, &bundle, err);
    if (rc != 0) {
        node_unref(node);
        return rc;
    }
    charge_force(&bundle->object, bundle->tenant, RESOURCE_OBJECTS, 1);
    bundle->slot = slot;
    bundle->node = node;
    bundle->version = saved->version;
    bundle->standing = (gpupool_bundle_standing)saved->standing;
    bundle->lost = saved->lost;
    bundle->size = saved->size;
    bundle->n_blocks = saved->n_blocks;
    bundle->born = saved->committed_ns;
    bundle->last_used = min_u64(saved->last_used_ns, registry->started);
    bundle->resident_since = registry->started;
    if (bundle->version != 0 && saved->host_copy)
        restore_host_copy(server, bundle, saved->host_copy);
    if (bundle->version == 0)
        charge_force(&bundle->catalog_descriptor, bundle->tenant, RESOURCE_DESCRIPTORS, 1);
    else if (bundle->standing == GPUPOOL_BUNDLE_CURRENT)
        reclaim_name(bundle);
    else
        take_descriptors(bundle); /* without them it only cannot be sent to another process */
    title->last_version = max_u64(title->last_version, max_u64(bundle->version, saved->last_version));
    return 0;
}

static bool restore_reader(struct server *server, struct registry *registry, const Wire__Record *record,
                           ledger_slot slot, struct session *session)
{
    const Wire__BundleSavedReader *saved = record->bundle->reader;
    struct bundle *bundle = map_get(&registry->bundles, saved->bundle, struct bundle, link);

    if (!bundle)
        return false;
    if (bundle->version == 0)
        return list_is_empty(&bundle->holders) && session->tenant == bundle->tenant &&
               reader_restore(bundle, bundle->node ? node_ref(bundle->node) : NULL, session, record->hold, slot);

    struct node *node = record_restore_node(server, saved->node, NODE_BUNDLE);
    bool has_unmapped = !saved->node && bundle->settings.kind == NODE_VMM;
    return (node || has_unmapped) && reader_restore(bundle, node, session, record->hold, slot);
}

bool bundle_record_restore(struct server *server, struct registry *registry, const Wire__Record *record,
                           ledger_slot slot, struct session *session)
{
    const Wire__BundleRecord *body = record->bundle;
    struct error err;

    if (session)
        return body->body_case == WIRE__BUNDLE_RECORD__BODY_READER &&
               restore_reader(server, registry, record, slot, session);
    if (body->body_case != WIRE__BUNDLE_RECORD__BODY_BUNDLE)
        return false;
    if (restore_bundle(server, registry, body->bundle, slot, &err) == 0)
        return true;
    log_warning("bundle '%s' of %s did not survive the restart: %s", body->bundle->name,
                tenant_text(registry->core, body->bundle->owner).chars, err.text);
    return false;
}

void bundle_records_restored(struct registry *registry)
{
    map_for_each(struct bundle, bundle, &registry->bundles, link)
        bundle_settle(bundle);
}
