/*
 * Sending to a session. None of these blocks, fails, or ends a hold: a session that cannot be written to is closed
 * later, from the event loop. They do nothing for a session that is not connected.
 */
#pragma once

#include "daemon/server/server.h"

struct reply {
    Wire__Reply message;
    int fds[PROTOCOL_MAX_FDS]; /* borrowed until reply_send() returns */
    unsigned n_fds;
};

#define REPLY_INIT .message = WIRE__REPLY__INIT

void reply_send(struct session *session, uint64_t id, struct reply *reply);
void reply_ok(struct session *session, uint64_t id);
void reply_error(struct session *session, uint64_t id, const struct error *err);
void event_send(struct session *session, const Wire__Event *event);

/* The results borrow from the device or the node. */
void device_describe(const struct device *device, Wire__Device *out);
void node_describe(const struct node *node, Wire__Node *out);

struct described_memory {
    Wire__Memory memory;
    Wire__Node node;
};

/* Also adds the node's descriptor, if it has one, to the reply, at memory.fd_index. */
Wire__Memory *memory_describe(const struct node *node, struct reply *reply, struct described_memory *out);
