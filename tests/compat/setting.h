/* The daemon that recordings are made with, and played to. Nothing in it depends on the machine or on a timer. */
#pragma once

#include "tests/support/daemon.h"

#define RECORDED_SETTING                                                                                               \
    ((struct daemon_options){.managed = true,                                                                          \
                             .max_size = "64M",                                                                        \
                             .idle_timeout = "10min",                                                                  \
                             .sharing = "",                                                                            \
                             .config = "[daemon]\ngpus = none\n"})
