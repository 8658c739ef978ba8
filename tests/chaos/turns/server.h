/* The role "server" answers requests from its models until it is killed. It ends by itself only if something is wrong.
 */
#pragma once

#include "tests/chaos/board.h"

enum {
    SERVERS = 7
};

#define SERVER_TALLIES(X)                                                                                              \
    X(REQUESTS, "requests")                                                                                            \
    X(BUSY_REQUESTS, "more requests of servers that never pause")                                                      \
    X(PAIRS, "requests that woke two models")                                                                          \
    X(NESTED, "nested wakes")                                                                                          \
    X(LEFT_RUNNING, "requests whose work was left running past the sleep")                                             \
    X(FIRM_WAITS, "wakes of a busy model that had to queue")                                                           \
    X(LEASES, "leases")                                                                                                \
    X(OPENS_ASLEEP, "opens that began asleep")                                                                         \
    X(OLD_VERSIONS, "requests to a replaced version")                                                                  \
    X(FAILED_MOVES, "calls that failed with a copy, and were repeated")

enum server_tally {
#define X(name, text) SERVED_##name,
    SERVER_TALLIES(X)
#undef X
    SERVER_TALLY_COUNT
};

struct figures {
    _Atomic uint64_t requests[SERVERS]; /* that every thread of the server in each slot has finished */
    _Atomic uint64_t tallies[SERVER_TALLY_COUNT];
    _Atomic uint64_t longest_wait_ns;
    atomic_bool is_ending; /* each server then waits for its work, closes everything and exits */
};

extern struct figures *figures;

void figures_map(void); /* and the board */
