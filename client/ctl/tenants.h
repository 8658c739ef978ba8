/* Named tenants, and what to call a user or a group that the daemon gives by number. */
#pragma once

#include <sys/types.h>

#include "client/ctl/command.h"
#include "common/text.h"

/* Those of the daemon's config; for a named tenant, only itself. Read call->reply->tenants, then call_end(). */
int tenants_list(struct invocation *ctl, struct call *call, struct error *err);

/* This thread's look-ups use ctl->pool whenever it is connected. Without it, they find only names already known. */
void tenants_ask_through(const struct invocation *ctl);

/* A tenant's, user's or group's name, or else the number. A user whose name a tenant has too is given by number. */
struct text user_text(uid_t uid);
struct text group_text(gid_t gid);
