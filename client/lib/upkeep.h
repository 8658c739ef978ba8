/*
 * Handing memory back without being told to: on the background thread when it has been idle or the daemon recalls it,
 * and in a call of the program's when that takes a barrier.
 */
#pragma once

#include "client/lib/pool/allocator.h"
#include "client/lib/session/background.h"

extern const struct listener upkeep_listener;

int upkeep_new(gpupool *pool, struct error *err);
void upkeep_free(gpupool *pool); /* accepts a context without it */

/* In a call of the program's: hands back all that the allocator does not use. Waits for the GPU work in the way. */
int upkeep_trim(struct allocator *allocator, struct error *err);

/* In a call of the program's: makes a barrier, and hands back what was waiting for one. */
int upkeep_synchronize(gpupool *pool, struct error *err);

/* The same, if it is due and no capture is known of. Makes the barrier only if something needs it. */
int upkeep_catch_up(gpupool *pool, struct error *err);

/* For a call that has itself just waited for the allocator's CUDA context: hands back what is idle or recalled. */
void upkeep_after_wait(struct allocator *allocator);
