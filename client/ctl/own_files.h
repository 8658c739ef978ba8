/* The files that are installed with gpupoolctl. It finds them from its own place, so an installation may be moved. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "common/error.h"

struct path {
    char chars[PATH_MAX];
};

/* Says whether there was room. */
bool path_fill(struct path *out, const char *folder, const char *name);

int own_program_find(struct path *out, struct error *err);

/* The private folder of this installation, given the name of a file that must be readable in it. */
int own_folder_find(const char *file, struct path *out, struct error *err);
