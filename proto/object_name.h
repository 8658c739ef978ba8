/* What the name of a bundle or a channel may be. Both sides check it. */
#pragma once

#include "common/error.h"

/* The name has no "~USER/". `kind` is "bundle" or "channel", for the message. */
int name_check(const char *kind, const char *name, struct error *err);

/* A bundle's source key, which may be empty. */
int source_key_check(const char *key, struct error *err);
