/*
 * What a device does unasked: it frees nodes that have been idle for long, gives up a GPU's context once that has had
 * no node for as long, and watches keep_free. With none of these to do, it has no timer.
 */
#pragma once

#include "daemon/core/device.h"

int upkeep_new(struct device *device, struct error *err);
void upkeep_free(struct upkeep *upkeep); /* accepts NULL */

/* The free list, the count of nodes or the config has changed. */
void upkeep_schedule(struct device *device);

/* The worker is using the GPU's context, or has just done so. */
void upkeep_note_use(struct device *device);
