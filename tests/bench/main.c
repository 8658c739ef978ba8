#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/units.h"
#include "tests/bench/report.h"

enum {
    MAX_BENCHMARKS = 64,
    EXIT_USAGE = 2,
};

static const struct benchmark *benchmarks[MAX_BENCHMARKS];
static size_t n_benchmarks;

/* Keeps them in order of name, whatever order the linker chose. */
void bench_register(const struct benchmark *benchmark)
{
    size_t at = n_benchmarks++;

    if (at == MAX_BENCHMARKS)
        abort();
    for (; at > 0 && strcmp(benchmarks[at - 1]->name, benchmark->name) > 0; at--)
        benchmarks[at] = benchmarks[at - 1];
    benchmarks[at] = benchmark;
}

static void usage(FILE *out)
{
    fputs("Usage: gpupool-bench [--device host|N] [--sharing ipc|vmm] [--json] [--quick] BENCHMARK [OPERAND...]\n"
          "Measures gpupool beside a peer or a floor, against a private daemon.\n\n"
          "  --device D   the host (default), or a CUDA ordinal\n"
          "  --sharing K  how the daemon shares GPU memory\n"
          "  --json       one JSON object per line\n"
          "  --quick      a short rehearsal, whose figures mean little\n\n"
          "Benchmarks:\n"
          "  all              every one that runs on the device and needs no operand\n",
          out);
    for (size_t i = 0; i < n_benchmarks; i++)
        fprintf(out, "  %-16s %s%s\n", benchmarks[i]->name, benchmarks[i]->summary,
                benchmarks[i]->flags & BENCH_HOST ? "" : " (GPU only)");
}

static bool runs_on(const struct benchmark *benchmark, int device)
{
    return benchmark->flags & (device == GPUPOOL_HOST ? BENCH_HOST : BENCH_GPU);
}

/* Asks in a child, since a process that has started the driver cannot fork helpers that use it. */
static bool gpu_exists(int ordinal)
{
    int status = 0;
    pid_t child = fork();

    if (child == 0)
        _exit(ordinal < device_count() ? 0 : 1);
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

/* Returns false if the benchmark failed. */
static bool run(const struct benchmark *benchmark)
{
    const struct bench_args *args = &report_settings.args;
    int status = 0;

    report_settings.benchmark = benchmark->name;
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        /* In case the driver is the fake one, which needs a folder. */
        MUST(setenv("FAKECUDA_DIR", scratch_path(".").chars, 0) == 0);
        if (!runs_on(benchmark, args->device))
            bench_skip("it does not run on that device");
        if (args->device != GPUPOOL_HOST && !gpu_exists(args->device))
            bench_skip("there is no GPU %d", args->device);
        benchmark->run(args);
        children_kill();
        daemons_finish();
        if (access(scratch_path("misuse").chars, F_OK) == 0)
            bench_fail("the fake driver was misused");
        exit(EXIT_SUCCESS);
    }
    if (child < 0 || waitpid(child, &status, 0) != child) {
        perror("gpupool-bench");
        return false;
    }
    if (WIFSIGNALED(status))
        fprintf(stderr, "gpupool-bench %s: %s\n", benchmark->name, strsignal(WTERMSIG(status)));
    return WIFEXITED(status) && (WEXITSTATUS(status) == 0 || WEXITSTATUS(status) == EXIT_SKIPPED);
}

static int run_named(const char *name, bool device_given)
{
    bool passed = true;

    if (strcmp(name, "all") == 0) {
        for (size_t i = 0; i < n_benchmarks; i++)
            if (runs_on(benchmarks[i], report_settings.args.device) && !(benchmarks[i]->flags & BENCH_NAMED))
                passed &= run(benchmarks[i]);
        return passed ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    for (size_t i = 0; i < n_benchmarks; i++) {
        if (strcmp(name, benchmarks[i]->name) != 0)
            continue;
        if (!device_given && !(benchmarks[i]->flags & BENCH_HOST))
            report_settings.args.device = 0;
        return run(benchmarks[i]) ? EXIT_SUCCESS : EXIT_FAILURE;
    }
    fprintf(stderr, "gpupool-bench: there is no benchmark \"%s\"; --help lists them\n", name);
    return EXIT_USAGE;
}

static bool parse_ordinal(const char *text, int *out)
{
    char *end;
    long ordinal = strtol(text, &end, 10);

    if (strcasecmp(text, "host") == 0)
        *out = GPUPOOL_HOST;
    else if (end != text && !*end && ordinal >= 0 && ordinal <= INT16_MAX)
        *out = (int)ordinal;
    else
        return false;
    return true;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"device", required_argument, NULL, 'd'}, {"sharing", required_argument, NULL, 's'},
        {"json", no_argument, NULL, 'j'},         {"quick", no_argument, NULL, 'q'},
        {"help", no_argument, NULL, 'h'},         {0},
    };
    struct bench_args *args = &report_settings.args;
    bool device_given = false;
    gpupool_sharing sharing;
    struct error err;

    roles_dispatch(argc, argv);
    args->device = GPUPOOL_HOST;
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        switch (option) {
        case 'd':
            device_given = parse_ordinal(optarg, &args->device);
            if (!device_given) {
                fprintf(stderr, "gpupool-bench: --device takes \"host\" or a CUDA ordinal, not \"%s\"\n", optarg);
                return EXIT_USAGE;
            }
            break;
        case 's':
            if (parse_sharing(optarg, &sharing, &err) != 0) {
                fprintf(stderr, "gpupool-bench: --sharing: %s\n", err.text);
                return EXIT_USAGE;
            }
            MUST(setenv("GPUPOOL_TEST_DEVICE", sharing_name(sharing), 1) == 0);
            break;
        case 'j':
            report_settings.json = true;
            break;
        case 'q':
            args->quick = true;
            break;
        case 'h':
            usage(stdout);
            return EXIT_SUCCESS;
        default:
            return EXIT_USAGE;
        }
    }
    if (optind == argc) {
        usage(stderr);
        return EXIT_USAGE;
    }
    args->operands = argv + optind + 1;
    args->n_operands = argc - optind - 1;
    return run_named(argv[optind], device_given);
}
