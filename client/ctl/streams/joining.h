/* What `send` and `receive` have in common before they open their channel. */
#pragma once

#include <gpupool/channel.h>

#include "client/ctl/command.h"

/* How long a wait in the library lasts, before the command looks at what else has happened. */
#define LOOK_UP_MS 100

// clang-format off
#define OPTIONS_OF_JOINING                                                                                             \
    {"group", "GROUP", "let this group open the channel"},                                                             \
    {"mode", "MODE", "octal, as for a file; default 600, or 640 with --group"},                                        \
    {"quiet", NULL, "show no rate on a terminal"}
// clang-format on

/* Reads --group and --mode, and leaves the rest at their defaults. */
int joining_read_options(const struct invocation *ctl, gpupool_channel_options *out, struct error *err);

/* Connects, and then catches the signals for a command that reads or writes `fd`. Call signals_release() at the end. */
int joining_connect(struct invocation *ctl, int fd, struct error *err);
