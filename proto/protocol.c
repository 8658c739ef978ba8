#include "proto/protocol.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base.h"

ProtobufCBinaryData uuid_to_wire(const struct uuid *uuid)
{
    return (ProtobufCBinaryData){.len = uuid_is_host(uuid) ? 0 : sizeof(uuid->bytes), .data = (uint8_t *)uuid->bytes};
}

bool uuid_from_wire(ProtobufCBinaryData bytes, struct uuid *out)
{
    *out = (struct uuid){0};
    if (bytes.len == sizeof(out->bytes))
        memcpy(out->bytes, bytes.data, bytes.len);
    return bytes.len == 0 || bytes.len == sizeof(out->bytes);
}

Wire__SizeSpec *size_spec_to_wire(struct size_spec spec, Wire__SizeSpec *out)
{
    wire__size_spec__init(out);
    out->value = spec.value;
    out->is_share = spec.is_share;
    return spec.value == NO_SIZE_LIMIT.value ? NULL : out;
}

struct size_spec size_spec_from_wire(const Wire__SizeSpec *message)
{
    if (!message)
        return NO_SIZE_LIMIT;
    return (struct size_spec){.value = message->is_share ? min_u64(message->value, WHOLE_SHARE) : message->value,
                              .is_share = message->is_share};
}

Wire__JobTerms *job_terms_to_wire(const struct job_terms *terms, struct described_terms *out)
{
    wire__job_terms__init(&out->terms);
    out->terms.id = terms->id;
    out->terms.max_size = size_spec_to_wire(terms->max_size, &out->max_size);
    out->terms.revision = terms->revision;
    out->terms.started_ns = terms->started_ns;
    out->terms.is_runner = terms->is_runner;
    return terms->id != 0 ? &out->terms : NULL;
}

struct job_terms job_terms_from_wire(const Wire__JobTerms *message)
{
    if (!message)
        return (struct job_terms){0};
    return (struct job_terms){.id = message->id,
                              .max_size = size_spec_from_wire(message->max_size),
                              .revision = message->revision,
                              .started_ns = message->started_ns,
                              .is_runner = message->is_runner};
}

ProtobufCMessage **repeated_new(size_t count, const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage **pointers =
        (ProtobufCMessage **)reallocarray(NULL, count + 1, sizeof(ProtobufCMessage *) + type->sizeof_message);

    for (size_t i = 0; pointers && i < count; i++) {
        pointers[i] = (void *)((char *)(pointers + count) + i * type->sizeof_message);
        protobuf_c_message_init(type, pointers[i]);
    }
    return pointers;
}

/* Notes a failure, which protobuf-c does not tell from a garbled message. */
static void *checked_alloc(void *out_of_heap, size_t size)
{
    void *memory = malloc(size);

    *(bool *)out_of_heap |= !memory;
    return memory;
}

static void plain_free(void *arg, void *memory)
{
    (void)arg;
    free(memory);
}

void *message_unpack(const ProtobufCMessageDescriptor *type, const uint8_t *bytes, size_t size, struct error *err)
{
    bool out_of_heap = false;
    ProtobufCAllocator allocator = {.alloc = checked_alloc, .free = plain_free, .allocator_data = &out_of_heap};
    void *message = protobuf_c_message_unpack(type, &allocator, size, bytes);

    if (!message && out_of_heap)
        error_set(err, GPUPOOL_E_SYSTEM, "%s has no heap memory left to decode a message",
                  program_invocation_short_name);
    else if (!message)
        error_set(err, GPUPOOL_E_PROTOCOL, "a message of type %s is garbled", type->short_name);
    return message;
}

/* Share ids are consecutive. Folding one into the session's half keeps a mistyped ticket from naming its neighbour. */
static uint64_t ticket_mask(uint64_t share)
{
    return share * UINT64_C(0x9e3779b97f4a7c15);
}

gpupool_ticket ticket_make(uint64_t session, uint64_t share)
{
    uint64_t halves[2] = {session ^ ticket_mask(share), share};
    gpupool_ticket ticket;

    memcpy(ticket.bytes, halves, sizeof(halves));
    return ticket;
}

void ticket_split(const gpupool_ticket *ticket, uint64_t *session, uint64_t *share)
{
    uint64_t halves[2];

    memcpy(halves, ticket->bytes, sizeof(halves));
    *session = halves[0] ^ ticket_mask(halves[1]);
    *share = halves[1];
}

const char *socket_path_or_default(const char *path)
{
    if (!path || !*path)
        path = secure_getenv("GPUPOOL_SOCKET");
    return path && *path ? path : GPUPOOL_DEFAULT_SOCKET;
}

int socket_address(const char *path, struct sockaddr_un *out, struct error *err)
{
    size_t length = strlen(path);

    if (length >= sizeof(out->sun_path))
        return error_set(err, GPUPOOL_E_INVALID,
                         "the socket path is too long: it has %zu bytes and Linux allows %zu; choose a shorter one "
                         "than %.200s",
                         length, sizeof(out->sun_path) - 1, path);
    *out = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(out->sun_path, path, length + 1);
    return 0;
}
