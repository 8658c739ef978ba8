#include "client/lib/bundle/request.h"

#include <stdlib.h>

#include "client/lib/session/name.h"

int bundle_call(gpupool *pool, struct call *call, Wire__BundleRequest *request, Wire__BundleReply__BodyCase expect,
                struct error *err)
{
    bool empty = expect == WIRE__BUNDLE_REPLY__BODY__NOT_SET;

    call->request.body_case = WIRE__REQUEST__BODY_BUNDLE;
    call->request.bundle = request;
    call->expect = empty ? WIRE__REPLY__BODY__NOT_SET : WIRE__REPLY__BODY_BUNDLE;
    int rc = rpc_call(pool, call, err);
    if (rc != 0 || empty)
        return rc;

    const Wire__BundleReply *reply = call->reply->bundle;
    if (reply->body_case == expect && (expect != WIRE__BUNDLE_REPLY__BODY_GRANT || reply->grant->info))
        return 0;
    call_end(call);
    rpc_release(pool, call->request.id, 0);
    return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply does not answer the bundle request");
}

int bundle_name_to_wire(gpupool *pool, const char *given, Wire__BundleName *out, struct error *err)
{
    struct name name;
    int rc = name_parse(pool, "bundle", given, &name, err);

    if (rc == 0) {
        wire__bundle_name__init(out);
        out->text = (char *)name.text;
        out->has_owner = name.has_owner;
        out->owner = name.owner;
    }
    return rc;
}

static const char *put_text(char **at, const char *text)
{
    const char *copy = *at;

    *at = stpcpy(*at, text) + 1;
    return copy;
}

static size_t text_size(const Wire__BundleInfo *wire)
{
    size_t size =
        strlen(wire->name) + strlen(wire->device_name) + strlen(wire->source_key) + strlen(wire->unavailable) + 4;

    for (size_t i = 0; i < wire->n_holders; i++)
        size += strlen(wire->holders[i]->label) + strlen(wire->holders[i]->command) + 2;
    return size;
}

int bundle_info_from_wire(const Wire__BundleInfo *wire, const struct device *home, gpupool_bundle_info **info,
                          struct error *err)
{
    struct uuid uuid;

    if (!uuid_from_wire(wire->device, &uuid))
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon named a bundle's device by something that is no UUID");

    gpupool_bundle_info *made =
        malloc(sizeof(*made) + wire->n_holders * sizeof(gpupool_bundle_holder) + text_size(wire));
    if (!made)
        return error_no_heap(err);

    gpupool_bundle_holder *holders = (gpupool_bundle_holder *)(made + 1);
    char *text = (char *)(holders + wire->n_holders);
    int without_home = uuid_is_host(&uuid) ? GPUPOOL_HOST : GPUPOOL_DEVICE_UNSEEN;
    *made = (gpupool_bundle_info){
        .struct_size = sizeof(*made),
        .owner = wire->owner,
        .group = wire->group,
        .mode = wire->mode,
        .flags = wire->spillable ? GPUPOOL_BUNDLE_SPILLABLE : 0,
        .state = (gpupool_bundle_state)wire->state,
        .standing = (gpupool_bundle_standing)wire->standing,
        .version = wire->version,
        .size = wire->size,
        .reserved_bytes = wire->reserved_bytes,
        .n_blocks = wire->n_blocks,
        .device = home ? home->ordinal : without_home,
        .survives = wire->survives != 0,
        .ttl_ms = (int64_t)wire->ttl_ms,
        .age_ms = wire->age_ms,
        .idle_ms = wire->idle_ms,
        .holders = holders,
        .n_holders = wire->n_holders,
        .id = wire->id,
        .author = UINT32_MAX,
        .host_copy_bytes = wire->host_copy_bytes,
        .switches = wire->switches,
        .switch_ns = wire->switch_ns,
    };
    memcpy(made->device_uuid, uuid.bytes, sizeof(uuid.bytes));
    made->name = put_text(&text, wire->name);
    made->device_name = put_text(&text, wire->device_name);
    made->source_key = put_text(&text, wire->source_key);
    made->unavailable = put_text(&text, wire->unavailable);
    for (size_t i = 0; i < wire->n_holders; i++) {
        const Wire__BundleHolder *holder = wire->holders[i];

        holders[i] = (gpupool_bundle_holder){.pid = holder->pid,
                                             .uid = holder->uid,
                                             .references = holder->references,
                                             .state = (gpupool_holder_state)holder->state,
                                             .waiting_ms = holder->waiting_ms};
        holders[i].label = put_text(&text, holder->label);
        holders[i].command = put_text(&text, holder->command);
    }
    free(*info);
    *info = made;
    return 0;
}

const gpupool_bundle_info *bundle_listing_current(const gpupool_bundle_listing *listing)
{
    for (size_t i = 0; i < listing->count; i++)
        if (bundle_is_published(listing->bundles[i]))
            return listing->bundles[i];
    return NULL;
}
