/* What the workers and the process that kills them share. A worker may die at any instruction, so nothing is locked. */
#pragma once

#include <stdatomic.h>

#include "tests/support/harness.h"

enum {
    MAX_WORKERS = 256,
    TICKETS = 32,
    BUNDLES = 8,  /* which are replaced but never removed */
    CHANNELS = 6, /* the odd ones are queues */
    MAX_JOBS = 1 << 24,
};

/* An offer that was torn by a kill or a race fails its check, and is passed over. */
struct offer {
    _Atomic uint64_t ticket[2], stamp, size, check;
};

/* What is known of a cell that was sent on a queue. A kill can leave it in any of these stages. */
enum job_stage {
    JOB_NEW,  /* it may have been sent */
    JOB_SENT, /* or received, and not processed */
    JOB_RELEASING,
    JOB_RELEASED,
};

struct job {
    _Atomic uint8_t stage, channel;
    _Atomic uint8_t deliveries; /* the last that a consumer saw */
    atomic_bool reported;       /* its producer has heard that it was dropped */
};

enum tally {
    TALLY_ACTIONS,
    TALLY_BYTES, /* that were compared */
    TALLY_ALLOCATIONS,
    TALLY_TICKETS,
    TALLY_COMMITS,
    TALLY_BUNDLES,
    TALLY_CELLS,
    TALLY_JOBS,
    TALLY_REDELIVERIES,
    TALLY_DROPS,
    TALLY_WAITS, /* allocations that were served although there was no room when they were asked for */
    TALLY_EXECS,
    TALLIES
};

struct board {
    _Atomic uint64_t actions[MAX_WORKERS]; /* finished by the worker in each slot */
    _Atomic uint64_t committed[BUNDLES];   /* the highest version whose commit has succeeded */
    _Atomic uint64_t tallies[TALLIES];
    _Atomic uint64_t outages; /* of the GPU: their beginnings and ends, so it is odd during one */
    struct offer offers[TICKETS];
    _Atomic uint64_t n_jobs;
    struct job jobs[MAX_JOBS];
};

extern struct board *board;

/* The first call makes the memory, all zero. */
void *shared_map(const char *name, size_t size);
void board_map(void);

/* --NAME NUMBER. Parsing fails on any other argument. */
struct number_option {
    const char *name;
    unsigned *value;
};
bool numbers_parse(int argc, char **argv, const struct number_option *numbers, size_t n);

/* What a worker is told. */
struct orders {
    unsigned slot;
    uint64_t seed;
};

/* SplitMix64. */
static inline uint64_t random_next(uint64_t *state)
{
    uint64_t z = *state += UINT64_C(0x9e3779b97f4a7c15);

    z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
    return z ^ (z >> 31);
}

/* Bytes that follow from a stamp, and differ from place to place. A wrong one ends the process. */
void stamp_write(int device, void *to, size_t size, uint64_t stamp);
void stamp_check(int device, const void *from, size_t size, uint64_t stamp, const char *what);
