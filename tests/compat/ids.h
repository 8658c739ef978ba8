/* Ids differ from run to run. Every one is a fixed64, so it can be replaced without decoding what surrounds it. */
#pragma once

#include "tests/compat/recording.h"

enum {
    MAX_IDS = 128
};

/* All zero is empty. */
struct ids {
    struct {
        uint64_t recorded, actual;
    } pairs[MAX_IDS];
    size_t count;
};

/* False if the recorded id is known to stand for another. */
bool ids_learn(struct ids *ids, uint64_t recorded, uint64_t actual);

void ids_translate(const struct ids *ids, ProtobufCBinaryData bytes);

/* Sends a copy with the ids of this run, in its tickets too. Otherwise as message_send(). */
bool ids_send(const struct ids *ids, int socket, const Recording__Message *message, int *other_end);
