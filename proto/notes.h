/*
 * Notes are Share and Release requests that a busy client leaves in a page of shared memory instead of the socket, so
 * that they do not wake the daemon. Nobody can tell the difference: the daemon reads every note that is due before it
 * handles any request from anyone.
 *
 * The daemon *invites* notes by naming the last request that it has taken from the socket. A client leaves one only
 * while that is also the last that it has sent, so a note never overtakes. It then looks at the invitation again; if
 * that has been withdrawn meanwhile, it sends any request. The daemon withdraws first, and then reads once more.
 * It invites only a few clients at a time, since it has to look at each one's page for every request.
 *
 * The daemon returns ended shares through the page too, as far as they fit, before it handles each request. If some lie
 * there for long, it sends an empty Unshared event. From protocol version 2 on, they come in no other way.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum {
    NOTE_SIZE = 64,
    NOTES_PER_PAGE = 55,
    RETURNS_PER_PAGE = 64,
};

struct note {
    uint8_t size;
    uint8_t bytes[NOTE_SIZE - 1]; /* a packed Request */
};

struct note_page {
    _Atomic uint64_t invitation; /* the daemon's: a request's id, or 0 */
    _Atomic uint64_t n_read;     /* the daemon's */
    _Atomic uint64_t n_written;  /* the client's */
    _Atomic uint64_t n_returned; /* the daemon's */
    _Atomic uint64_t n_taken;    /* the client's */
    _Atomic uint64_t has_more;   /* the daemon's: 1 if its last filling of `returns` left shares out */
    uint64_t reserved[2];
    uint64_t returns[RETURNS_PER_PAGE]; /* ids of shares; the Nth is at N % RETURNS_PER_PAGE */
    struct note notes[NOTES_PER_PAGE];  /* note N is at N % NOTES_PER_PAGE */
};

_Static_assert(sizeof(struct note_page) == 4096, "the layout is part of the protocol");
