/* The request that begins a stay, and the restart records of stays. */
#pragma once

#include "daemon/server/server.h"

int prolong_handle(struct request *request, struct error *err);

/*
 * Records the named stays, for a daemon that is stopping. Most stays last microseconds, so recording each as it begins
 * would slow every queue down, and keep the store busy with their descriptors.
 */
void prolong_save_all(struct server *server);

/* Says whether it could. */
bool prolong_restore(struct server *server, const Wire__StayRecord *saved, ledger_slot slot);
