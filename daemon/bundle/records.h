/* Bundles, drafts and their holders in the restart record. A waiter has none: its client asks again. */
#pragma once

#include "daemon/bundle/holder.h"
#include "daemon/server/server.h"

/* These two are the registry's hooks. */
int bundle_record_save(struct bundle *bundle, struct error *err);
int bundle_record_save_reader(struct holder *reader, struct error *err);

/* See feature.restore and feature.restored. */
bool bundle_record_restore(struct server *server, struct registry *registry, const Wire__Record *record,
                           ledger_slot slot, struct session *session);
void bundle_records_restored(struct registry *registry);
