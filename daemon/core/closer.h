/*
 * The closer gets rid of descriptors that came from clients, on threads of its own, because closing one can take any
 * time. A socket with SO_LINGER waits for its peer, a file on a network waits for its server, and a Unix socket closes
 * every descriptor that lies unread in it.
 *
 * Each user has a few threads at most, so a close that hangs delays no other user, and its own only once several hang.
 * A close that merely lingers is interrupted. The closer belongs to the process, and nobody ever waits for it. Its
 * threads start when they are needed. Only if there is no memory or thread at all does the caller do the work itself.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "proto/tenant_name.h"

/* Takes a descriptor that this user sent. Accepts -1. */
void closer_close(tenant_id user, int fd);

/* Whether so many of the user's descriptors wait to be closed that no more should be taken from it. */
bool closer_is_behind(tenant_id user);

/* Takes a Unix stream socket. Its peer sees the hang-up at once. Accepts -1. */
void closer_hang_up(tenant_id user, int socket);

/* A skip reads bytes from a socket only to be rid of them, and has the kernel drop the descriptors among them. */
struct skip;

struct skipped {
    ssize_t size; /* or minus the errno */
    bool had_fds;
};

/* Skips on the calling thread, which is safe if the caller has copies of the descriptors. Overwrites the buffer. */
struct skipped skip_now(int socket, void *buffer, size_t size);

/* Borrows the socket until skip_finish() or skip_hang_up(). NULL if there is no memory. */
struct skip *skip_start(tenant_id user, int socket, size_t size);

/* If it is done, frees it and sets *out. */
bool skip_finish(struct skip *skip, struct skipped *out);

/* Takes the skip and its socket, as closer_hang_up() does. */
void skip_hang_up(struct skip *skip);
