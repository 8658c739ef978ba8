/* The processes that `evict` ends. The signals are this process's own, so the kernel decides who may. */
#pragma once

#include <sys/types.h>

#include "client/ctl/command.h"

/* A process, which may have several sessions, or as a part of a job none. */
struct target {
    pid_t pid, parent; /* the parent is known only in a job that ends as a whole */
    uid_t uid;
    const Wire__Client *client; /* its largest, or NULL */
    char name[16];              /* the kernel's, if it is no client */
    const Wire__JobInfo *job;   /* if that ends as a whole */
    uint64_t bytes;
    int pidfd;           /* or its folder in /proc; -1 once there is nothing more to do */
    int last_signal;     /* of SIGTERM and SIGKILL, or 0 */
    const char *outcome; /* so far */
    int cause;           /* an errno, if it could not be ended */
};

struct targets {
    struct target *each;
    size_t count;
};

#define for_each_target(name, targets)                                                                                 \
    for (struct target *name = (targets)->each; name && name < (targets)->each + (targets)->count; name++)

struct target *targets_find(const struct targets *targets, pid_t pid);

/* Opens the process. The result is valid until the next is added. */
struct target *targets_add(struct targets *targets, pid_t pid, uid_t uid);
void targets_free(struct targets *targets);

/* `cause` is 0, or the errno of a failure. */
void target_finish(struct target *target, int cause);

/* Finds out which of them this user may not signal. */
void targets_try(struct targets *targets);

/* Sends SIGTERM or SIGKILL to those that have not had it. Says whether there was any. */
bool targets_signal(struct targets *targets, int number);
void targets_await(struct targets *targets, uint64_t deadline);
