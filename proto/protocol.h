/* The messages, and the constants and encodings that both sides must agree on. */
#pragma once

#include <gpupool/ticket.h>
#include <stdbool.h>
#include <sys/un.h>

#include "common/error.h"
#include "common/uuid.h"
#include "proto/gpupool.pb-c.h"

enum {
    PROTOCOL_VERSION = 2,
    PROTOCOL_MAX_REQUEST = 4 << 20, /* bytes */
    PROTOCOL_MAX_REPLY = 256 << 20,
    PROTOCOL_MAX_FDS = 8,      /* in one message */
    PROTOCOL_MAX_TEXT = 255,   /* bytes in a label, a command or a name */
    PROTOCOL_FREE_SHARES = 64, /* a session's shares that no quota can refuse, so that they need no reply */
};

/* The result borrows from *uuid. */
ProtobufCBinaryData uuid_to_wire(const struct uuid *uuid);
bool uuid_from_wire(ProtobufCBinaryData bytes, struct uuid *out);

/* `count` empty messages for a repeated field, and the pointers to them, in one block to free(). Or NULL. */
ProtobufCMessage **repeated_new(size_t count, const ProtobufCMessageDescriptor *type);

/* NULL, with GPUPOOL_E_PROTOCOL if the bytes are garbled, or GPUPOOL_E_SYSTEM if the heap is full. */
void *message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size, struct error *err);

gpupool_ticket ticket_make(uint64_t session, uint64_t share);
void ticket_split(const gpupool_ticket *ticket, uint64_t *session, uint64_t *share);

/* `path`, else $GPUPOOL_SOCKET, else the default. */
const char *socket_path_or_default(const char *path);
int socket_address(const char *path, struct sockaddr_un *out, struct error *err);
