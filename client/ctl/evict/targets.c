#include "client/ctl/evict/targets.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/ctl/jobs.h"
#include "client/ctl/output.h"
#include "common/proc.h"

enum {
    LOOK_MS = 10 /* for an exit, where the kernel has no pidfds */
};

struct target *targets_find(const struct targets *targets, pid_t pid)
{
    for_each_target(target, targets)
        if (target->pid == pid)
            return target;
    return NULL;
}

struct target *targets_add(struct targets *targets, pid_t pid, uid_t uid)
{
    targets->each = must(reallocarray(targets->each, targets->count + 1, sizeof(*targets->each)));

    struct target *target = &targets->each[targets->count++];
    *target = (struct target){.pid = pid, .uid = uid, .outcome = "chosen", .pidfd = proc_open_pidfd_or_folder(pid)};
    if (target->pidfd < 0)
        target_finish(target, errno == ENOENT ? ESRCH : errno);
    return target;
}

void targets_free(struct targets *targets)
{
    for_each_target(target, targets)
        target_finish(target, 0);
    free(targets->each);
}

void target_finish(struct target *target, int cause)
{
    if (target->pidfd >= 0)
        close(target->pidfd);
    target->pidfd = -1;
    if (cause == ESRCH) {
        target->outcome = "gone";
    } else if (cause != 0) {
        target->outcome = "failed";
        target->cause = cause;
    }
}

/* A kernel without pidfds takes only the pid, so check first that it still names the same process. */
static bool send_signal(const struct target *target, int number)
{
    if (!proc_is_folder(target->pidfd))
        return syscall(SYS_pidfd_send_signal, target->pidfd, number, NULL, 0) == 0;
    if (!proc_has_exited(target->pidfd))
        return kill(target->pid, number) == 0;
    errno = ESRCH;
    return false;
}

void targets_try(struct targets *targets)
{
    for_each_target(target, targets)
        if (target->pidfd >= 0 && !send_signal(target, 0))
            target_finish(target, errno);
}

/* Such a runner would pass SIGTERM on to a program that gets it from us too, and it ends when the program does. */
static bool is_runner_of_target(const struct targets *targets, const struct target *runner)
{
    if (!runner->job || !job_is_run_by(runner->job, (uint64_t)runner->pid))
        return false;
    for_each_target(target, targets)
        if (target->parent == runner->pid)
            return true;
    return false;
}

bool targets_signal(struct targets *targets, int number)
{
    bool any = false;

    for_each_target(target, targets) {
        if (target->pidfd < 0 || target->last_signal == number)
            continue;
        any = true;
        target->last_signal = number;
        if (!send_signal(target, number == SIGTERM && is_runner_of_target(targets, target) ? 0 : number)) {
            target_finish(target, errno);
            continue;
        }
        target->outcome = number == SIGTERM ? "terminated" : "killed";
        if (number == SIGTERM)
            send_signal(target, SIGCONT); /* a stopped process handles no SIGTERM */
    }
    return any;
}

static bool await_exit(int pidfd, uint64_t deadline)
{
    struct timespec left = timespec_from_ns(excess(deadline, now_ns()));

    if (!proc_is_folder(pidfd))
        return ppoll(&(struct pollfd){.fd = pidfd, .events = POLLIN}, 1, &left, NULL) == 1;
    while (!proc_has_exited(pidfd) && now_ns() < deadline)
        poll(NULL, 0, LOOK_MS);
    return proc_has_exited(pidfd);
}

void targets_await(struct targets *targets, uint64_t deadline)
{
    for_each_target(target, targets)
        if (target->pidfd >= 0 && await_exit(target->pidfd, deadline))
            target_finish(target, 0);
}
