/*
 * A tenant's id is a uid, or else comes from the name that the daemon's config gives it. Both sides work that out, and
 * restart records hold it, so it never changes. It is the same on every machine.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef uint32_t tenant_id;

/*
 * Up to GPUPOOL_MAX_TENANT_NAME of a-z, 0-9, '-' and '_', with a letter first and a letter or digit last. Podman drops
 * a whole CDI file if one device's name ends otherwise.
 */
bool tenant_name_is_valid(const char *name);

/* At least 2^31, where Linux systems give out no uids, and never (uid_t)-1. */
tenant_id tenant_id_of_name(const char *name);

static inline bool tenant_may_be_named(tenant_id id)
{
    return id >> 31;
}
