/* The reading side of proto/notes.h. A client owns its reader. */
#pragma once

#include "daemon/server/client.h"

int notes_handle(struct client *client, uint64_t id, struct error *err);
void notes_free(struct note_reader *reader); /* accepts NULL */

/* Handles every note that comes before the client's request with this id, and invites those that come after it. */
void notes_before_request(struct client *client, uint64_t id);

/* Handles the notes of every client that is invited. Not from within a handler. */
void notes_read_all(struct server *server);

/* Puts the client's ended shares in its page, as far as they fit, and tells it if any lie there. */
void notes_return_shares(struct note_reader *reader);
