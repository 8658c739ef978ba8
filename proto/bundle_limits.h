/* What the daemon demands of a catalog, which it otherwise treats as opaque. */
#pragma once

#include <fcntl.h>

#include "common/base.h"

/* More than the most blocks, tags, shapes and metadata that the API allows can fill. */
#define CATALOG_MAX_SIZE GIB

/* With these, what a reader has checked stays true, and its mapping never raises SIGBUS. */
#define CATALOG_SEALS (F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW)

/* Far beyond any device, and small enough that sums of sizes cannot wrap. */
#define BUNDLE_MAX_SIZE (UINT64_C(1) << 56)
