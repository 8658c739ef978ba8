/* Accepts connections, and tells them why when the daemon has no descriptor left for them. */
#pragma once

#include "daemon/server/server.h"

/* Borrows the listening socket. */
int listener_new(struct server *server, int fd, struct listener **out, struct error *err);
void listener_free(struct listener *listener); /* accepts NULL */
