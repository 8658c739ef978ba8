#include "daemon/server/job_report.h"

#include <stdlib.h>

#include "daemon/core/account.h"
#include "daemon/core/claim.h"

struct described_job {
    Wire__JobInfo info; /* first, so that freeing it frees all */
    Wire__SizeSpec max_size;
    Wire__JobUsage *pointers[MAX_DEVICES];
    Wire__JobUsage usage[];
};

/* A reservation that is asked for in the daemon's first moments has no claim yet, so this looks at the pledges. */
static uint64_t awaited_reservation(const struct budget *budget)
{
    list_for_each(struct account, account, &budget->accounts, link)
        list_for_each(struct pledge, pledge, &account->pledges, link)
            if (pledge->reserves)
                return pledge->asked;
    return 0;
}

static void describe_budget(struct budget *budget, Wire__JobInfo *info, Wire__JobUsage *out)
{
    uint64_t awaited = awaited_reservation(budget);

    budget_update_peak(budget);
    wire__job_usage__init(out);
    out->device = budget->device->name;
    out->used_bytes = budget_use(budget);
    out->peak_bytes = max_u64(budget->peak, out->used_bytes);
    out->held_bytes = budget_held(budget);
    out->limit = budget_ceiling(budget);
    out->reserved_bytes = budget->reserved;
    out->waiting_bytes = awaited > 0 ? awaited : claims_waiting_bytes(budget);
    info->queued |= awaited > 0;
    /* Asking how large a GPU is does not count as using it. */
    if (!list_is_empty(&budget->accounts) || out->peak_bytes > 0 || out->held_bytes > 0 || out->waiting_bytes > 0)
        info->usage[info->n_usage++] = out;
}

Wire__JobInfo *job_describe(struct job *job)
{
    size_t n_devices = job->tenant->core->n_devices;
    struct described_job *described = malloc(sizeof(*described) + n_devices * sizeof(described->usage[0]));

    if (!described)
        return NULL;
    Wire__JobInfo *info = &described->info;
    wire__job_info__init(info);
    info->id = job->terms.id;
    info->uid = job->tenant->id;
    info->pid = job->runner ? (uint32_t)job->runner->peer.pid : 0;
    info->label = job->label;
    info->command = job->command;
    info->age_ms = excess(now_ns(), job->terms.started_ns) / NS_PER_MS;
    info->max_size = size_spec_to_wire(job->terms.max_size, &described->max_size);
    info->refusals = job->refusals;
    info->last_refusal = job->last_refusal.text;
    info->usage = described->pointers;
    list_for_each(struct budget, budget, &job->budgets, job_link)
        describe_budget(budget, info, &described->usage[info->n_usage]);
    return info;
}

static int oldest_first(const void *left, const void *right)
{
    const struct job *a = *(struct job *const *)left, *b = *(struct job *const *)right;

    return (a->terms.started_ns > b->terms.started_ns) - (a->terms.started_ns < b->terms.started_ns);
}

bool jobs_describe(const struct session *viewer, Wire__Clients *out)
{
    const struct core *core = viewer->core;
    struct job **jobs = (struct job **)calloc(core->sessions.count, sizeof(struct job *));
    size_t count = 0;

    out->jobs = (Wire__JobInfo **)calloc(core->sessions.count, sizeof(Wire__JobInfo *));
    bool whole = jobs && out->jobs;
    map_for_each(struct tenant, tenant, &core->tenants, link)
        if (whole && peer_may_list(&viewer->peer, core, tenant->id))
            map_for_each(struct job, job, &tenant->jobs, link)
                jobs[count++] = job;
    if (whole)
        qsort((void *)jobs, count, sizeof(struct job *), oldest_first);
    while (whole && out->n_jobs < count) {
        out->jobs[out->n_jobs] = job_describe(jobs[out->n_jobs]);
        whole = out->jobs[out->n_jobs++] != NULL;
    }
    free((void *)jobs);
    return whole;
}

void jobs_free_described(Wire__Clients *clients)
{
    for (size_t i = 0; i < clients->n_jobs; i++)
        free(clients->jobs[i]);
    free((void *)clients->jobs);
}
