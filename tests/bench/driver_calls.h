/* Counts of the calls that a process makes to the fake driver. They stand in for the time that a real one would take.
 */
#pragma once

#include "tests/bench/bench.h"

struct driver_calls {
    uint64_t state; /* those that only read an id or a flag, or read or set the calling thread's context or mode */
    uint64_t work;  /* all others: they make, record, query, map or wait for something */
};

/* False on the host and on a real GPU. The counts are then 0, and nothing is reported. */
bool driver_calls_are_counted(void);

/* So far, over all the threads of the process. */
struct driver_calls driver_calls_of(pid_t pid);
struct driver_calls driver_calls_since(pid_t pid, struct driver_calls before);

/* Prints both counts, divided by the number of operations. */
void driver_calls_report(const char *work, struct driver_calls calls, double operations);
