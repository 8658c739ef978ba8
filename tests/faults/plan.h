/* Which call is to fail in a process that has the injector preloaded. It lives in the file named by $FAULT_PLAN. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum fault_kind {
    FAULT_NONE,
    FAULT_HEAP,
    FAULT_SYSTEM,
    FAULT_DRIVER, /* injected by the fake driver instead */
};

struct plan {
    _Atomic int kind; /* written last, and cleared first */
    unsigned nth;
    bool onward;        /* every call after the nth fails too */
    bool spare_program; /* only its libraries' calls count, since the program is the test */
    _Atomic unsigned seen;
    char struck[32]; /* the name of the first call that failed */
};
