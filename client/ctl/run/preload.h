/* The library that counts a job's memory in each of its processes. */
#pragma once

#include "common/error.h"

/* Finds it, and puts it first in this process's LD_PRELOAD, for the program to inherit. */
int preload_add_to_environment(struct error *err);
