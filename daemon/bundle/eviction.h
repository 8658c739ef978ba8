/*
 * An eviction takes a bundle off its GPU for a demand. The bundle, now its *victim*, gets a host copy unless it has
 * one, and meanwhile its users are asked to unmap it. Nothing is freed until every victim of the demand is ready, so
 * the room appears all at once, and an eviction that is called off has cost the readers no more than mapping it again.
 *
 * A reader that wakes calls it off, unless it is *firm*: then new wakes wait. A firm eviction has a time limit, as a
 * reader may be unable to sleep until one of those wakes has been served.
 */
#pragma once

#include "daemon/bundle/bundle.h"

int evictions_init(struct registry *registry, struct error *err);

/* For a LOADED bundle that is no other demand's victim. On failure the bundle is left alone for a while. */
int eviction_begin(struct bundle *bundle, struct demand *demand, bool firm, struct error *err);

/* Accepts a bundle that is no victim. The demand's other victims are left for its next press to decide on. */
void eviction_end(struct bundle *bundle);

/* These two call off all of a demand's evictions, and have its owner think again. */
void evictions_end_all(struct registry *registry, struct demand *demand);
void eviction_call_off(struct bundle *bundle); /* accepts a bundle that is no victim */

/* Logs it, and keeps the daemon from choosing this bundle again at once. */
void eviction_note_failure(struct bundle *bundle, const struct error *err);

/* Call it after any change that may let an eviction finish, or stop it. */
void evictions_review_soon(struct registry *registry);

/* Tells the demand what is coming, after its victims have changed. */
void evictions_count(struct registry *registry, struct demand *demand);
