/* What `gpupoolctl run` adds to an allocation and its free, on a driver that does nothing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/bench.h"

enum {
    TARGET_NS = 100,
    DECIMAL = 10
};

struct trial {
    const char *live, *pairs;
    bool in_job;
};

static double run_program(void *arg)
{
    const struct trial *trial = arg;
    struct program_result result =
        trial->in_job ? program_run(NULL, "gpupoolctl", "run", "--max-size", "8GiB",
                                    program_path("counted-program").chars, trial->live, trial->pairs, NULL)
                      : program_run(NULL, "counted-program", trial->live, trial->pairs, NULL);
    char *rest;

    double ns = strtod(result.output, &rest);
    if (result.status != 0 || strtol(rest, NULL, DECIMAL) != (trial->in_job ? strtol(trial->live, NULL, DECIMAL) : 0))
        bench_fail("the program failed, or its allocations were miscounted: %s", result.output);
    return ns;
}

static void counting(const struct bench_args *args)
{
    static const char *const lives[] = {"1000", "100000"};

    if (!device_is_fake())
        bench_skip("it needs the fake driver, for a GPU that the daemon serves and nobody uses");
    daemon_start(NULL);
    for (size_t i = 0; i < ARRAY_SIZE(lives); i++) {
        struct trial plain = {lives[i], args->quick ? "1000" : "3000000", false}, counted = plain;
        struct side sides[] = {{run_program, &plain}, {run_program, &counted}};
        char work[64];

        counted.in_job = true;
        bench_alternate(sides, ARRAY_SIZE(sides));
        snprintf(work, sizeof(work), "allocation and free in a job, %s live", lives[i]);
        bench_report((struct figure){work, sides[1].median, "ns", "outside a job", sides[0].median, .not_speed = true});
        bench_report((struct figure){"added by counting", sides[1].median - sides[0].median, "ns", .goal = GOAL_AT_MOST,
                                     .target = TARGET_NS, .not_speed = true});
    }
}

BENCHMARK(counting, "counting", BENCH_GPU, "what gpupoolctl run adds to an allocation, on a driver that does nothing")
