/*
 * `gpupoolctl run`. This process is the job's *runner*: its session makes the job known to the daemon, waits for the
 * reservation, and stays while the program runs. Until the program starts it catches no signal, so Ctrl-C just ends it.
 */
#include <gpupool/binding.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "client/ctl/commands.h"
#include "client/ctl/jobs.h"
#include "client/ctl/output.h"
#include "client/ctl/run/executable.h"
#include "client/ctl/run/own_job.h"
#include "client/ctl/run/preload.h"
#include "client/ctl/run/program.h"
#include "client/ctl/run/reservation.h"

static int prepare_environment(const struct job_setting *job, struct error *err)
{
    struct job_setting outer;

    if (job_read_environment(&outer))
        return error_set(err, GPUPOOL_E_INVALID,
                         "this is already a part of job %s, and jobs do not nest; start the program "
                         "directly to share that job's memory, or put `env -u " JOB_VARIABLE "` in front for a new job",
                         job_id_text(outer.terms.id).chars);
    int rc = preload_add_to_environment(err);
    if (rc == 0)
        rc = job_write_environment(job, err);
    if (rc == 0 && setenv("GPUPOOL_SOCKET", job->socket, true) != 0)
        rc = error_no_heap(err);
    return rc;
}

static int connect_as_runner(struct invocation *ctl, const struct run_request *request, struct error *err)
{
    gpupool_options options = {
        .struct_size = sizeof(options), .socket_path = request->job.socket, .label = request->label};

    ctl->pool = must(gpupool_context_new());
    ctl->pool->job = request->job.terms;
    ctl->pool->job.is_runner = true;
    ctl->pool->command = request->command;
    ctl->pool->listener = &reservation_listener;
    return library_result(gpupool_context_start(ctl->pool, &options), err);
}

/* The program has seen only CUDA's out-of-memory error, which does not say who had the memory. */
static void report_refusals(gpupool *pool)
{
    struct call call;
    const Wire__JobInfo *job = job_ask_about(pool, &call);

    if (!job)
        return;
    if (job->refusals == 1)
        print_line(stderr, "gpupoolctl: the job was refused memory: %s", job->last_refusal);
    else if (job->refusals > 1)
        print_line(stderr, "gpupoolctl: the job was refused memory %" PRIu64 " times; the last: %s", job->refusals,
                   job->last_refusal);
    call_end(&call);
}

/* Python acts on Ctrl-C only once its call of the driver has returned, and that may be waiting hours for memory. */
static void interrupt_waits(void *pool)
{
    Wire__Request request = WIRE__REQUEST__INIT;
    Wire__JobRequest message = WIRE__JOB_REQUEST__INIT;
    Wire__Empty empty = WIRE__EMPTY__INIT;

    message.body_case = WIRE__JOB_REQUEST__BODY_INTERRUPT;
    message.interrupt = &empty;
    request.body_case = WIRE__REQUEST__BODY_JOB;
    request.job = &message;
    rpc_post(pool, &request, rpc_session(pool).generation);
}

/* All that can fail without the daemon comes first, so that nobody waits in line for an error. */
static int await_start(struct invocation *ctl, const struct run_request *request, struct error *err)
{
    struct chosen_gpus gpus;
    struct first_gpu first;

    allow_ending_signals();
    int rc = prepare_environment(&request->job, err);
    if (rc == 0)
        rc = executable_check(request->argv[0], &ctl->exit_status, err);
    if (rc == 0)
        rc = gpus_find_first(request, &first, err);
    if (rc == 0)
        rc = connect_as_runner(ctl, request, err);
    if (rc == 0)
        rc = gpus_choose(ctl, request, &first, &gpus, err);
    return rc != 0 ? rc : reservation_take(ctl->pool, &gpus, request->reserve_wait_ms, err);
}

static int run_job(struct invocation *ctl, struct error *err)
{
    struct run_request request;
    struct program_end end;

    int rc = run_request_read(ctl, &request, err);
    if (rc == 0)
        rc = await_start(ctl, &request, err);
    if (rc == 0)
        rc = program_run(request.argv, interrupt_waits, ctl->pool, &end, err);
    if (rc == 0 && end.exec_errno != 0)
        rc = executable_refuse(request.argv[0], end.exec_errno, &ctl->exit_status, err);
    if (rc == 0 && end.status != 0)
        report_refusals(ctl->pool);
    gpupool_disconnect(ctl->pool); /* it borrows from the request */
    ctl->pool = NULL;
    if (rc != 0)
        return rc;
    if (WIFSIGNALED(end.status))
        die_by_signal(WTERMSIG(end.status));
    ctl->exit_status = WEXITSTATUS(end.status);
    return 0;
}

const struct command run_command = {
    .name = "run",
    .arguments = "PROGRAM [ARG...]",
    .min_args = 1,
    .max_args = INT_MAX,
    .runs_program = true,
    .summary = "run any CUDA program under the pool's rules",
    .details = "Runs an unmodified program and its descendants as one job, whose GPU memory\n"
               "counts against your quota and the pool's cap. A SIZE is written like 8GiB, or\n"
               "like 30% of the GPU. The options end at PROGRAM.\n"
               "\n"
               "It ends as the program does; or with 125 if it fails itself, 126 if the program\n"
               "cannot be run, and 127 if there is no such program.\n",
    .options =
        {
            {"max-size", "SIZE", "the most that the job may use on each GPU"},
            {"reserve", "SIZE", "start once this much is the job's own on each GPU"},
            {"wait", "TIME", "for the reservation and for each allocation; or forever"},
            {"device", "DEVICES", "the GPUs to show and to reserve on, such as 0,1"},
            {"label", "TEXT", "the job's name; default: the program's"},
            {"pool", NULL, "also serve cuMemAlloc from the pool"},
        },
    .run = run_job,
};
