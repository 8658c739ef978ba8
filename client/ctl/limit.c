#include <strings.h>

#include "client/ctl/commands.h"
#include "client/ctl/jobs.h"

static void print_usage(const Wire__JobInfo *before, const Wire__JobInfo *job, const Wire__JobUsage *usage)
{
    const Wire__JobUsage *earlier = job_usage_on(before, usage->device);

    if (usage->used_bytes > usage->limit)
        print_line(stdout, "%s: it uses %s. Nothing is taken away, but it gets no more until it is below %s",
                   usage->device, size_text(usage->used_bytes).chars, size_text(usage->limit).chars);
    else if (job->max_size && !job->max_size->is_share && usage->limit < job->max_size->value)
        print_line(stdout, "%s: its user's quota or the pool's cap allows only %s", usage->device,
                   size_text(usage->limit).chars);
    if (earlier && usage->reserved_bytes < earlier->reserved_bytes)
        print_line(stdout, "%s: its reservation is lowered from %s to %s", usage->device,
                   size_text(earlier->reserved_bytes).chars, size_text(usage->reserved_bytes).chars);
}

static void print_lines(const Wire__JobInfo *before, const Wire__JobInfo *job)
{
    if (job->max_size)
        print_line(stdout, "%s is now limited to %s %s each GPU", job_name(job).chars, job_max_size_text(job).chars,
                   job->max_size->is_share ? "of" : "on");
    else
        print_line(stdout, "%s now has no limit of its own", job_name(job).chars);
    for (size_t i = 0; i < job->n_usage; i++)
        print_usage(before, job, job->usage[i]);
}

static int set_limit(struct invocation *ctl, const Wire__JobInfo *job, struct size_spec size, struct error *err)
{
    struct call call = {CALL_INIT, .expect = WIRE__REPLY__BODY_JOB};
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;
    Wire__SetLimit limit = WIRE__SET_LIMIT__INIT;
    Wire__SizeSpec max_size;

    limit.job = job->id;
    limit.uid = job->uid;
    limit.max_size = size_spec_to_wire(size, &max_size);
    request.body_case = WIRE__JOB_REQUEST__BODY_LIMIT;
    request.limit = &limit;
    int rc = rpc_call_job(ctl->pool, &call, &request, err);
    if (rc != 0)
        return rc;
    if (call.reply->job->body_case != WIRE__JOB_REPLY__BODY_INFO)
        rc = error_set(err, GPUPOOL_E_PROTOCOL, "the daemon's reply does not describe the job");
    else if (option_given(ctl, "json"))
        json_print(job_json(call.reply->job->info));
    else
        print_lines(job, call.reply->job->info);
    call_end(&call);
    return rc;
}

static int run_limit(struct invocation *ctl, struct error *err)
{
    struct size_spec size = NO_SIZE_LIMIT;
    const Wire__JobInfo *job;
    struct call call;

    if (strcasecmp(ctl->args[1], "unlimited") != 0 && parse_size_limit(ctl->args[1], &size, err) != 0)
        return WRONG_USAGE;
    int rc = ctl_fetch_clients(ctl, &call, err);
    if (rc != 0)
        return rc;
    rc = job_find(call.reply->clients, ctl->args[0], rpc_session(ctl->pool).admin, &job, err);
    if (rc == 0)
        rc = set_limit(ctl, job, size, err);
    call_end(&call);
    return rc;
}

const struct command limit_command = {
    .name = "limit",
    .arguments = "JOB SIZE",
    .min_args = 2,
    .max_args = 2,
    .summary = "change the limit of a job while it runs",
    .details = "Sets the most that a job of `gpupoolctl run` may use on each GPU. JOB is its\n"
               "label, its pid, or the start of its id, as `gpupoolctl clients` lists them. SIZE\n"
               "is written like 12GiB or 30%, or is unlimited. A lower limit takes no memory\n"
               "away, but it lowers a reservation.\n",
    .options = {OPTION_JSON},
    .run = run_limit,
};
