/* What the variants of allocating and freeing have in common. */
#pragma once

#include "client/lib/pool/refill.h"

/* Memory that no stream has work left on. */
int memory_alloc_ready(gpupool *pool, int device, size_t size, enum barrier_use barrier, void **out, struct error *err);

/* A free whose order is ORDER_NONE or ORDER_ALL, and so names no stream. */
int memory_free_unordered(gpupool *pool, void *ptr, uint64_t order_id, struct error *err);
