#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/bench/report.h"

enum {
    RUNS = 9,
    TURNS = 21,
    QUICK_CALLS = 20,
};

static int compare_doubles(const void *a, const void *b)
{
    double x = *(const double *)a;
    double y = *(const double *)b;

    return (x > y) - (x < y);
}

double bench_percentile(double *samples, size_t n, double fraction)
{
    qsort(samples, n, sizeof(*samples), compare_doubles);
    return samples[min_u64((size_t)(fraction * (double)n), n - 1)];
}

double bench_time(void (*work)(void *arg), void *arg, double operations)
{
    size_t runs = report_settings.args.quick ? 1 : RUNS;
    double samples[RUNS];

    work(arg);
    for (size_t i = 0; i < runs; i++) {
        uint64_t start = now_ns();

        work(arg);
        samples[i] = (double)(now_ns() - start) / operations;
    }
    return bench_percentile(samples, runs, 0.5);
}

double bench_time_each(void (*work)(void *arg), void *arg, size_t calls)
{
    size_t n = report_settings.args.quick ? min_u64(calls, QUICK_CALLS) : calls;
    double *samples = calloc(n, sizeof(*samples));

    MUST(samples);
    for (size_t i = 0; i < n; i++) {
        uint64_t start = now_ns();

        work(arg);
        samples[i] = (double)(now_ns() - start);
    }
    double ns = bench_percentile(samples, n, 0.5);
    free(samples);
    return ns;
}

void bench_alternate(struct side *sides, size_t n)
{
    size_t turns = report_settings.args.quick ? 1 : TURNS;
    double(*samples)[TURNS] = calloc(n, sizeof(*samples));

    MUST(samples);
    for (size_t turn = 0; turn < turns; turn++)
        for (size_t i = 0; i < n; i++)
            samples[i][turn] = sides[i].measure(sides[i].arg);
    for (size_t i = 0; i < n; i++)
        sides[i].median = bench_percentile(samples[i], turns, 0.5);
    free(samples);
}

static cpu_set_t allowed_cores;

__attribute__((constructor)) static void read_allowed_cores(void)
{
    sched_getaffinity(0, sizeof(allowed_cores), &allowed_cores);
}

void bench_pin(int nth)
{
    cpu_set_t cores = allowed_cores;

    if (nth >= 0) {
        int wanted = nth % CPU_COUNT(&allowed_cores);

        CPU_ZERO(&cores);
        for (int core = 0; core < CPU_SETSIZE; core++)
            if (CPU_ISSET(core, &allowed_cores) && wanted-- == 0)
                CPU_SET(core, &cores);
    }
    if (sched_setaffinity(0, sizeof(cores), &cores) != 0)
        bench_fail("sched_setaffinity: %s", strerror(errno));
}

struct echo echo_start(void)
{
    int fds[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, fds) != 0)
        bench_fail("socketpair: %s", strerror(errno));
    pid_t pid = fork();
    if (pid < 0)
        bench_fail("fork: %s", strerror(errno));
    if (pid == 0) {
        char byte;

        close(fds[0]);
        while (read(fds[1], &byte, 1) == 1 && write(fds[1], &byte, 1) == 1)
            continue;
        _exit(0);
    }
    close(fds[1]);
    return (struct echo){pid, fds[0]};
}

void echo_round_trip(void *arg)
{
    const struct echo *echo = arg;
    char byte = 0;

    if (write(echo->socket, &byte, 1) != 1 || read(echo->socket, &byte, 1) != 1)
        bench_fail("the echoing process went away");
}

void echo_finish(const struct echo *echo)
{
    close(echo->socket);
    waitpid(echo->pid, NULL, 0);
}
