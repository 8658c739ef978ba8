/* Tickets need the connection's page of notes, through which freed shares come back, and its presence file. */
#pragma once

#include "client/lib/session/rpc.h"

/* Asks the daemon for both, unless this connection has them. */
int ticket_page_ensure(gpupool *pool, struct error *err);

/* Takes the ids of the shares that the daemon has returned, and says how many. Makes no system call. */
size_t ticket_page_take_returns(gpupool *pool, uint64_t ids[RETURNS_PER_PAGE]);
