/*
 * Counts the switches that pass a waiting wake, from the daemon's own listings. Unlike a time, that count does not grow
 * on a slow machine.
 */
#pragma once

#include "tests/chaos/board.h"

struct waits {
    uint64_t seen;        /* waits that lasted from one listing to the next */
    uint64_t most_passed; /* switches during one of them */
};

extern struct waits waits;

/* Takes a listing. It ends the process if a wake has been passed too often. Returns the pid of a silent holder, or 0.
 */
pid_t waits_watch(gpupool *pool);

/* Counts afresh: after a restart, and while a holder is stopped, when others rightly pass those who need its room. */
void waits_forget(void);
