#pragma once

#include <sched.h>

/* How many CPUs this thread may run on, up to `most`. */
static inline unsigned usable_cpus(unsigned most)
{
    cpu_set_t cpus;

    /* It fails only on a machine with more CPUs than the set can hold. */
    if (sched_getaffinity(0, sizeof(cpus), &cpus) != 0 || (unsigned)CPU_COUNT(&cpus) > most)
        return most;
    return (unsigned)CPU_COUNT(&cpus);
}
