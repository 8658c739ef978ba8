#include <fnmatch.h>
#include <getopt.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "tests/faults/sweep.h"

static const char usage[] =
    "usage: gpupool-faults [--step N] [--seed N] [--first N] [PATTERN]\n"
    "Fails the Nth heap allocation, system call or driver call, for every N. GPUPOOL_TEST_DEVICE is host, ipc or vmm.\n"
    "  --step N   try only every Nth call, from a start that the seed picks for each sweep\n"
    "  --first N  start at this call\n"
    "  PATTERN    picks sweeps by name, such as 'daemon/heap/*'\n";

static const char *const victim_names[] = {"library", "daemon", "restart"};
static const char *const kind_names[] = {[FAULT_HEAP] = "heap", [FAULT_SYSTEM] = "system", [FAULT_DRIVER] = "driver"};

static struct sweep *sweep; /* shared with the process that runs it, to say where that failed */
static unsigned step = 1, seed = 1, first, points, failures;
static const char *pattern = "*";

static void run_current_sweep(void)
{
    sweep_run(sweep);
}

static const char *scenario_name(const struct sweep *wanted)
{
    if (wanted->victim == VICTIM_RESTART)
        return "all";
    return wanted->scenario == JOB_SCENARIO ? "job" : scenarios[wanted->scenario].name;
}

static void run_apart(struct sweep wanted)
{
    char name[64];
    int status = 0;

    snprintf(name, sizeof(name), "%s/%s/%s/%s", victim_names[wanted.victim], kind_names[wanted.kind],
             scenario_name(&wanted), wanted.onward ? "onward" : "once");
    wanted.step = step;
    wanted.first = 1 + (unsigned)rand_r(&seed) % step;
    if (first)
        wanted.first = first;
    if (fnmatch(pattern, name, 0) != 0)
        return;

    *sweep = wanted;
    pid_t pid = fork();
    if (pid == 0) {
        test_run(&(struct test){.name = name, .where = ON_ALL | NEEDS_FAKE, .run = run_current_sweep});
        exit(0);
    }
    MUST(pid > 0 && waitpid(pid, &status, 0) == pid);
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED)
        exit(EXIT_SKIPPED);
    points += sweep->points;
    failures += status != 0;
    if (status == 0)
        printf("ok      %-36s %5u calls failed\n", name, sweep->points);
    else
        printf("FAILED  %-36s at call %u %s\n", name, sweep->nth, sweep->struck);
}

static void run_sweeps_of(enum victim victim, enum fault_kind kind)
{
    /* A job shares no memory, so one kind of sharing will do, and it makes the daemon call no driver. */
    bool has_job = test_variant == ON_VMM && !(victim == VICTIM_DAEMON && kind == FAULT_DRIVER);
    unsigned count = victim == VICTIM_RESTART ? 1 : SCENARIOS - (test_variant != ON_VMM) + has_job;

    for (unsigned scenario = 0; scenario < count; scenario++)
        for (int onward = 0; onward < 2; onward++)
            run_apart((struct sweep){.victim = victim, .kind = kind, .scenario = scenario, .onward = onward});
}

static bool parse_arguments(int argc, char **argv)
{
    static const struct option options[] = {
        {"step", required_argument}, {"seed", required_argument}, {"first", required_argument}, {0}};
    unsigned *const values[] = {&step, &seed, &first};

    for (int index = 0, option; (option = getopt_long(argc, argv, "", options, &index)) != -1;)
        if (option != 0 || (*values[index] = (unsigned)strtoul(optarg, NULL, 10)) == 0)
            return false;
    if (optind < argc)
        pattern = argv[optind++];
    return optind == argc;
}

int main(int argc, char **argv)
{
    MUST(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0 && setvbuf(stdout, NULL, _IONBF, 0) == 0);
    test_choose_variant();
    roles_dispatch(argc, argv);
    if (!parse_arguments(argc, argv)) {
        fputs(usage, stderr);
        return 2;
    }
    sweep = mmap(NULL, sizeof(*sweep), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    MUST(sweep != MAP_FAILED);
    for (enum victim victim = VICTIM_LIBRARY; victim <= VICTIM_RESTART; victim++)
        for (enum fault_kind kind = FAULT_HEAP; kind <= (test_variant == ON_HOST ? FAULT_SYSTEM : FAULT_DRIVER); kind++)
            run_sweeps_of(victim, kind);
    printf("%u calls were made to fail; %u sweeps found a fault\n", points, failures);
    return failures > 0 || points == 0;
}
