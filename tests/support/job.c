#include "tests/support/job.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_WORDS = 16
};

void job_start(struct test_job *job, const char *const *options)
{
    static unsigned count;
    struct path ctl = program_path("gpupoolctl");
    const char *argv[MAX_WORDS] = {ctl.chars, "run"};
    size_t n_words = 2;
    char name[32];

    for (; *options; options++)
        argv[n_words++] = *options;
    argv[n_words++] = "sh";
    argv[n_words++] = "-c";
    argv[n_words++] = "echo \"GPUPOOL_JOB=$GPUPOOL_JOB\"; exec sleep 1d";
    snprintf(name, sizeof(name), "job-%u.log", count++);
    *job = (struct test_job){.output = scratch_path(name)};
    job->runner = process_start(argv, NULL, (struct process_files){.output = job->output.chars});
}

bool job_has_started(struct test_job *job)
{
    FILE *output = *job->variable ? NULL : fopen(job->output.chars, "re");
    char line[PATH_SIZE];

    while (output && fgets(line, sizeof(line), output))
        if (strncmp(line, "GPUPOOL_JOB=", strlen("GPUPOOL_JOB=")) == 0 && strchr(line, '\n'))
            snprintf(job->variable, sizeof(job->variable), "%.*s", (int)strcspn(line, "\n"), line);
    if (output)
        fclose(output);
    if (process_has_ended(job->runner))
        die("a job's runner has ended; see %s", job->output.chars);
    return *job->variable;
}

struct process_options job_member_options(struct test_job *job, const char *other_preload)
{
    struct path folder = program_path("gpupoolctl");

    *strrchr(folder.chars, '/') = '\0';
    snprintf(job->preload, sizeof(job->preload), "LD_PRELOAD=%s/../lib/" TESTED_PRELOAD " %s", folder.chars,
             other_preload ? other_preload : "");
    return (struct process_options){
        .env = {job->variable, job->preload, "ASAN_OPTIONS=verify_asan_link_order=0:print_suppressions=0"}};
}

void job_kill(struct test_job *job)
{
    MUST(kill(job->runner, SIGKILL) == 0);
    process_wait(job->runner);
    unlink(job->output.chars);
}
