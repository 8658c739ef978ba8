/* Making handles, and taking a draft to its commit. */
#include "client/lib/bundle/handle.h"
#include "client/lib/bundle/request.h"
#include "client/lib/fence/order.h"
#include "client/lib/session/fork.h"
#include "client/lib/session/name.h"
#include "client/lib/session/options.h"
#include "proto/object_name.h"

enum {
    KNOWN_FLAGS = GPUPOOL_BUNDLE_REPLACE | GPUPOOL_BUNDLE_SPILLABLE | GPUPOOL_BUNDLE_COMMIT_READY |
                  GPUPOOL_BUNDLE_NO_LOAD | GPUPOOL_BUNDLE_CHECK_DEVICE | GPUPOOL_BUNDLE_CATALOG_ONLY |
                  GPUPOOL_BUNDLE_KEEP_DESCRIPTOR | GPUPOOL_BUNDLE_NOT_SPILLABLE | GPUPOOL_BUNDLE_KEEP_DEVICE |
                  GPUPOOL_BUNDLE_MAY_SLEEP
};

/* What the caller asked for, checked. It borrows the caller's strings. */
struct arguments {
    gpupool_bundle_options options;
    Wire__BundleName name;
    struct device *home; /* NULL if any will do */
    Wire__BundleSettings settings;
};

static int read_arguments(gpupool *pool, const char *name, const gpupool_bundle_options *options, bool has_outputs,
                          struct arguments *out, struct error *err)
{
    int rc = context_check(pool, err);

    out->home = NULL;
    if (rc == 0 && !has_outputs)
        rc = error_set(err, GPUPOOL_E_INVALID, "the place for the bundle, or for must_load, is NULL");
    if (rc == 0)
        rc = options_read(&out->options, sizeof(out->options), options, err);
    if (rc != 0)
        return rc;
    if (out->options.flags & ~(uint32_t)KNOWN_FLAGS)
        return error_set(err, GPUPOOL_E_INVALID, "the bundle's flags 0x%x include some that gpupool %s does not know",
                         out->options.flags, GPUPOOL_VERSION);
    if (!out->options.source_key)
        out->options.source_key = "";
    rc = source_key_check(out->options.source_key, err);
    return rc != 0 ? rc : bundle_name_to_wire(pool, name, &out->name, err);
}

/* Leaves *device alone if no bundle has the name. */
static int find_home(gpupool *pool, const char *name, int *device, struct error *err)
{
    gpupool_bundle_listing *listing;
    struct device *home;

    int rc = gpupool_bundle_list(pool, name, &listing);
    if (rc != 0)
        return rc;
    const gpupool_bundle_info *info = bundle_listing_current(listing);
    if (info) {
        struct uuid uuid;

        memcpy(uuid.bytes, info->device_uuid, sizeof(uuid.bytes));
        rc = device_by_wire(pool, uuid_to_wire(&uuid), &home, err);
        if (rc == 0)
            *device = home->ordinal;
        else
            error_append(err, "; bundle '%s' is on %s, so name a device to put the new version elsewhere", name,
                         info->device_name);
    }
    gpupool_bundle_listing_free(listing);
    return rc;
}

static int read_settings(gpupool *pool, const char *name, int device, int *timeout_ms, struct arguments *asked,
                         struct error *err)
{
    const gpupool_bundle_options *options = &asked->options;
    Wire__BundleSettings *settings = &asked->settings;

    if ((options->flags & GPUPOOL_BUNDLE_SPILLABLE) && (options->flags & GPUPOOL_BUNDLE_NOT_SPILLABLE))
        return error_set(err, GPUPOOL_E_INVALID, "a bundle cannot be both spillable and not spillable");
    int rc = options->flags & GPUPOOL_BUNDLE_KEEP_DEVICE ? find_home(pool, name, &device, err) : 0;
    if (rc == 0)
        rc = device_await(pool, device, timeout_ms, &asked->home, err);
    if (rc != 0)
        return rc;
    wire__bundle_settings__init(settings);
    settings->device = uuid_to_wire(&asked->home->uuid);
    settings->sharing = (Wire__Sharing)pool->options.sharing;
    settings->mode = options->mode;
    settings->replace = (options->flags & GPUPOOL_BUNDLE_REPLACE) != 0;
    settings->spillable = (options->flags & GPUPOOL_BUNDLE_SPILLABLE) != 0;
    settings->commit_ready = (options->flags & GPUPOOL_BUNDLE_COMMIT_READY) != 0;
    settings->may_sleep = (options->flags & GPUPOOL_BUNDLE_MAY_SLEEP) != 0;
    settings->ttl_ms = options->ttl_ms > 0 ? (uint64_t)options->ttl_ms : 0;
    settings->not_spillable = (options->flags & GPUPOOL_BUNDLE_NOT_SPILLABLE) != 0;
    settings->no_ttl = options->ttl_ms < 0;
    settings->source_key = (char *)options->source_key;
    settings->has_group = options->group && *options->group;
    return settings->has_group ? group_parse(pool, options->group, &settings->group, err) : 0;
}

static int map_catalog(gpupool_bundle *bundle, const struct call *call, uint64_t node_size, struct error *err)
{
    uint32_t index = call->reply->bundle->grant->catalog_index;

    if (index >= call->n_reply_fds)
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon sent a bundle without its catalog");
    return catalog_map(&bundle->catalog, call->reply_fds[index], node_size, err);
}

static void take_node_fd(gpupool_bundle *bundle, struct call *call)
{
    int *fd = &call->reply_fds[call->reply->bundle->grant->memory->fd_index];

    bundle->node_fd = *fd;
    *fd = -1;
}

/* A handle of VMM memory has addresses of its own, since it sleeps and wakes by itself. */
static int attach_vmm(gpupool_bundle *bundle, const struct call *call, struct error *err)
{
    const Wire__BundleGrant *grant = call->reply->bundle->grant;
    struct mapping *mapping;

    int rc = device_by_wire(bundle->pool, grant->info->device, &bundle->home, err);
    if (rc == 0)
        rc = mapping_reserve(bundle->home, grant->info->size, &mapping, err);
    if (rc != 0)
        return rc;
    rc = grant->asleep ? 0 : mapping_attach(bundle->pool, mapping, grant->memory, call, err);
    if (rc == 0)
        rc = map_catalog(bundle, call, mapping->view.size, err);
    bundle_handle_set_mapping(bundle, mapping, bundle->home);
    return rc;
}

static int attach(gpupool_bundle *bundle, struct call *call, struct error *err)
{
    const Wire__BundleGrant *grant = call->reply->bundle->grant;
    struct mapping *mapping;
    struct device *device;

    if (grant->asleep || (grant->memory && grant->memory->node && grant->memory->node->kind == WIRE__KIND__KIND_VMM))
        return attach_vmm(bundle, call, err);
    int rc = mapping_get(bundle->pool, grant->memory, call, MAP_NODE_READ_ONLY, &mapping, &device, err);
    if (rc != 0)
        return rc;
    rc = map_catalog(bundle, call, mapping->view.size, err);
    if (mapping->kind == NODE_HOST && bundle->keeps_node_fd)
        take_node_fd(bundle, call);
    bundle_handle_set_mapping(bundle, mapping, device);
    if (grant->info->state == WIRE__BUNDLE_STATE__BUNDLE_LOADED)
        bundle->home = device;
    return rc;
}

static int take_catalog_only(gpupool_bundle *bundle, const struct call *call, struct error *err)
{
    bundle->stage = STAGE_OPEN;
    atomic_store(&bundle->current, false);
    return map_catalog(bundle, call, call->reply->bundle->grant->info->size, err);
}

/* Sends a create or an open. The handle is a reader's or a draft without blocks, as the daemon decides. */
static int begin(gpupool *pool, Wire__BundleRequest request, const struct arguments *asked, gpupool_bundle **out,
                 struct error *err)
{
    bool opening = request.body_case == WIRE__BUNDLE_REQUEST__BODY_OPEN;
    bool catalog_only = opening && request.open->catalog_only;
    struct call call = {CALL_INIT, .resumable = !catalog_only, .slow = true};
    uint64_t mark = bundle_news_mark(pool);
    gpupool_bundle *bundle = NULL;

    int rc = bundle_call(pool, &call, &request, WIRE__BUNDLE_REPLY__BODY_GRANT, err);
    if (rc != 0)
        return rc;

    const Wire__BundleInfo *info = call.reply->bundle->grant->info;
    bool is_reader = opening && !catalog_only && (info->version != 0 || !request.open->or_create);
    rc = bundle_handle_new(pool, call.request.id, &bundle, err);
    if (rc == 0) {
        bundle->home = asked->home;
        bundle->keeps_node_fd = (asked->options.flags & GPUPOOL_BUNDLE_KEEP_DESCRIPTOR) != 0;
        bundle->may_sleep =
            (asked->options.flags & GPUPOOL_BUNDLE_MAY_SLEEP) && !(asked->options.flags & GPUPOOL_BUNDLE_COMMIT_READY);
        if (catalog_only)
            rc = take_catalog_only(bundle, &call, err);
        else if (is_reader)
            rc = attach(bundle, &call, err);
    }
    if (rc == 0)
        rc = bundle_info_from_wire(info, bundle->home, &bundle->info, err);
    call_end(&call);
    if (rc != 0) {
        gpupool_bundle_close(bundle);
        return rc;
    }
    if (is_reader)
        bundle_handle_opened(bundle, mark);
    *out = bundle;
    return 0;
}

static int open_bundle(gpupool *pool, struct arguments *asked, int timeout_ms, bool or_create, gpupool_bundle **out,
                       struct error *err)
{
    Wire__BundleOpen open = WIRE__BUNDLE_OPEN__INIT;

    open.name = &asked->name;
    open.source_key = (char *)asked->options.source_key;
    open.id = or_create ? 0 : asked->options.id;
    open.other_than = asked->options.other_than;
    open.check_device = asked->home != NULL;
    if (asked->home)
        open.device = uuid_to_wire(&asked->home->uuid);
    open.no_load = (asked->options.flags & GPUPOOL_BUNDLE_NO_LOAD) != 0;
    open.may_sleep = (asked->options.flags & GPUPOOL_BUNDLE_MAY_SLEEP) != 0;
    open.catalog_only = !or_create && (asked->options.flags & GPUPOOL_BUNDLE_CATALOG_ONLY);
    open.or_create = or_create ? &asked->settings : NULL;
    open.timeout_ms = timeout_ms;
    open.alloc_timeout_ms = pool->options.alloc_timeout_ms;
    return begin(pool, BUNDLE_REQUEST(OPEN, .open = &open), asked, out, err);
}

gpupool_status gpupool_bundle_open(gpupool *pool, const char *name, const gpupool_bundle_options *options,
                                   gpupool_bundle **out)
{
    struct error *err = thread_error();
    struct arguments asked;

    int rc = read_arguments(pool, name, options, out, &asked, err);
    if (rc == 0 && (asked.options.flags & GPUPOOL_BUNDLE_CHECK_DEVICE))
        rc = device_await(pool, asked.options.device, &asked.options.timeout_ms, &asked.home, err);
    return rc != 0 ? rc : open_bundle(pool, &asked, asked.options.timeout_ms, false, out, err);
}

gpupool_status gpupool_bundle_open_or_create(gpupool *pool, const char *name, int device,
                                             const gpupool_bundle_options *options, int timeout_ms,
                                             gpupool_bundle **out, int *must_load)
{
    struct error *err = thread_error();
    struct arguments asked;

    int rc = read_arguments(pool, name, options, out && must_load, &asked, err);
    if (rc == 0)
        rc = read_settings(pool, name, device, &timeout_ms, &asked, err);
    if (rc == 0)
        rc = open_bundle(pool, &asked, timeout_ms, true, out, err);
    if (rc == 0)
        *must_load = (*out)->stage == STAGE_UNDEFINED;
    return rc;
}

static int map_draft(gpupool_bundle *bundle, struct call *call, struct error *err)
{
    const Wire__BundleGrant *grant = call->reply->bundle->grant;
    struct mapping *mapping;
    struct device *device;

    /* A child's copy of a writable mapping would block the seal. */
    int rc =
        mapping_get(bundle->pool, call->reply->bundle->grant->memory, call, MAP_NODE_NO_FORK, &mapping, &device, err);
    if (rc != 0)
        return rc;
    if (mapping->view.size < bundle->catalog.size)
        rc = error_set(err, GPUPOOL_E_PROTOCOL, "the daemon gave the bundle less memory than it asked for");
    if (rc == 0)
        rc = bundle_info_from_wire(grant->info, bundle->home, &bundle->info, err);
    if (rc != 0) {
        mapping_put(mapping);
        return rc;
    }
    if (mapping->kind == NODE_HOST)
        take_node_fd(bundle, call);
    bundle_handle_set_mapping(bundle, mapping, device);
    bundle->stage = STAGE_FILLING;
    return 0;
}

/* Gets the memory for the blocks in its catalog. */
static int allocate(gpupool_bundle *bundle, struct error *err)
{
    Wire__BundleAllocate allocation = WIRE__BUNDLE_ALLOCATE__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(ALLOCATE, .allocate = &allocation);
    struct call call = {CALL_INIT, .slow = true};

    allocation.draft = bundle->link.key;
    allocation.size = bundle->catalog.size;
    allocation.n_blocks = gpupool_bundle_block_count(bundle);
    allocation.alloc_timeout_ms = bundle->pool->options.alloc_timeout_ms;
    int rc = bundle_call(bundle->pool, &call, &request, WIRE__BUNDLE_REPLY__BODY_GRANT, err);
    if (rc == 0)
        rc = map_draft(bundle, &call, err);
    call_end(&call);
    if (rc != 0)
        catalog_forget_blocks(&bundle->catalog);
    return rc;
}

gpupool_status gpupool_bundle_define(gpupool_bundle *bundle, const gpupool_block_spec *specs, size_t n)
{
    struct error *err = thread_error();
    int rc = bundle_handle_check_stage(bundle, STAGE_UNDEFINED, __func__, err);

    if (rc == 0)
        rc = catalog_lay_out(&bundle->catalog, specs, n, err);
    return rc != 0 ? rc : allocate(bundle, err);
}

gpupool_status gpupool_bundle_create(gpupool *pool, const char *name, int device, const gpupool_block_spec *specs,
                                     size_t n, const gpupool_bundle_options *options, gpupool_bundle **out)
{
    struct error *err = thread_error();
    Wire__BundleCreate create = WIRE__BUNDLE_CREATE__INIT;
    gpupool_bundle *bundle = NULL;
    struct arguments asked;

    create.name = &asked.name;
    create.settings = &asked.settings;
    int rc = read_arguments(pool, name, options, out, &asked, err);
    if (rc == 0)
        rc = read_settings(pool, name, device, &(int){0}, &asked, err);
    if (rc == 0)
        rc = begin(pool, BUNDLE_REQUEST(CREATE, .create = &create), &asked, &bundle, err);
    if (rc == 0)
        rc = gpupool_bundle_define(bundle, specs, n);
    if (rc == 0)
        *out = bundle;
    else
        gpupool_bundle_close(bundle);
    return rc;
}

gpupool_status gpupool_bundle_set_metadata(gpupool_bundle *bundle, const char *key, const char *value)
{
    struct error *err = thread_error();
    bool undefined = bundle && bundle->stage == STAGE_UNDEFINED;

    int rc = bundle_handle_check_stage(bundle, undefined ? STAGE_UNDEFINED : STAGE_FILLING, __func__, err);
    if (rc != 0)
        return rc;
    if (!key || !value)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_bundle_set_metadata() was given a NULL key or value");
    return catalog_set_metadata(&bundle->catalog, key, value, err);
}

/* Lets the writer's own work finish, and gives up the right to write. */
static int finish_writing(gpupool_bundle *bundle, gpupool_stream stream, struct error *err)
{
    struct mapping *mapping = bundle->mapping;
    struct node_handle handle = {.fd = bundle->node_fd};

    int rc = mapping_check(mapping, "bundle", bundle->info->name, err);
    if (rc == 0)
        rc = stream_await(bundle->home->gpu, stream, err);
    if (rc == GPUPOOL_E_INTERRUPTED) {
        bundle->stage = STAGE_FILLING; /* a slice has ended, and the commit will be repeated */
        return rc;
    }
    if (rc == 0)
        rc = backend_of(mapping->kind)->set_access(&mapping->view, &handle, MAP_NODE_READ_ONLY | MAP_NODE_PEERS, err);
    if (!bundle->keeps_node_fd) {
        fd_close(bundle->node_fd);
        bundle->node_fd = -1;
    }
    return rc;
}

/* The bytes stay with the daemon, and the handle keeps nothing but addresses on the GPU. */
static int fall_asleep(gpupool_bundle *bundle, struct error *err)
{
    struct mapping *on_host = bundle->mapping, *on_gpu;

    int rc = mapping_reserve(bundle->home, bundle->catalog.size, &on_gpu, err);
    if (rc != 0)
        return rc;
    bundle_handle_set_mapping(bundle, on_gpu, bundle->home);
    mapping_put(on_host);
    fd_close(bundle->node_fd);
    bundle->node_fd = -1;
    return 0;
}

gpupool_status gpupool_bundle_commit(gpupool_bundle *bundle, gpupool_stream stream)
{
    struct error *err = thread_error();
    Wire__BundleCommit commit = WIRE__BUNDLE_COMMIT__INIT;
    Wire__BundleRequest request = BUNDLE_REQUEST(COMMIT, .commit = &commit);
    struct call call = {CALL_INIT, .fds = {-1}, .n_fds = 1, .slow = true};

    int rc = bundle_handle_check_stage(bundle, STAGE_FILLING, __func__, err);
    if (rc != 0)
        return rc;

    uint64_t mark = bundle_news_mark(bundle->pool);
    commit.draft = bundle->link.key;
    bundle->stage = STAGE_FAILED;
    rc = finish_writing(bundle, stream, err);
    if (rc == 0 && bundle->may_sleep && bundle->device != bundle->home)
        rc = fall_asleep(bundle, err);
    if (rc == 0)
        rc = catalog_save(&bundle->catalog, &call.fds[0], err);
    if (rc == 0)
        rc = bundle_call(bundle->pool, &call, &request, WIRE__BUNDLE_REPLY__BODY_GRANT, err);
    if (rc == 0)
        rc = bundle_info_from_wire(call.reply->bundle->grant->info, bundle->home, &bundle->info, err);
    if (rc == 0)
        bundle_handle_opened(bundle, mark);
    call_end(&call);
    fd_close(call.fds[0]);
    return rc;
}
