/*
 * The *tools* are the files that a container gets in CONTAINER_TOOLS: the launcher, this gpupoolctl with its loader and
 * libraries, and the preloaded library.
 */
#pragma once

#include "client/ctl/own_files.h"

/* The names of two of them, which a container also has in a second place. */
#define TOOL_LAUNCHER "gpupoolctl"
#define TOOL_PRELOAD_LIST "ld.so.preload"

enum {
    MAX_TOOLS = 64
};

struct tool {
    struct path source;
    char name[NAME_MAX + sizeof("lib/")]; /* below CONTAINER_TOOLS */
};

struct tools {
    struct tool each[MAX_TOOLS];
    size_t count;
};

/* Call it before anything loads the driver, which must not be among them. The caller frees *out. */
int tools_find(struct tools **out, struct error *err);

/* NULL if this build has no such tool. */
const struct tool *tools_get(const struct tools *tools, const char *name);

/* For a folder that will be mounted at CONTAINER_TOOLS as a whole. Each file is replaced atomically. */
int tools_copy(const struct tools *tools, const char *folder, struct error *err);

/* Makes it, unless it exists, so that every user can read it. */
int folder_make(const char *path, struct error *err);
