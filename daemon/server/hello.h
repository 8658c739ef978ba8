/* A connection's first request makes its session, or resumes the one that it had with an earlier run of the daemon. */
#pragma once

#include "daemon/server/client.h"

/* After a failure the client has no session, and must be closed. */
int hello_handle(struct client *client, struct request *request, struct error *err);
