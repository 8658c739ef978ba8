/* What the kernel says about the process at the other end of a socket. None of it comes from that process's memory. */
#pragma once

#include "daemon/core/session.h"

/* Fills in all but `admin`. The caller frees peer->groups, also after a failure. */
int peer_identify(int socket, struct peer *peer, struct error *err);

/*
 * For a peer that is still unknown, once its socket is readable. It goes by the credentials that came with the first
 * message, which the kernel vouches for.
 */
int peer_identify_sender(int socket, struct peer *peer, struct error *err);

/*
 * After either of those. On a named tenant's socket the peer becomes that tenant, and its uid and groups count for
 * nothing. `of_socket` is NULL for the daemon's own socket.
 */
int peer_assign_tenant(struct peer *peer, const struct core *core, const struct tenant *of_socket, struct error *err);

/* Root or the daemon's own user, with the daemon's pid namespace, uids and root file system. */
bool peer_is_admin(const struct peer *peer);

/*
 * Gives a descriptor for program_watch(). That is *pidfd, which it then sets to -1, if the kernel says that it is the
 * peer's; it fails if it is another's. If pidfd is NULL, or the kernel does not say, it opens one by the peer's pid.
 */
int peer_open_process(const struct peer *peer, int *pidfd, int *out, struct error *err);

/* Empty if it cannot be read. */
void peer_read_cgroup(const struct peer *peer, char out[SESSION_TEXT_SIZE]);
