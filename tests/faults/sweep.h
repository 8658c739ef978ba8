/* A sweep makes the first call of one kind fail, then the second, and so on, until a run has no such call left. */
#pragma once

#include "tests/faults/plan.h"
#include "tests/faults/scenarios.h"

enum victim {
    VICTIM_LIBRARY,
    VICTIM_DAEMON,
    VICTIM_RESTART, /* a daemon that is starting, and has a record to restore */
};

enum {
    JOB_SCENARIO = SCENARIOS /* job.c, for a GPU alone */
};

struct sweep {
    enum victim victim;
    enum fault_kind kind;
    bool onward;
    unsigned scenario; /* an index, or JOB_SCENARIO; a restart has none */
    unsigned first, step;

    /* How far it has got. */
    unsigned nth, points;
    char struck[sizeof(((struct plan *)0)->struck)];
};

void sweep_run(struct sweep *sweep); /* within test_run() */
