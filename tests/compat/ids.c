#include "tests/compat/ids.h"

#include <stdlib.h>
#include <string.h>

static const uint64_t *find(const struct ids *ids, uint64_t recorded)
{
    for (size_t i = 0; i < ids->count; i++)
        if (ids->pairs[i].recorded == recorded)
            return &ids->pairs[i].actual;
    return NULL;
}

bool ids_learn(struct ids *ids, uint64_t recorded, uint64_t actual)
{
    const uint64_t *known = find(ids, recorded);

    if (known)
        return *known == actual;
    /* A small number is a mask or a count, and would be found all over the place. */
    if (recorded <= UINT32_MAX || ids->count == MAX_IDS)
        return recorded == actual;
    ids->pairs[ids->count].recorded = recorded;
    ids->pairs[ids->count++].actual = actual;
    return true;
}

void ids_translate(const struct ids *ids, ProtobufCBinaryData bytes)
{
    for (size_t at = 0; at + sizeof(uint64_t) <= bytes.len; at++) {
        uint64_t word;
        memcpy(&word, bytes.data + at, sizeof(word));
        const uint64_t *actual = find(ids, word);
        if (actual) {
            memcpy(bytes.data + at, actual, sizeof(word));
            at += sizeof(word) - 1;
        }
    }
}

static void translate_tickets(const struct ids *ids, ProtobufCBinaryData bytes)
{
    for (size_t at = 0; at + sizeof(gpupool_ticket) <= bytes.len; at++) {
        gpupool_ticket *ticket = (gpupool_ticket *)(bytes.data + at);
        uint64_t session, share;
        ticket_split(ticket, &session, &share);
        const uint64_t *actual = find(ids, session);
        if (actual && share > UINT32_MAX)
            *ticket = ticket_make(*actual, share);
    }
}

bool ids_send(const struct ids *ids, int socket, const Recording__Message *message, int *other_end)
{
    Recording__Message copy = *message;

    copy.body = bytes_copy(message->body.data, message->body.len);
    translate_tickets(ids, copy.body);
    ids_translate(ids, copy.body);
    bool sent = message_send(socket, &copy, other_end);
    free(copy.body.data);
    return sent;
}
