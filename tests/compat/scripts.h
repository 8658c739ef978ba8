/*
 * What the recorded clients do, on host memory. A script never waits for a cell, and goes on as far as it can after a
 * call has failed, so that it can also be run against a daemon that talks nonsense.
 */
#pragma once

#include <gpupool/gpupool.h>
#include <stdbool.h>

struct stage {
    const char *socket_path;
    void (*restart_daemon)(void); /* may be NULL */
    gpupool *first, *second;
    bool failed;
    char why[512]; /* of the first failure */
};

struct script {
    const char *name;
    void (*run)(struct stage *stage);
};

enum {
    SCRIPT_POOL,
    SCRIPT_BUNDLES,
    SCRIPT_CHANNELS,
    SCRIPT_RESTART,
    SCRIPTS
};

extern const struct script scripts[SCRIPTS];

/* Connects the two contexts, and disconnects them afterwards. */
void script_run(void (*run)(struct stage *stage), struct stage *stage);

/* Looks at all that the restart script leaves in the store, as a newcomer. */
void script_inherit(struct stage *stage);
