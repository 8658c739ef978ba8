/*
 * A bundle never changes, so a spillable one keeps its bytes on the host after a load, and later evictions copy
 * nothing. The GPU's driver process pins them at the first load, and they stay pinned for as long as the bundle has
 * them.
 */
#pragma once

#include "daemon/bundle/bundle.h"

/* A reference to a host node that the driver process may have pinned. The node is unpinned before that ends. */
struct pinning;

/* For a load of a READY bundle: a reference to its pinning, which is made if need be. NULL if it is not to be pinned.
 */
struct pinning *pinning_get(struct bundle *bundle);
void pinning_unref(struct pinning *pinning); /* accepts NULL */

/* Sets bundle->host_copy, which may be NULL, and counts it. Moves no reference. */
void host_copy_set(struct bundle *bundle, struct node *node);

/* Frees the copy of a LOADED bundle, if it has one. */
void host_copy_drop(struct bundle *bundle);

/* Drops copies for a demand on the host, least recently used first. */
void host_copies_make_room(struct registry *registry, struct demand *demand);
