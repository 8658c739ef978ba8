/*
 * This process's part in its job: what the environment says, and the connection to the daemon, which is made when the
 * process first takes or asks about GPU memory. Outside a job every hook passes its call straight on.
 */
#pragma once

#include "client/lib/session/rpc.h"

enum membership {
    MEMBERSHIP_UNKNOWN,
    MEMBERSHIP_NONE,
    MEMBERSHIP_COUNTING,
    MEMBERSHIP_FORKED, /* in a job, but a child of a process that had used CUDA, so the driver refuses it everything */
};

extern _Atomic enum membership membership;
extern bool job_uses_pool; /* --pool; read it once is_counting() has said yes */

enum membership membership_find(void);

static inline bool is_counting(void)
{
    return membership == MEMBERSHIP_COUNTING || membership_find() == MEMBERSHIP_COUNTING;
}

static inline bool is_in_job(void)
{
    return membership_find() != MEMBERSHIP_NONE;
}

/* The rest is for a process in a job. */
const struct job_setting *job_setting(void);

/* Whether the job is a whole container, and not one of `gpupoolctl run`. */
bool job_is_container(void);

/* The job's limit on a GPU of this size, as last heard. */
uint64_t job_limit(uint64_t gpu_size);

/* Connects at the first call that finds a daemon. The context is never disconnected: the process's end ends it. */
int job_connect(gpupool **out, struct error *err);

/* NULL before that. */
gpupool *job_context(void);

/* Sends one request of the job's, on the present connection or not at all. */
int job_call(gpupool *pool, struct call *call, Wire__JobRequest *request, struct error *err);

/* From now on a forked child counts nothing. */
void membership_note_cuda_use(void);

/* How long the daemon has been away, given that it has just been found to be. */
uint64_t daemon_absence_ns(void);

/* A line on standard error, unless *has_told is set. It is for causes that none of CUDA's error codes can name. */
void tell_once(atomic_bool *has_told, const char *what, const struct error *why);
