/* The first exchange on a new socket. */
#pragma once

#include "client/lib/connection.h"

struct greeting {
    uint64_t id;
    Wire__Hello hello;
    char command[PROTOCOL_MAX_TEXT + 1];

    Wire__Reply *reply; /* on success these two are the caller's */
    int events_fd;
};

/* With the connection's lock held: lists the lasting holds. They must not be freed until the exchange is over. */
int greeting_prepare(gpupool *pool, struct greeting *greeting, struct error *err);

/*
 * Without it: connects the connection's link afresh, and says hello. Frees what prepare made.
 * If the wait for the reply is cut short, the hello stays in the link and the next exchange waits on. Hanging up could
 * come just after the daemon has resumed the session, and would end it.
 */
int greeting_exchange(gpupool *pool, struct greeting *greeting, struct wait *wait, uint64_t deadline,
                      struct error *err);
