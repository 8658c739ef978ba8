/* The rows of hooks.h, for finding a hook by what a program asks for. */
#pragma once

#include <stdbool.h>

#include "client/preload/hooks.h"

struct call {
    const char *symbol;
    void *hook; /* NULL for a function that is only called */
    bool nvml;

    /* How cuGetProcAddress knows it. The name is NULL except for CUDA's hooks. */
    const char *name;
    int since;
    bool per_thread;
};

extern const struct call table[CALL_COUNT];

/* Each gives the row of a hook, or NULL. */
const struct call *table_find_symbol(const char *symbol);
const struct call *table_find_name(const char *name, int version, bool per_thread);
