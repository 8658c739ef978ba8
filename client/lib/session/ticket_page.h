/* Tickets need the connection's page of notes, through which freed shares come back, and its presence file. */
#pragma once

#include "client/lib/session/rpc.h"

/* Asks the daemon for both, unless this connection has them. */
int ticket_page_ensure(gpupool *pool, struct error *err);

/* Makes no system call. */
void ticket_page_take_returns(gpupool *pool, struct returns *out);
