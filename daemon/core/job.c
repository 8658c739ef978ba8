#include "daemon/core/job.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/core/budget.h"
#include "daemon/core/claim.h"

/* For this long after its start, the daemon believes jobs that say that they were in line before it. */
#define RETURN_TIME_NS (10 * NS_PER_S)

/* A framework that is refused empties its cache and asks again, before it looks at any signal. */
#define IMPATIENCE_NS (5 * NS_PER_S)

struct job *job_find(const struct tenant *tenant, uint64_t id)
{
    return map_get(&tenant->jobs, id, struct job, link);
}

static struct job *job_new(struct tenant *tenant, const struct job_terms *terms)
{
    struct job *job = calloc(1, sizeof(*job));
    uint64_t now = now_ns();

    if (!job)
        return NULL;
    job->tenant = tenant;
    job->terms = *terms;
    for (const struct job_terms *ended = tenant->ended_jobs; ended < tenant->ended_jobs + REMEMBERED_JOBS; ended++)
        if (ended->id == terms->id && ended->revision > job->terms.revision)
            job->terms = *ended;
    job->terms.is_runner = false;
    job->terms.started_ns = min_u64(terms->started_ns, now);
    job->arrived = excess(now, tenant->core->serving_since) < RETURN_TIME_NS ? job->terms.started_ns : now;
    list_init(&job->sessions);
    list_init(&job->budgets);
    map_insert(&tenant->jobs, &job->link, terms->id);
    return job;
}

int job_join(struct session *session, const struct job_terms *terms, struct error *err)
{
    if (terms->id == 0)
        return 0;

    struct job *job = session->job ? session->job : job_find(session->tenant, terms->id);
    if (!job && !(job = job_new(session->tenant, terms)))
        return error_no_heap(err);
    if (terms->is_runner)
        job->runner = session;
    if (terms->is_runner || list_is_empty(&job->sessions)) {
        memcpy(job->label, session->label, sizeof(job->label));
        memcpy(job->command, session->command, sizeof(job->command));
    }
    if (!session->job)
        list_append(&job->sessions, &session->job_link);
    session->job = job;
    job_revise(job, terms);
    return 0;
}

void job_leave(struct session *session)
{
    struct job *job = session->job;

    if (!job)
        return;
    session->job = NULL;
    list_remove(&session->job_link);
    if (job->runner == session)
        job->runner = NULL;
    if (!list_is_empty(&job->sessions))
        return;
    list_for_each_safe(struct budget, budget, &job->budgets, job_link)
        budget_free(budget);
    if (job->terms.revision > 0)
        job->tenant->ended_jobs[job->tenant->n_ended_jobs++ % REMEMBERED_JOBS] = job->terms;
    map_remove(&job->tenant->jobs, &job->link);
    free(job);
}

void job_revise(struct job *job, const struct job_terms *terms)
{
    if (terms->revision <= job->terms.revision)
        return;
    job->terms.max_size = terms->max_size;
    job->terms.revision = terms->revision;
    list_for_each(struct budget, budget, &job->budgets, job_link)
        budget_reserve(budget, budget->reserved);
    job->tenant->core->hooks.job_revised(job);
}

void job_interrupt(struct job *job)
{
    job->impatient_until = now_ns() + IMPATIENCE_NS;
    list_for_each(struct budget, budget, &job->budgets, job_link)
        claims_advance(budget->device);
}

void job_note_refusal(struct job *job, const struct error *err)
{
    job->refusals++;
    job->last_refusal = *err;
}

struct session_name job_name(const struct job *job)
{
    struct session_name name;
    struct text tenant = tenant_text(job->tenant->core, job->tenant->id);
    char label[80];

    text_printable(label, sizeof(label), job->label);
    if (job->runner)
        snprintf(name.chars, sizeof(name.chars), "job %s (pid %d, %s)", label, job->runner->peer.pid, tenant.chars);
    else
        snprintf(name.chars, sizeof(name.chars), "job %s (%s)", label, tenant.chars);
    return name;
}
