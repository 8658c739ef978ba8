/* Names of bundles and channels, users and groups, as people type them. The daemon knows only numbers. */
#pragma once

#include <stdbool.h>

#include "common/error.h"

struct name {
    const char *text; /* points into what was given, past any "~USER/" */
    bool has_owner;   /* if not, it is the caller's */
    uint32_t owner;
};

/* Takes "NAME", "~/NAME", "~LOGIN/NAME" or "~UID/NAME". `kind` is "bundle" or "channel", for the message. */
int name_parse(const char *kind, const char *given, struct name *out, struct error *err);

/* Takes a group's name or a gid. */
int group_parse(const char *given, uint32_t *out, struct error *err);
