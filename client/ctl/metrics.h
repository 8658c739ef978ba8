/* The Prometheus text format, as node_exporter's textfile collector reads it. */
#pragma once

#include "client/ctl/snapshot.h"

/* The snapshot includes bundles and channels. */
void metrics_print(const struct snapshot *snapshot);
