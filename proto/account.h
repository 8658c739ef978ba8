/*
 * The page of an account, which one process of a job shares with the daemon. The process counts its allocations in
 * `used`, and may go on without asking while that stays within `allowed`.
 *
 * The daemon takes an unused charge back by itself, so that works on a stopped process too. It lowers `allowed` and
 * then reads `used`; the process raises `used` and then reads `allowed`. So either the daemon counts an allocation, or
 * the process sees that it has to ask for it.
 *
 * The process makes the page, as proto/page.h says, and passes it to each run of the daemon.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

/* Larger than any GPU. A size beyond it is counted as this, and refused, so that no sum overflows. */
#define MAX_COUNT (UINT64_C(1) << 47)

struct account_page {
    _Atomic uint64_t used;    /* the process's */
    _Atomic uint64_t peak;    /* of `used`; the process raises it, and the daemon clears it at each look */
    _Atomic uint64_t allowed; /* the daemon's, while there is one */
    /* Without a daemon, the process may raise `allowed` to this: its charge, and its share of the room left. */
    _Atomic uint64_t allowed_alone;
    _Atomic uint64_t limit; /* the daemon's: as in JobRoom */
};
