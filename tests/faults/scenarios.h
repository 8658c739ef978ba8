/*
 * A scenario uses one part of the API as a careful program would: it stops at the first call that fails, and closes
 * what it has opened. It ends the process if a call fails without saying why, or if a byte is wrong.
 */
#pragma once

#include "tests/support/harness.h"

#define SCENARIO_BUNDLE "model" /* which a scenario that stops early leaves behind */

/* Connected by the scenario if they are NULL, and left to the caller. */
struct contexts {
    gpupool *first, *second;
};

struct scenario {
    const char *name;
    bool (*run)(struct contexts *contexts); /* whether every call succeeded */
};

enum {
    SCENARIOS = 7 /* the last needs VMM */
};

extern const struct scenario scenarios[SCENARIOS];

bool scenario_run(const struct scenario *scenario, struct contexts *contexts);
