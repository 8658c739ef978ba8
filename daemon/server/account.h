/* A job's accounts, as holds of its sessions and as records in the ledger. */
#pragma once

#include "daemon/core/account.h"
#include "daemon/server/server.h"

int account_handle_open(struct request *request, const Wire__OpenAccount *message, struct error *err);

/* Rebuilds one of an earlier run, and says whether the record was good. */
bool account_handle_record(struct server *server, struct session *session, const Wire__Record *record,
                           ledger_slot slot);

/* NULL unless the session has an account with this id. */
struct account *account_of_hold(struct session *session, uint64_t id);
