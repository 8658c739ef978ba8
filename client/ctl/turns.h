/* How bundles take turns on a GPU, as ls, top and stats show it. */
#pragma once

#include "client/ctl/command.h"
#include "client/ctl/output.h"

const char *holder_state_name(gpupool_holder_state state);

/*
 * "server (pid 12, waiting 3s), server (pid 14, asleep)", or "-". The state is left out where the bundle takes no
 * turns, and those who wait or keep others waiting come first. The caller frees it.
 */
char *holders_text(const gpupool_bundle_info *bundle);

/* Whether it may have to leave its GPU, or has a holder that sleeps. */
bool bundle_takes_turns(const gpupool_bundle_info *bundle);
size_t bundle_count_holders(const gpupool_bundle_info *bundle, gpupool_holder_state state);

/* Whether `holds` is true of any bundle, so that a table needs a column for it. */
bool listing_has(const gpupool_bundle_listing *listing, bool (*holds)(const gpupool_bundle_info *));

bool bundle_has_switched(const gpupool_bundle_info *bundle);
void table_switches(struct table *table, const gpupool_bundle_info *bundle); /* "12 in 340ms" */

/* One line for a GPU on which bundles have taken turns or wait to, and nothing for any other. */
bool device_has_turns(const Wire__DeviceStats *device);
void device_print_turns(FILE *out, const Wire__DeviceStats *device);
