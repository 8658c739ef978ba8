/*
 * Jobs, as every command names and shows them. A job's runner and those of its processes that use a GPU are clients
 * too. What those processes hold on a GPU is a part of the job's use, and the runner holds nothing of its own.
 */
#pragma once

#include "client/ctl/command.h"
#include "client/ctl/output.h"

/* By its label, its runner's pid or its id, or else by the start of its id. The result borrows from `clients`. */
int job_find(const Wire__Clients *clients, const char *typed, bool is_admin, const Wire__JobInfo **out,
             struct error *err);

/* A job whose runner has ended has the pid 0, which is no process's. */
static inline bool job_is_run_by(const Wire__JobInfo *job, uint64_t pid)
{
    return job->pid != 0 && job->pid == pid;
}

bool client_is_runner(const Wire__Clients *clients, const Wire__Client *client);

/* NULL if the job has neither used the device nor asked for it. */
const Wire__JobUsage *job_usage_on(const Wire__JobInfo *job, const char *device);

/* "running", "waiting" for memory, or "queued" for its reservation. */
const char *job_state_name(const Wire__JobInfo *job);

/* All 16 digits, and the 8 that tables show. */
struct text job_id_text(uint64_t id);
struct text job_short_id_text(uint64_t id);

/* "8 GiB", "30%" or "-". */
struct text job_max_size_text(const Wire__JobInfo *job);

/* "job 1f2e3d4c (train.py, alice)". */
struct job_name {
    char chars[PROTOCOL_MAX_TEXT + 80];
};
struct job_name job_name(const Wire__JobInfo *job);

json_t *job_json(const Wire__JobInfo *job);

/* The table has a row for each GPU of each job. This gives its first `n_rows`. `full` adds AGE and COMMAND. */
size_t jobs_count_rows(const Wire__Clients *clients);
struct table jobs_table(const Wire__Clients *clients, size_t n_rows, bool full);
