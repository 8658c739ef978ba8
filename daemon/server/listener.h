/* Accepts connections, and tells them why when the daemon has no descriptor left for them. */
#pragma once

#include "daemon/server/server.h"

/* Borrows the listening socket, which is a named tenant's or, if that is NULL, the daemon's own. */
int listener_new(struct server *server, int fd, const struct tenant *named, struct listener **out, struct error *err);
void listener_free(struct listener *listener); /* accepts NULL */

int listener_fd(const struct listener *listener);
