#include "client/lib/grant.h"

#include <stdio.h>

/* Mapping a recycled node's pages at once is several times cheaper than faulting them in, but is wasted if unused. */
#define MAX_POPULATED (32 * MIB)

static int map_reply(gpupool *pool, struct call *call, struct grant *out, struct error *err)
{
    const Wire__Memory *memory = call->reply->memory;
    bool populate = memory->recycled && memory->node && memory->node->size <= MAX_POPULATED;
    struct grant grant = {.id = call->request.id, .run = call->run};

    int rc = mapping_get(pool, memory, call, populate ? MAP_NODE_POPULATE : 0, &grant.mapping, &grant.device, err);
    call_end(call);
    if (rc != 0)
        rpc_release(pool, grant.id, 0);
    else
        *out = grant;
    return rc;
}

static bool is_by_handle(const struct call *call)
{
    return call->reply->memory->node && call->reply->memory->node->kind == WIRE__KIND__KIND_IPC;
}

/* Records what the driver made of an IPC handle. Says whether it is one that refuses them all, as far as we know. */
static bool note_ipc_result(gpupool *pool, struct device *device, int rc, const struct error *err)
{
    pthread_mutex_lock(&pool->lock);
    device->ipc_works |= rc == 0;
    bool refused = rc == GPUPOOL_E_DRIVER && !device->ipc_works;
    if (refused && device->has_vmm)
        snprintf(device->ipc_refusal, sizeof(device->ipc_refusal), "%.*s", PROTOCOL_MAX_TEXT, err->text);
    pthread_mutex_unlock(&pool->lock);
    return refused;
}

/* What has become of a lease's IPC handle, if it had one that did not open. */
enum mishap {
    MISHAP_NONE,
    MISHAP_REFUSED,
    MISHAP_STALE,
};

static int lease_once(gpupool *pool, struct device *device, const struct lease_wish *wish, struct grant *out,
                      enum mishap *mishap, struct error *err)
{
    struct call call = {CALL_INIT, .lasting = true, .slow = true, .expect = WIRE__REPLY__BODY_MEMORY};
    Wire__Lease lease = WIRE__LEASE__INIT;
    char refusal[sizeof(device->ipc_refusal)];

    pthread_mutex_lock(&pool->lock);
    memcpy(refusal, device->ipc_refusal, sizeof(refusal));
    pthread_mutex_unlock(&pool->lock);

    lease.device = uuid_to_wire(&device->uuid);
    lease.min_size = wish->min_size;
    lease.size = wish->size;
    lease.sharing = device_sharing(pool, device);
    lease.timeout_ms = wish->no_wait ? 0 : pool->options.alloc_timeout_ms;
    lease.replaces = wish->replaces;
    lease.n_replaces = wish->n_replaces;
    lease.ipc_refusal = refusal;
    call.request.body_case = WIRE__REQUEST__BODY_LEASE;
    call.request.lease = &lease;
    call.is_moot = wish->is_moot;
    call.arg = wish->arg;

    int rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;
    bool by_handle = is_by_handle(&call);
    rc = map_reply(pool, &call, out, err);
    if (by_handle && note_ipc_result(pool, device, rc, err))
        *mishap = MISHAP_REFUSED;
    else if (rc == GPUPOOL_E_NO_DAEMON)
        *mishap = MISHAP_STALE;
    if (rc == 0 && (out->device != device || out->mapping->view.size < wish->min_size)) {
        grant_end(pool, out, 0);
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon lent a node other than the one asked for");
    }
    return rc;
}

int grant_lease(gpupool *pool, struct device *device, const struct lease_wish *wish, struct grant *out,
                struct error *err)
{
    enum mishap mishap = MISHAP_NONE;

    for (size_t i = 0; i < wish->n_replaces; i++)
        rpc_forget(pool, wish->replaces[i]);
    int rc = lease_once(pool, device, wish, out, &mishap, err);
    if (mishap == MISHAP_STALE)
        rc = lease_once(pool, device, wish, out, &mishap, err);
    if (mishap == MISHAP_REFUSED && device_sharing(pool, device) == WIRE__SHARING__SHARING_VMM)
        rc = lease_once(pool, device, wish, out, &mishap, err);
    else if (mishap == MISHAP_REFUSED)
        error_append(err, "; the driver refuses IPC handles from another user or pid namespace: set sharing = vmm");

    /* In case the request never left. */
    for (size_t i = 0; rc != 0 && i < wish->n_replaces; i++)
        rpc_release(pool, wish->replaces[i], 0);
    return rc;
}

/* A forced kind is a statement that this process cannot, or must not, use the other. */
static int check_kind(gpupool *pool, const struct call *call, struct error *err)
{
    const Wire__Node *node = call->reply->memory->node;
    Wire__Kind unwanted = pool->options.sharing == GPUPOOL_SHARING_VMM ? WIRE__KIND__KIND_IPC : WIRE__KIND__KIND_VMM;

    if (!node || pool->options.sharing == GPUPOOL_SHARING_AUTO || node->kind != unwanted)
        return 0;
    return error_set(err, GPUPOOL_E_INVALID,
                     "the ticket's memory is shared by %s, which this context's sharing option rules out; give both "
                     "processes the same option, or set sharing = vmm in the daemon's config",
                     is_by_handle(call) ? "IPC handle" : "VMM descriptor");
}

int grant_attach(gpupool *pool, uint64_t open_id, struct grant *out, struct error *err)
{
    struct call call = {CALL_INIT, .lasting = true, .expect = WIRE__REPLY__BODY_MEMORY};
    Wire__Attach attach = WIRE__ATTACH__INIT;

    attach.open = open_id;
    call.request.body_case = WIRE__REQUEST__BODY_ATTACH;
    call.request.attach = &attach;
    int rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;
    rc = check_kind(pool, &call, err);
    if (rc != 0) {
        call_end(&call);
        rpc_release(pool, call.request.id, 0);
        return rc;
    }

    bool by_handle = is_by_handle(&call);
    rc = map_reply(pool, &call, out, err);
    if (by_handle && rc == 0)
        note_ipc_result(pool, out->device, rc, err);
    else if (by_handle && rc == GPUPOOL_E_DRIVER)
        error_append(err, "; the ticket's memory is shared by IPC handle, which this process's driver refuses: set "
                          "sharing = vmm in the sender's options or the daemon's config");
    else if (rc == GPUPOOL_E_NO_DAEMON)
        rc = error_set(err, GPUPOOL_E_NOT_FOUND, "the ticket no longer works: the daemon that issued it went away");
    return rc;
}

void grant_end(gpupool *pool, struct grant *grant, unsigned flags)
{
    rpc_release(pool, grant->id, flags | mapping_put(grant->mapping));
    grant->mapping = NULL;
}
