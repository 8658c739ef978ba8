/* All that the caller may see of the daemon, fetched one part after another. */
#pragma once

#include "client/ctl/command.h"

struct snapshot {
    const Wire__Stats *stats;
    const Wire__Clients *clients; /* the largest holder first */
    gpupool_bundle_listing *bundles;
    gpupool_channel_info *channels;
    size_t n_channels;
    struct call stats_call, clients_call;
};

/* Connects if need be. `named` adds the bundles and channels. The snapshot may outlive the connection. */
int snapshot_take(struct invocation *ctl, bool named, struct snapshot *out, struct error *err);

/* Leaves it all zero, and accepts that. */
void snapshot_end(struct snapshot *snapshot);
