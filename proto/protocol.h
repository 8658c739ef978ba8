/* The messages, and the constants and encodings that both sides must agree on. */
#pragma once

#include <gpupool/ticket.h>
#include <stdbool.h>
#include <sys/un.h>

#include "common/error.h"
#include "common/job_terms.h"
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

#define JOB_VARIABLE "GPUPOOL_JOB"

/* The result borrows from *uuid. */
ProtobufCBinaryData uuid_to_wire(const struct uuid *uuid);
bool uuid_from_wire(ProtobufCBinaryData bytes, struct uuid *out);

/* NO_SIZE_LIMIT travels as an absent message. */
Wire__SizeSpec *size_spec_to_wire(struct size_spec spec, Wire__SizeSpec *out);
struct size_spec size_spec_from_wire(const Wire__SizeSpec *message);

struct described_terms {
    Wire__JobTerms terms;
    Wire__SizeSpec max_size;
};

/* Terms with the id 0 travel as an absent message. */
Wire__JobTerms *job_terms_to_wire(const struct job_terms *terms, struct described_terms *out);
struct job_terms job_terms_from_wire(const Wire__JobTerms *message);

/* `count` empty messages for a repeated field, and the pointers to them, in one block to free(). Or NULL. */
ProtobufCMessage **repeated_new(size_t count, const ProtobufCMessageDescriptor *type);

/* NULL, with GPUPOOL_E_PROTOCOL if the bytes are garbled, or GPUPOOL_E_SYSTEM if the heap is full. */
void *message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size, struct error *err);

gpupool_ticket ticket_make(uint64_t session, uint64_t share);
void ticket_split(const gpupool_ticket *ticket, uint64_t *session, uint64_t *share);

/* `path`, else $GPUPOOL_SOCKET, else the default. */
const char *socket_path_or_default(const char *path);
int socket_address(const char *path, struct sockaddr_un *out, struct error *err);
