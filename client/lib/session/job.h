/* The job that a context belongs to. `gpupoolctl run` names it to its descendants in the variable GPUPOOL_JOB. */
#pragma once

#include "proto/protocol.h"

/* All that the variable says. */
struct job_setting {
    struct job_terms terms;
    int64_t wait_ms; /* for each allocation; -1 for good */
    bool uses_pool;
    char socket[sizeof(((struct sockaddr_un *)0)->sun_path)];
};

/* Says whether this process is in a job. */
bool job_read_environment(struct job_setting *out);
int job_write_environment(const struct job_setting *setting, struct error *err);
