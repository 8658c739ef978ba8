/*
 * A client is one connection: a socket for requests and replies and, once it has said hello, a session and a socket for
 * events. It is read in short turns, and not at all while it has replies that it has not taken.
 *
 * It is *stalled*, and not read either, while it has left the closer or the store too much to do.
 */
#pragma once

#include "daemon/server/intake.h"
#include "daemon/server/server.h"

/* A link, and the event that waits for room in its socket. */
struct outlet {
    struct link link;
    struct event *writable;
};

struct client {
    struct server *server;
    struct list link;           /* in server->clients */
    struct peer peer;           /* until the session takes it */
    const struct tenant *named; /* whose socket it came by, or NULL */
    struct tenant *greeter;     /* counts the connection until it has a session */
    struct session *session;    /* NULL before the hello */

    struct outlet replies, events;
    struct intake intake;
    struct list withheld; /* replies that wait for the store */
    unsigned n_withheld;
    const Wire__Request *handling; /* while its handler runs */
    struct list opens;             /* of other clients, which wait for the end of its stall */
    struct note_reader *notes;     /* NULL until it asks for a page */
    uint64_t notes_due;            /* see notes_read_due(); 0 if none are */
    struct event *readable;
    struct event *turn;     /* for messages that have been read and not handled, and for closing */
    struct event *unshared; /* gathers ended shares into one event */
    uint64_t consumed;      /* bytes of requests handled */
    unsigned protocol;      /* the version that was agreed at the hello */
    unsigned n_waiting;     /* requests for figures that have not been answered */
    unsigned stall_ms;      /* how long its last stall lasted; 0 if it has been read since */
    bool paused, stalled, failed;
};

/* Takes the socket. A connection that cannot be served is told why, and closed. */
void client_accept(struct server *server, const struct tenant *named, int fd);

/* Tells the reason to a connection that has no client, and closes it. */
void client_turn_away(int fd, const struct error *err);

/* Sets *passed to -1 if it takes it. */
int client_set_event_socket(struct client *client, int *passed, struct error *err);

/* These never block, and never free the client: one that cannot be written to is closed from the event loop. */
void client_send_reply(struct client *client, const Wire__Reply *reply, const int *fds, unsigned n_fds);
void client_send_packed(struct client *client, struct packed *reply); /* takes it */
void client_send_event(struct client *client, const Wire__Event *event);

/* Handles its requests for one turn, and says whether none is left for now. Not from within a handler. */
bool client_catch_up(struct client *client);

/* Handles a packed request that came as a note. */
void client_handle_note(struct client *client, const uint8_t *bytes, size_t size);

/* Closes the connection, and leaves its session to the caller. */
void client_free(struct client *client);
