/* Page-locked host cells. The consumers of a process share one mapping, which the driver registers only once. */
#pragma once

#include "common/backend/gpu.h"

int pin_get(struct gpu *gpu, void *base, size_t size, bool read_only, struct error *err);
void pin_put(void *base);
