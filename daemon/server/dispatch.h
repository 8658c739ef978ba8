/* Hands each request to its handler. */
#pragma once

#include "daemon/server/client.h"

/* The rules whose breach ends the connection. */
int dispatch_check(const struct client *client, const Wire__Request *message, struct error *err);

/* On failure the caller replies with the error. `fds_lost`: the kernel dropped descriptors that came with it. */
int dispatch(struct client *client, struct request *request, bool fds_lost, struct error *err);
