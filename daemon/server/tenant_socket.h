/*
 * The files of a named tenant's socket. Any uid in the tenant's containers must be able to connect, and the machine's
 * other users must not. A socket's own mode cannot say both, so it is open to all and lies behind a closed folder:
 *
 *     SOCKET                        a link to the socket
 *     SOCKET.d/                     the guard, which has the access that the config gives
 *     SOCKET.d/mount/               what a container mounts, and so reaches without passing the guard
 *     SOCKET.d/mount/gpupool.sock   the socket
 *
 * The folders are never removed, since a running container would keep the old one. A container may be able to write to
 * the folder that it mounts, so the daemon follows no name in there.
 */
#pragma once

#include "daemon/config/config.h"

struct tenant_socket {
    char path[TENANT_SOCKET_SIZE];
    int fd;         /* listens; or -1 */
    uint64_t inode; /* of the socket's file */
    int guard;      /* the folder, locked; or -1 */
};

#define TENANT_SOCKET_INIT .fd = -1, .guard = -1

/* Makes the folders and the link at socket->path, or mends them, and applies the tenant's mode and group. */
int tenant_socket_prepare(struct tenant_socket *socket, const struct config_tenant *tenant, struct error *err);

/* After that: whether socket->fd can still be reached through its file. */
bool tenant_socket_is_reachable(const struct tenant_socket *socket);

/* After that too: sets socket->fd, which must be -1, to a new socket. */
int tenant_socket_listen(struct tenant_socket *socket, struct error *err);

/* Removes the link and the socket's file, unless another socket has taken its place. */
void tenant_socket_unlink(const struct tenant_socket *socket);

/* Closes the guard, so that another tenant or daemon can have the path. */
void tenant_socket_unlock(struct tenant_socket *socket);

/* The absolute path of the folder for containers, for free(); or NULL. */
char *tenant_socket_mount(const struct tenant_socket *socket);

/* Fails if this process plainly could not make a socket there. It changes nothing. */
int tenant_socket_check_place(const char *path, struct error *err);
