/* Every command of gpupoolctl. */
#pragma once

#include "client/ctl/command.h"

extern const struct command stats_command, clients_command, top_command, release_command, evict_command, doctor_command;
extern const struct command run_command, limit_command, cdi_command;
extern const struct command load_command, ls_command, cat_command, save_command, spill_command, rm_command;
extern const struct command send_command, receive_command;
