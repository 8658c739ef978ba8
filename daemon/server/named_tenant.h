/*
 * A named tenant is one that the config gives a socket: whoever connects there is that tenant. The socket is in the
 * ledger, so that its clients wait through a restart as all others do.
 *
 * One that has left the config keeps what it holds, and so its name. It is forgotten at a restart that finds nothing.
 */
#pragma once

#include "daemon/server/server.h"

/*
 * Opens and closes sockets as the config says. One that cannot be made is logged and tried again at the next call. It
 * does not stop the daemon, which the other tenants need.
 */
int named_tenants_serve(struct server *server, struct error *err);

bool named_tenant_restore(struct server *server, const Wire__TenantRecord *record, ledger_slot slot);

/* Before the ledger is freed. */
void named_tenants_free(struct server *server);

int named_tenants_handle_list(struct request *request, struct error *err);
