/* Whether a program can be started, asked before the job waits in line. */
#pragma once

#include "common/error.h"

/* Looks for it as execvp() will. On failure it also sets *exit_status, as executable_refuse() does. */
int executable_check(const char *name, int *exit_status, struct error *err);

/* Words the errno of a failed exec. The exit status is that of env: 127 if there is no such program, else 126. */
int executable_refuse(const char *name, int cause, int *exit_status, struct error *err);
