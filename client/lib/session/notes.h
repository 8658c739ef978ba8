/* This side of the page in proto/notes.h. Without a page, every request simply goes through the socket. */
#pragma once

#include "proto/notes.h"
#include "proto/protocol.h"

/* Part of a connection, and under its lock. */
struct note_writer {
    struct note_page *page;
    uint64_t last_sent; /* the id of the last request that went to the socket */
};

enum note_result {
    NOTE_LEFT,
    NOTE_UNSEEN,  /* it was left, but the daemon may have stopped looking: send any request to wake it */
    NOTE_REFUSED, /* send the request through the socket */
};

/* Borrows the descriptor. Says whether the page could be mapped. */
bool notes_open(struct note_writer *writer, int fd);
void notes_close(struct note_writer *writer);

enum note_result notes_leave(struct note_writer *writer, const Wire__Request *request);

/* The shares that the daemon has returned. */
struct returns {
    uint64_t ids[RETURNS_PER_PAGE];
    size_t count;
    bool has_more; /* the page had no room for others; the daemon fills it again before it answers any request */
};

void notes_take_returns(struct note_writer *writer, struct returns *out);
