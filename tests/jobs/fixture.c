#include "tests/jobs/fixture.h"

#include <inttypes.h>

#include "tests/support/raw.h"

#define VARIABLE "GPUPOOL_JOB"

static pid_t runners[16];
static size_t n_runners;

struct daemon *machine_start(const struct daemon_options *options)
{
    MUST(setenv("FAKECUDA_MEMORY", "1G", 1) == 0 && unsetenv("CUDA_VISIBLE_DEVICES") == 0 && unsetenv(VARIABLE) == 0);
    return daemon_start(options);
}

struct job job_queue(const char *options)
{
    char *copy = strdup(options), *rest;
    const char *words[8], **word = words;
    struct job job = {0};

    MUST(copy && n_runners < ARRAY_SIZE(runners));
    for (*word = strtok_r(copy, " ", &rest); *word; *word = strtok_r(NULL, " ", &rest))
        word++;
    job_start(&job.run, words);
    runners[n_runners++] = job.run.runner;
    free(copy);
    return job;
}

void job_await_start(struct job *job)
{
    WAIT_UNTIL(job_has_started(&job->run));
    job->id = strtoull(job->run.variable + strlen(VARIABLE "="), NULL, 16);
}

struct job job_run(const char *options)
{
    struct job job = job_queue(options);

    job_await_start(&job);
    return job;
}

struct child *job_spawn(struct job *job, const char *role, const char *variable)
{
    struct process_options options = job_member_options(&job->run, NULL);

    options.env[ARRAY_SIZE(options.env) - 1] = variable;
    return child_start(role, &options);
}

static void end_runner(pid_t runner, int signal)
{
    MUST(kill(runner, signal) == 0);
    process_wait(runner);
    for (size_t i = 0; i < n_runners; i++)
        if (runners[i] == runner)
            runners[i] = runners[--n_runners];
}

void runners_kill(void)
{
    while (n_runners > 0)
        end_runner(runners[0], SIGKILL);
}

void job_kill_runner(struct job *job)
{
    end_runner(job->run.runner, SIGKILL);
}

void job_fail(struct job *job, const char *explanation)
{
    end_runner(job->run.runner, SIGTERM);
    assert_runner_said(job, explanation);
}

void assert_runner_said(const struct job *job, const char *part)
{
    char *printed = file_read(job->run.output.chars);

    assert_contains(printed, part);
    free(printed);
}

void job_set_limit(const struct job *job, const char *size)
{
    char id[32];

    (void)snprintf(id, sizeof(id), "%016" PRIx64, job->id);
    struct program_result result = program_run(NULL, "gpupoolctl", "limit", id, size, NULL);
    if (result.status != 0)
        die("gpupoolctl limit failed: %s", result.output);
}

static struct job_figures read_figures(const Wire__JobInfo *info, int gpu)
{
    char name[32];

    (void)snprintf(name, sizeof(name), "cuda:%d", gpu);
    for (size_t i = 0; i < info->n_usage; i++) {
        const Wire__JobUsage *usage = info->usage[i];

        if (strcmp(usage->device, name) == 0)
            return (struct job_figures){usage->used_bytes,     usage->peak_bytes,    usage->held_bytes, usage->limit,
                                        usage->reserved_bytes, usage->waiting_bytes, info->refusals};
    }
    return (struct job_figures){0};
}

struct job_figures job_figures(const struct job *job, int gpu)
{
    struct raw raw = raw_session(getenv("GPUPOOL_SOCKET"));
    Wire__Reply *reply = raw_call(&raw, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY));
    struct job_figures figures = {0};

    for (size_t i = 0; i < reply->clients->n_jobs; i++)
        if (reply->clients->jobs[i]->id == job->id)
            figures = read_figures(reply->clients->jobs[i], gpu);
    raw_free(reply);
    raw_close(&raw);
    return figures;
}

struct job_figures own_figures(int gpu)
{
    const char *terms = getenv(VARIABLE);

    MUST(terms);
    return job_figures(&(struct job){.id = strtoull(terms, NULL, 16)}, gpu);
}

CUdeviceptr must_allocate(size_t size)
{
    CUdeviceptr address = 0;

    CU_MUST(CU(cuMemAlloc)(&address, size));
    return address;
}

CUmemAllocationProp memory_on(int device)
{
    return (CUmemAllocationProp){.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
}

CUmemoryPool pool_on(int device, uint64_t release_threshold)
{
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = memory_on(device).location};
    CUmemoryPool pool = NULL;

    CU_MUST(CU(cuMemPoolCreate)(&pool, &properties));
    CU_MUST(CU(cuMemPoolSetAttribute)(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &release_threshold));
    return pool;
}
