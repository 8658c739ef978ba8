/* Who may use a named object: its owner, group and mode, as for a file. Administrators may do anything. */
#pragma once

#include "daemon/core/session.h"

enum {
    ACCESS_READ = 04,
    ACCESS_WRITE = 02,
    ACCESS_DEFAULT_MODE = 0600,
};

struct access {
    tenant_id owner;
    gid_t group;
    mode_t mode;
};

/*
 * For an object that the session creates. A mode of 0 is private. Without `has_group` the group is the session's own.
 * A named tenant is the only member of a group with its id, which anybody may name in order to let that tenant in.
 */
int access_init(struct access *out, const struct session *session, bool has_group, uint32_t group, uint32_t mode,
                struct error *err);

/* `rights` are ACCESS_*. The owner, who could make the object again with any mode, always has them all. */
bool access_allows(const struct access *access, const struct peer *peer, unsigned rights);

/* Fails with GPUPOOL_E_DENIED: "uid 7 may not VERB KIND '~OWNER/NAME'", with the group, the mode and a remedy. */
int access_check(const struct core *core, const struct access *access, const struct peer *peer, unsigned rights,
                 const char *verb, const char *kind, const char *name, struct error *err);
