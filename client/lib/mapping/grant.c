#include "client/lib/mapping/grant.h"

#include <unistd.h>

/* Mapping a recycled node's pages at once is several times cheaper than faulting them in, but is wasted if unused. */
#define MAX_POPULATED (32 * MIB)

static int map_reply(gpupool *pool, struct call *call, struct grant *out, struct error *err)
{
    const Wire__Memory *memory = call->reply->memory;
    bool populate = memory->recycled && memory->node && memory->node->size <= MAX_POPULATED;
    struct grant grant = {.id = call->request.id, .generation = call->generation};

    int rc = mapping_get(pool, memory, call, populate ? MAP_NODE_POPULATE : 0, &grant.mapping, &grant.device, err);
    call_end(call);
    if (rc != 0)
        rpc_release(pool, grant.id, 0);
    else
        *out = grant;
    return rc;
}

static int lease_once(gpupool *pool, struct device *device, const struct lease_request *request, struct grant *out,
                      bool *daemon_left, struct error *err)
{
    struct call call = {CALL_INIT, .resumable = true, .slow = true, .expect = WIRE__REPLY__BODY_MEMORY};
    Wire__Lease lease = WIRE__LEASE__INIT;

    lease.device = uuid_to_wire(&device->uuid);
    lease.min_size = request->min_size;
    lease.size = request->size;
    lease.max_size = request->max_size;
    lease.timeout_ms = request->timeout_ms;
    lease.will_wait = pool->options.alloc_timeout_ms != 0 && request->timeout_ms == 0;
    lease.waited_ms = request->waited_ms;
    lease.thread = (uint32_t)gettid();
    lease.replaces = request->replaces;
    lease.n_replaces = request->n_replaces;
    call.request.body_case = WIRE__REQUEST__BODY_LEASE;
    call.request.lease = &lease;
    call.should_cancel = request->should_cancel;
    call.arg = request->arg;

    int rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;
    rc = map_reply(pool, &call, out, err);
    *daemon_left = rc == GPUPOOL_E_NO_DAEMON;
    if (rc == 0 && (out->device != device || out->mapping->view.size < request->min_size)) {
        grant_end(pool, out, 0);
        return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon lent a node other than the one asked for");
    }
    return rc;
}

int grant_lease(gpupool *pool, struct device *device, const struct lease_request *request, struct grant *out,
                struct error *err)
{
    bool daemon_left = false;

    for (size_t i = 0; i < request->n_replaces; i++)
        rpc_forget(pool, request->replaces[i]);
    int rc = lease_once(pool, device, request, out, &daemon_left, err);
    /* An IPC handle ends with the daemon that made it, and the next daemon can make another. */
    if (daemon_left)
        rc = lease_once(pool, device, request, out, &daemon_left, err);

    /* In case the request never left. */
    for (size_t i = 0; rc != 0 && i < request->n_replaces; i++)
        rpc_release(pool, request->replaces[i], 0);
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
                     node->kind == WIRE__KIND__KIND_IPC ? "IPC handle" : "VMM descriptor");
}

int grant_attach(gpupool *pool, uint64_t open_id, struct grant *out, struct error *err)
{
    struct call call = {CALL_INIT, .resumable = true, .expect = WIRE__REPLY__BODY_MEMORY};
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

    rc = map_reply(pool, &call, out, err);
    if (rc == GPUPOOL_E_NO_DAEMON)
        rc = error_set(err, GPUPOOL_E_NOT_FOUND, "the ticket no longer works: the daemon that issued it went away");
    return rc;
}

void grant_announce_end(gpupool *pool, const struct grant *last)
{
    rpc_release(pool, last->id, RELEASE_DRAINING);
}

void grant_end(gpupool *pool, struct grant *grant, unsigned flags)
{
    rpc_release(pool, grant->id, flags | mapping_put(grant->mapping));
    grant->mapping = NULL;
}
