/* The writing side of proto/notes.h. Without a page, every request simply goes through the socket. */
#pragma once

#include "client/lib/context.h"
#include "proto/notes.h"

/* Part of a connection, and under its lock. */
struct note_writer {
    struct note_page *page;
    uint64_t last_sent; /* the id of the last request that went to the socket */
    unsigned tickets;   /* given or opened on this connection */
};

/* Counts a ticket, and asks for a page once there have been enough to be worth it. Takes the connection's lock. */
void notes_count_ticket(gpupool *pool);

/* With the lock held. False if the caller has to send the request. */
bool notes_leave(gpupool *pool, const Wire__Request *request);

/* Takes the ids of the shares that the daemon has returned, and says how many. Takes the connection's lock. */
size_t notes_take_returns(gpupool *pool, uint64_t ids[RETURNS_PER_PAGE]);

void notes_close(struct note_writer *writer);
