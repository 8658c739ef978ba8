/*
 * gpupool-bench. A source file in this folder adds a subcommand with BENCHMARK(), and is picked up by the build; a
 * *.cmake file here may add libraries or definitions to the gpupool-bench target.
 *
 * Each benchmark runs in a process of its own, so it may fork, pin itself and load the driver as it likes. It gets a
 * private daemon from daemon_start(), other processes from ROLE() and child_start(), and fails with die(). A daemon
 * that it leaves running is checked for leaks and stopped.
 */
#pragma once

#include <gpupool/gpupool.h>

#include "tests/support/child.h"
#include "tests/support/daemon.h"
#include "tests/support/device.h"

struct bench_args {
    int device; /* --device: GPUPOOL_HOST or an ordinal */
    bool quick; /* --quick: a rehearsal that checks the results, and is too short to mean anything */
    int n_operands;
    char **operands;
};

enum {
    BENCH_HOST = 1 << 0,  /* runs on the host */
    BENCH_GPU = 1 << 1,   /* runs on a GPU; without BENCH_HOST, that is GPU 0 by default */
    BENCH_NAMED = 1 << 2, /* needs operands, or takes long: not part of `all` */
};

struct benchmark {
    const char *name;
    const char *summary;
    unsigned flags;
    void (*run)(const struct bench_args *args);
};

void bench_register(const struct benchmark *benchmark);

#define BENCHMARK(function, name, flags, summary)                                                                      \
    __attribute__((constructor)) static void register_##function(void)                                                 \
    {                                                                                                                  \
        static const struct benchmark benchmark = {name, summary, flags, function};                                    \
        bench_register(&benchmark);                                                                                    \
    }

/* ---- Results ---- */

enum goal {
    GOAL_NONE,
    GOAL_AT_MOST,
    GOAL_AT_LEAST,
    GOAL_TIMES_FASTER, /* peer_value / value is at least the target */
};

/* With a peer, the target is for value / peer_value; without one, for the value itself. */
struct figure {
    const char *work;
    double value;
    const char *unit; /* "ns", "us", "GB/s" */
    const char *peer; /* or the floor; measured in the same run, in the same unit */
    double peer_value;
    enum goal goal;
    double target;
    bool not_speed; /* it means something on the fake driver too: a count, a size, or a time without its calls */
};

/* Prints one line, as text or as a JSON object. A missed target is reported, and is no failure. */
void bench_report(struct figure figure);

/* Both end the benchmark's process and stop its daemons: for a wrong result, or for something that is not installed. */
__attribute__((format(printf, 1, 2), noreturn)) void bench_fail(const char *format, ...);
__attribute__((format(printf, 1, 2), noreturn)) void bench_skip(const char *format, ...);

#define BENCH_OK(call)                                                                                                 \
    ((call) == GPUPOOL_OK ? (void)0 : bench_fail("%s:%d: %s: %s", __FILE__, __LINE__, #call, gpupool_last_error()))

/* ---- Measuring ---- */

/* Sorts the samples. `fraction` is 0.5 for the median. */
double bench_percentile(double *samples, size_t n, double fraction);

/* The median over several runs, after one to warm up, of the nanoseconds that work() takes, divided by `operations`. */
double bench_time(void (*work)(void *arg), void *arg, double operations);

/* The median of the nanoseconds that one call takes, for work of some microseconds. It shrugs off a busy machine. */
double bench_time_each(void (*work)(void *arg), void *arg, size_t calls);

/* One side of a comparison. */
struct side {
    double (*measure)(void *arg);
    void *arg;
    double median;
};

/* Measures the sides in turn, several times, so that a machine whose speed drifts treats them alike. */
void bench_alternate(struct side *sides, size_t n);

/* Keeps this thread, and whatever it starts from now on, on the nth core that the benchmark may use; -1 undoes it. */
void bench_pin(int nth);

/* The floor for any request: a process that sends back each byte that it gets over a Unix socket. */
struct echo {
    pid_t pid;
    int socket;
};

/* It forks, so start it before connecting to the pool: a forked child has a share in the parent's memory. */
struct echo echo_start(void);
void echo_round_trip(void *echo);
void echo_finish(const struct echo *echo);

static inline uint64_t bench_random(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *state >> 32;
}
