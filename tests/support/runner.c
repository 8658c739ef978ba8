/* The main() of a system test program. Each test gets a process, a process group and a folder of its own. */
#include "tests/support/harness.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum {
    TEST_TIMEOUT_S = 120,
    DEFAULT_JOBS = 2,
    MAX_JOBS = 64,
    SHOWN_BYTES = 12000, /* of the end of each log */
};

struct job {
    const struct test *test; /* NULL if the slot is free */
    pid_t pid;
    uint64_t started;
    char folder[32];
};

static struct test *tests, **last_test = &tests;
static struct job jobs[MAX_JOBS];
static unsigned running, passed, skipped, failed;

/* A forked child of a program with threads starts the library's thread when it connects again. */
__attribute__((visibility("default"))) const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
    return "die_after_fork=0";
}

void test_register(struct test *test)
{
    *last_test = test;
    last_test = &test->next;
}

static _Noreturn void run_job(const struct job *job)
{
    MUST(setpgid(0, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    MUST(setenv("GPUPOOL_TEST_DIR", job->folder, 1) == 0);
    int output = open(scratch_path("test.log").chars, O_WRONLY | O_CREAT | O_APPEND, 0644);
    MUST(output >= 0 && dup2(output, STDOUT_FILENO) >= 0 && dup2(output, STDERR_FILENO) >= 0);
    close(output);
    alarm(test_rounds(TEST_TIMEOUT_S));
    test_run(job->test);
    exit(0);
}

static void start_job(const struct test *test)
{
    struct job *job = jobs;

    while (job->test)
        job++;
    *job = (struct job){.test = test, .started = now_ns(), .folder = "/tmp/gpupool-test-XXXXXX"};
    MUST(mkdtemp(job->folder) && chmod(job->folder, 01777) == 0);
    job->pid = fork();
    MUST(job->pid >= 0);
    if (job->pid == 0)
        run_job(job);
    running++;
}

static void show_logs(const struct job *job, const char *names)
{
    char pattern[PATH_SIZE];
    glob_t logs = {0};

    (void)snprintf(pattern, sizeof(pattern), "%s/%s", job->folder, names);
    glob(pattern, 0, NULL, &logs);
    for (size_t i = 0; i < logs.gl_pathc; i++) {
        char *text = file_read(logs.gl_pathv[i]);
        if (*text)
            printf("    %s: %s", basename(logs.gl_pathv[i]), text + excess(strlen(text), SHOWN_BYTES));
        free(text);
    }
    globfree(&logs);
}

static void report(const struct job *job, int status)
{
    double seconds = (double)(now_ns() - job->started) / NS_PER_S;

    if (status == 0) {
        passed++;
        printf("ok      %s (%.2f s)\n", job->test->name, seconds);
    } else if (status == EXIT_SKIPPED) {
        skipped++;
        printf("SKIPPED %s\n", job->test->name);
        show_logs(job, "test.log");
    } else {
        failed++;
        printf("FAILED  %s (%s)\n", job->test->name, status > 128 ? strsignal(status - 128) : "see below");
        show_logs(job, "*.log");
        printf("\n");
    }
}

static void finish_one_job(void)
{
    siginfo_t ended = {0};

    /* Until the test is reaped, the id of its group cannot pass to another. */
    MUST(waitid(P_ALL, 0, &ended, WEXITED | WNOWAIT) == 0);
    for (struct job *job = jobs; job < jobs + MAX_JOBS; job++) {
        if (!job->test || job->pid != ended.si_pid)
            continue;
        kill(-job->pid, SIGKILL);
        report(job, process_wait(job->pid));
        folder_remove(job->folder);
        job->test = NULL;
        running--;
    }
}

static void finish_all_jobs(void)
{
    while (running > 0)
        finish_one_job();
}

static bool is_chosen(const struct test *test, char **patterns)
{
    bool chosen = !*patterns;

    for (; *patterns; patterns++)
        chosen |= fnmatch(*patterns, test->name, 0) == 0;
    return chosen && (test->where & test_variant);
}

/* In a child, since the tests could not use a driver that their parent has started. */
static bool has_gpu(void)
{
    pid_t pid = fork();

    MUST(pid >= 0);
    if (pid == 0)
        _exit(device_is_fake() || device_count() > 0 ? 0 : 1);
    return process_wait(pid) == 0;
}

static void prepare_process(void)
{
    struct rlimit files;

    /* A failed assertion then prints and aborts, on whatever thread and in whatever process. */
    MUST(setenv("CMOCKA_TEST_ABORT", "1", 1) == 0);
    MUST(setvbuf(stdout, NULL, _IONBF, 0) == 0);
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0}) == 0 && getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    MUST(setrlimit(RLIMIT_NOFILE, &files) == 0);
    umask(022);
}

int main(int argc, char **argv)
{
    static char folder[] = "/tmp/gpupool-test-XXXXXX";
    const char *wanted_jobs = getenv("GPUPOOL_TEST_JOBS");
    uint64_t n_jobs = wanted_jobs ? min_u64(max_u64(strtoul(wanted_jobs, NULL, 10), 1), MAX_JOBS) : DEFAULT_JOBS;

    test_choose_variant();
    roles_dispatch(argc, argv);
    prepare_process();
    if (test_variant != ON_HOST && !has_gpu())
        skip_because("SKIPPED: there is no GPU");
    if (getenv("GPUPOOL_TEST_SHARED_FAKE"))
        MUST((test_shared_fake = mkdtemp(folder)) && chmod(test_shared_fake, 0777) == 0);
    for (const struct test *test = tests; test; test = test->next) {
        if (!is_chosen(test, argv + 1))
            continue;
        if (test->where & RUNS_ALONE)
            finish_all_jobs();
        if (running == n_jobs)
            finish_one_job();
        start_job(test);
        if (test->where & RUNS_ALONE)
            finish_all_jobs();
    }
    finish_all_jobs();
    if (test_shared_fake)
        folder_remove(test_shared_fake);
    printf("%u passed, %u skipped, %u failed\n", passed, skipped, failed);
    if (failed)
        return 1;
    return passed || (!skipped && argc == 1) ? 0 : EXIT_SKIPPED;
}
