/*
 * A job whose processes the test starts itself, as roles. Its runner is a real `gpupoolctl run`, whose program only
 * passes on the environment.
 */
#pragma once

#include "tests/support/child.h"

struct test_job {
    pid_t runner;
    struct path output; /* of the runner and its program */
    char variable[PATH_SIZE], preload[2 * PATH_SIZE];
};

/* `options` are those of `run`, and end with NULL. The daemon is the one that was started last. */
void job_start(struct test_job *job, const char *const *options);

/* False while it waits for its reservation. */
bool job_has_started(struct test_job *job);

/* For child_start(), once it has started. `other_preload` is one more library, or NULL. They borrow from the job. */
struct process_options job_member_options(struct test_job *job, const char *other_preload);

/* Kills the runner. The job lasts until its other processes have ended too. */
void job_kill(struct test_job *job);
