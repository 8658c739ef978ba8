/* Building, storing and reviving recordings. Everything in one is on the heap, as if it had been unpacked. */
#pragma once

#include "proto/link.h"
#include "tests/compat/recording.pb-c.h"
#include "tests/support/check.h"

enum {
    MAX_CONNECTIONS = 4
};

/* Appends a default message of this type to a repeated field, and returns it. */
#define APPEND(owner, field, type) message_append((void ***)&(owner)->field, &(owner)->n_##field, &type##__descriptor)
void *message_append(void ***items, size_t *count, const ProtobufCMessageDescriptor *type);
void *message_new(const ProtobufCMessageDescriptor *type);
ProtobufCBinaryData bytes_copy(const void *bytes, size_t size);

void recording_save(const Recording__Recording *recording, const char *path);
Recording__Recording *recording_load(const char *path);
void recording_free(Recording__Recording *recording);

const ProtobufCMessageDescriptor *body_type(const Recording__Message *message); /* NULL if it has no body */
void *body_unpack(const Recording__Message *message);                           /* NULL if that is garbled */

void file_capture(Recording__File *out, int fd);
/* Adds a run for each place where the file differs from `known`, which comes from file_blank(), and updates that. */
void file_capture_changes(Recording__File *out, int fd, uint64_t *known, size_t size);
uint64_t *file_blank(size_t size);

/* A pidfd is of this process. A socket's other end goes to *other_end if that is -1, and is closed otherwise. */
int file_revive(const Recording__File *file, int *other_end);

/* One sendmsg(), with the message's files revived. Says whether all of it went. */
bool message_send(int socket, const Recording__Message *message, int *other_end);

int listen_at(const char *path); /* replaces what is there */
