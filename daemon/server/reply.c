#include "daemon/server/reply.h"

#include <assert.h>

#include "daemon/server/client.h"

void reply_send(struct session *session, uint64_t id, struct reply *reply)
{
    reply->message.id = id;
    if (session->client)
        client_send_reply(session->client, &reply->message, reply->fds, reply->n_fds);
}

void reply_ok(struct session *session, uint64_t id)
{
    reply_send(session, id, &(struct reply){REPLY_INIT});
}

void reply_error(struct session *session, uint64_t id, const struct error *err)
{
    struct reply reply = {REPLY_INIT};

    reply.message.status = err->status;
    reply.message.error = (char *)err->text;
    reply_send(session, id, &reply);
}

void event_send(struct session *session, const Wire__Event *event)
{
    if (session->client)
        client_send_event(session->client, event);
}

void device_describe(const struct device *device, Wire__Device *out)
{
    wire__device__init(out);
    out->uuid = uuid_to_wire(&device->uuid);
    out->name = (char *)device->name;
    out->model = device->gpu ? device->gpu->model : "shared memory";
    out->size = device->size;
    out->limit = device->limit;
    out->unavailable = (char *)device->unavailable;
    out->has_vmm = device->gpu && device->gpu->has_vmm;
}

void node_describe(const struct node *node, Wire__Node *out)
{
    wire__node__init(out);
    out->id = node_id(node);
    out->device = uuid_to_wire(&node->device->uuid);
    out->kind = (Wire__Kind)node->kind;
    out->size = node->size;
    out->tenant = node->tenant->id;
}

Wire__Memory *memory_describe(const struct node *node, struct reply *reply, struct described_memory *out)
{
    const struct node_handle *handle = &node->backing.handle;

    wire__memory__init(&out->memory);
    node_describe(node, &out->node);
    out->memory.node = &out->node;
    out->memory.recycled = node->recycled;
    if (node->kind == NODE_IPC) {
        out->memory.ipc_handle = (ProtobufCBinaryData){.len = sizeof(handle->ipc), .data = (uint8_t *)handle->ipc};
    } else if (handle->fd >= 0) {
        assert(reply->n_fds < PROTOCOL_MAX_FDS);
        out->memory.fd_index = reply->n_fds;
        reply->fds[reply->n_fds++] = handle->fd;
    }
    return &out->memory;
}
