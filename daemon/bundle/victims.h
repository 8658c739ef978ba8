/*
 * Which bundles make room on a GPU. Those that are asleep go first, the least recently used before the others. Only a
 * demand that has waited for `switch_after` gets bundles that are in use, and only those that have had as long on the
 * GPU. Nothing is evicted unless that makes enough room, and nothing that the room can be made without.
 */
#pragma once

#include "daemon/bundle/registry.h"
#include "daemon/core/demand.h"
#include "daemon/core/refusal.h"

/* See core_hooks. */
void victims_choose(struct registry *registry, struct demand *demand);
void victims_explain(struct registry *registry, const struct refusal *refusal, struct error *err);
