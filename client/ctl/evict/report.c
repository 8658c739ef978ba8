#include <errno.h>

#include "client/ctl/evict/eviction.h"
#include "client/ctl/figures.h"
#include "client/ctl/jobs.h"
#include "client/ctl/tenants.h"

static uint64_t bytes_in_use(const Wire__Stats *stats, const char *device)
{
    for (size_t i = 0; i < stats->n_devices; i++)
        if (strcmp(stats->devices[i]->device->name, device) == 0)
            return excess(stats->devices[i]->reserved_bytes, stats->devices[i]->idle_bytes);
    return 0;
}

/*
 * What a job holds or, for NULL, the targets that end by themselves. A job's own figure covers its processes, but not
 * their host memory or the bundles that they have open.
 */
static uint64_t bytes_held_by(const struct eviction *eviction, const Wire__JobInfo *job, const char *device)
{
    const Wire__JobUsage *own = job ? job_usage_on(job, device) : NULL;
    uint64_t bytes = 0;

    for (size_t i = 0; i < eviction->before.clients->n_clients; i++) {
        const Wire__Client *client = eviction->before.clients->clients[i];
        const Wire__Usage *usage = usage_on(client->usage, client->n_usage, device);
        const struct target *target = targets_find(&eviction->targets, (pid_t)client->pid);
        if (usage && target && target->job == job)
            bytes += usage->bytes;
    }
    return max_u64(bytes, own ? own->held_bytes : 0);
}

static uint64_t bytes_held(const struct eviction *eviction, const char *device)
{
    uint64_t bytes = bytes_held_by(eviction, NULL, device);

    for (size_t i = 0; i < eviction->n_jobs; i++)
        bytes += bytes_held_by(eviction, eviction->jobs[i], device);
    return bytes;
}

static uint64_t bytes_of_job(const struct eviction *eviction, const Wire__JobInfo *job)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < eviction->before.stats->n_devices; i++)
        bytes += bytes_held_by(eviction, job, eviction->before.stats->devices[i]->device->name);
    return bytes;
}

static uint64_t bytes_returned(const struct eviction *eviction, const char *device)
{
    uint64_t fall = excess(bytes_in_use(eviction->before.stats, device), bytes_in_use(eviction->after.stats, device));

    return eviction->dry_run ? 0 : min_u64(fall, bytes_held(eviction, device));
}

static const char *failure_text(const struct target *target)
{
    if (target->cause == EPERM)
        return "you may not signal it; run evict as its user or as root";
    if (target->cause == ETIMEDOUT)
        return "it has not exited after SIGKILL, so it is stuck in the kernel; see dmesg";
    if (target->pid == 0)
        return "it is outside the daemon's pid namespace; end it from there";
    return strerror(target->cause);
}

static const char *label_of(const struct target *target)
{
    return target->client ? target->client->label : target->name;
}

static json_t *target_json(const struct target *target)
{
    uint64_t job = target->job ? target->job->id : target->client->job;
    json_t *process = json_object();

    json_set_number(process, "pid", (uint64_t)target->pid);
    json_set_number(process, "uid", target->uid);
    json_set_text(process, "user", user_text(target->uid).chars);
    json_set_text(process, "label", label_of(target));
    json_set_text(process, "command", target->client ? target->client->command : NULL);
    json_set_text(process, "job", job ? job_id_text(job).chars : NULL);
    json_set_number(process, "bytes", target->bytes);
    json_set_text(process, "outcome", target->outcome);
    json_set_text(process, "error", target->cause ? failure_text(target) : NULL);
    return process;
}

void eviction_print_json(const struct eviction *eviction)
{
    json_t *object = json_object();

    json_set(object, "dry_run", json_boolean(eviction->dry_run));
    json_t *jobs = json_set_array(object, "jobs");
    for (size_t i = 0; i < eviction->n_jobs; i++)
        json_push(jobs, job_json(eviction->jobs[i]));
    json_t *processes = json_set_array(object, "processes");
    for_each_target(target, &eviction->targets)
        json_push(processes, target_json(target));
    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < eviction->before.stats->n_devices; i++) {
        const char *name = eviction->before.stats->devices[i]->device->name;
        json_t *device = json_object();
        json_set_text(device, "name", name);
        json_set_number(device, "held_bytes", bytes_held(eviction, name));
        json_set_number(device, "returned_bytes", bytes_returned(eviction, name));
        json_push(devices, device);
    }
    json_print(object);
}

static const char *outcome_text(const struct target *target)
{
    return target->cause ? failure_text(target) : target->pidfd >= 0 ? "would be ended" : target->outcome;
}

static void print_job(const struct eviction *eviction, const Wire__JobInfo *job)
{
    print_line(stdout, "%s, holding %s:", job_name(job).chars, size_text(bytes_of_job(eviction, job)).chars);
    for_each_target(target, &eviction->targets)
        if (target->job == job)
            print_line(stdout, "  pid %d (%s): %s", target->pid,
                       job_is_run_by(job, (uint64_t)target->pid) ? "gpupoolctl run" : label_of(target),
                       outcome_text(target));
}

static void print_process(const struct target *target)
{
    print_line(stdout, "%s, holding %s: %s", client_name(target->client).chars, size_text(target->bytes).chars,
               outcome_text(target));
    if (target->client->job)
        print_line(stdout, "  It is one process of a job; `gpupoolctl evict --job %s` ends them all.",
                   job_short_id_text(target->client->job).chars);
}

void eviction_print_lines(const struct eviction *eviction)
{
    for (size_t i = 0; i < eviction->n_jobs; i++)
        print_job(eviction, eviction->jobs[i]);
    for_each_target(target, &eviction->targets)
        if (!target->job)
            print_process(target);

    for (size_t i = 0; i < eviction->before.stats->n_devices; i++) {
        const char *name = eviction->before.stats->devices[i]->device->name;
        uint64_t held = bytes_held(eviction, name), returned = bytes_returned(eviction, name);
        if (held && eviction->dry_run)
            print_line(stdout, "%s: up to %s would come back", name, size_text(held).chars);
        else if (held)
            print_line(stdout, "%s: %s of %s came back%s", name, size_text(returned).chars, size_text(held).chars,
                       returned < held ? "; the rest is still held, or is a bundle's, or was taken at once" : "");
    }
}
