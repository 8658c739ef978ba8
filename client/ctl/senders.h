/* The tickets that the daemon holds, by the session that sent them. */
#pragma once

#include "client/ctl/command.h"
#include "client/ctl/output.h"

/* The largest first. */
void senders_sort(Wire__Clients *clients);

json_t *senders_json(const Wire__Clients *clients);

/* Prints nothing if there is none. */
void senders_print(const Wire__Clients *clients);
