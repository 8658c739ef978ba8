/* Has the daemon hold a ticket or a bundle for a receiver. */
#pragma once

#include <gpupool/binding.h>

#include "client/lib/session/session.h"

/* With `id`, the hold ends at a release of that. Without, it ends at the ticket's next open. */
int prolong(gpupool *pool, const gpupool_hold_options *options, uint64_t *id, struct error *err);
