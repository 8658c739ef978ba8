/* Connecting: the first exchange on a new socket. */
#pragma once

#include "client/lib/session/connection.h"

/*
 * With the connection's lock held, which it drops while it waits: connects, unless the connection is up.
 * If the wait for the reply is cut short, the hello stays in the link and the next call waits on. Hanging up could come
 * just after the daemon has resumed the session, and would end it.
 */
int connection_ensure(gpupool *pool, uint64_t deadline, struct error *err);
