/*
 * A job is a program that `gpupoolctl run` has started, and its descendants. The daemon knows it by its sessions: the
 * first that names it makes it, and it ends with the last. Its memory on each GPU is in a budget.
 */
#pragma once

#include "common/job_terms.h"
#include "daemon/core/session.h"

struct job {
    struct map_link link; /* in tenant->jobs; its key is the id */
    struct tenant *tenant;
    struct job_terms terms;
    uint64_t arrived; /* its place in the line for a reservation */

    uint64_t impatient_until; /* none of its claims waits before then */

    const struct session *runner; /* NULL while it has none */
    char label[SESSION_TEXT_SIZE];
    char command[SESSION_TEXT_SIZE];

    struct list sessions;
    struct list budgets;
    uint64_t refusals;
    struct error last_refusal;
};

struct job *job_find(const struct tenant *tenant, uint64_t id);

/*
 * Does nothing if the id is 0, and only takes note of the terms if the session has joined already. The session's label
 * and command must be set.
 */
int job_join(struct session *session, const struct job_terms *terms, struct error *err);

/* For a session without holds. */
void job_leave(struct session *session);

/* Takes the limit if its revision is higher. */
void job_revise(struct job *job, const struct job_terms *terms);

/* Refuses what its processes wait for, so that they can act on a signal. */
void job_interrupt(struct job *job);

void job_note_refusal(struct job *job, const struct error *err);

/* "job train.py (pid 4711, uid 1000)". */
struct session_name job_name(const struct job *job);
