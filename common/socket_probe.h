/*
 * Asks the kernel about a Unix socket by its inode, without having it open. A *probe* is a NETLINK_SOCK_DIAG socket. It
 * sees the network namespace in which it was made, whichever process it is passed to.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct socket_state {
    uint32_t peer;   /* the inode of the other end; 0 if that is closed, or has not been accepted */
    uint32_t unread; /* bytes that wait to be read from this end */
};

/* A descriptor, or -1 where the kernel has no such thing. */
int socket_probe_open(void);
bool socket_probe_is_one(int fd);

/* Never blocks. Gives 0, ENOENT if the socket has been closed, or another errno if the kernel does not say. */
int socket_probe_ask(int probe, uint32_t inode, struct socket_state *out);
