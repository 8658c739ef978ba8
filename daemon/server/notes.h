/* The reading side of proto/notes.h. A client owns its reader. */
#pragma once

#include "daemon/server/client.h"

int notes_handle(struct client *client, uint64_t id, struct error *err);
void notes_free(struct note_reader *reader); /* accepts NULL */

/* The request with this id has been taken from the client's socket. Accepts NULL. */
void notes_invite(struct note_reader *reader, uint64_t id);

/* Handles the notes of every client that is invited. Not from within a handler. */
void notes_read_all(struct server *server);
