/* A relay between this process's clients and a daemon, which writes down all that passes. There is one at a time. */
#pragma once

#include "tests/compat/recording.h"

void recorder_start(const char *own_socket, const char *daemon_socket);

/* Holds everything up while `interlude` runs, then hangs up on the clients, and begins again with what it returns. */
void recorder_cut(Recording__Recording *(*interlude)(void));

/* Once every client has gone. */
Recording__Recording *recorder_finish(void);
