/* What a daemon is handed at its start: its socket, and the descriptors that the last run left in the store. */
#pragma once

#include "daemon/core/ledger.h"

/* Takes those that systemd has passed. The store program's come from store_connection_open(). */
int passed_fds_receive(struct passed_fds *passed, struct error *err);

/*
 * Closes those that nobody has taken. A stored descriptor that the ledger does not know could pin GPU memory for good,
 * so the store is told to drop it too. A daemon that has failed to start passes no outbox, and changes nothing.
 */
void passed_fds_free(struct passed_fds *passed, struct outbox *outbox);
