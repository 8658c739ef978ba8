/* The descriptors in a store, by name. The store program has them, and its daemon has a copy for the next store. */
#pragma once

#include "common/list.h"

struct stored {
    struct list link;
    int fd;
    char name[];
};

struct contents {
    struct list all; /* the oldest first */
    unsigned count;
};

void contents_init(struct contents *contents);
void contents_clear(struct contents *contents);

void contents_remove_last(struct contents *contents);

/*
 * Acts on a message as systemd's store does: FDSTORE=1 adds `fd`, and FDSTOREREMOVE=1 removes by name.
 * Takes `fd`, which may be -1. Gives 0 or an errno.
 */
int contents_apply(struct contents *contents, const char *text, int fd);
