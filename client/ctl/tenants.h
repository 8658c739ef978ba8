/* Named tenants, and what to call a user or a group that the daemon gives by number. */
#pragma once

#include <sys/types.h>

#include "client/ctl/command.h"
#include "common/text.h"

/* Those of the daemon's config; for a named tenant, only itself. Read call->reply->tenants, then call_end(). */
int tenants_list(struct invocation *ctl, struct call *call, struct error *err);

/* The daemon that the next two ask. Borrows the path. */
void tenants_use_socket(const char *socket);

/* A tenant's, user's or group's name, or else the number. */
struct text user_text(uid_t uid);
struct text group_text(gid_t gid);

/* The same for ~OWNER/NAME, where a user whose name a tenant has too must be given by number. */
struct text owner_text(gpupool *pool, uid_t uid);
