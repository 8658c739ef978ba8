/* A job's requests for a higher charge, or for a reservation. */
#pragma once

#include "daemon/server/server.h"

int pledge_handle(struct request *request, const Wire__Charge *message, struct error *err);

/* For server->jobs_returned. They all join the line before its next pass, so that it serves them in order. */
void pledges_start_early(struct server *server);
