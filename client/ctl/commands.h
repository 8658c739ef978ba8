/* Every command of gpupoolctl. */
#pragma once

#include "client/ctl/command.h"

extern const struct command stats_command __attribute__((weak)), clients_command __attribute__((weak)),
    top_command __attribute__((weak)), release_command __attribute__((weak)), evict_command __attribute__((weak)),
    doctor_command __attribute__((weak));
extern const struct command load_command __attribute__((weak)), ls_command __attribute__((weak)),
    cat_command __attribute__((weak)), save_command __attribute__((weak)), spill_command __attribute__((weak)),
    rm_command __attribute__((weak));
