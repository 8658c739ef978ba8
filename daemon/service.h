/* One run of the daemon, from its config to its exit, and its dealings with systemd and with signals. */
#pragma once

#include "daemon/config/config.h"

/* Serves until SIGTERM or SIGINT. GPUPOOL_E_INVALID is a failure that starting again would not mend. */
int service_run(const struct config_flags *flags, struct error *err);
