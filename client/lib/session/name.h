/* Names of bundles and channels, users and groups, as people type them. Requests have only numbers. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

struct name {
    const char *text; /* points into what was given, past any "~USER/" */
    bool has_owner;   /* if not, it is the caller's */
    uint32_t owner;
};

/* Takes "NAME", "~/NAME", "~TENANT/NAME", "~LOGIN/NAME" or "~UID/NAME". `kind` is "bundle" or "channel". */
int name_parse(gpupool *pool, const char *kind, const char *given, struct name *out, struct error *err);

/* Takes a tenant's name, a group's name or a gid. */
int group_parse(gpupool *pool, const char *given, uint32_t *out, struct error *err);
