/*
 * The program that `run` starts. It is the runner's child, in the runner's process group, so the terminal reaches it
 * directly. To everyone else the runner stands in for it: it passes signals on, stops with it, and ends as it does.
 */
#pragma once

#include "common/error.h"

struct program_end {
    int status;     /* as from waitpid() */
    int exec_errno; /* 0 if the program did start */
};

/*
 * Starts the program with this process's environment, and waits for its end. Only the main thread may call it, and
 * every other thread must have all signals blocked. Afterwards so has this one, and of the descriptors that the process
 * has inherited only standard error is open.
 */
int program_run(char **argv, void (*on_end_request)(void *arg), void *arg, struct program_end *out, struct error *err);

/* Ends this process by the signal, without a core dump. */
_Noreturn void die_by_signal(int number);

/* Lets Ctrl-C and SIGTERM end a runner that waits in line even as a container's first process, which ignores them. */
void allow_ending_signals(void);
