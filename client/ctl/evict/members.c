#include "client/ctl/evict/members.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/ctl/jobs.h"
#include "proto/tenant_name.h"

struct process {
    pid_t pid, parent;
    uid_t uid;
    char name[16];
    bool is_member;
};

struct processes {
    struct process *each;
    size_t count;
};

static FILE *open_file_of(pid_t pid, const char *name)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    return fopen(path, "re");
}

static const char *value_after(const char *line, const char *key)
{
    return strncmp(line, key, strlen(key)) == 0 ? line + strlen(key) : NULL;
}

/* False if it has exited. */
static bool read_process(pid_t pid, struct process *out)
{
    FILE *file = open_file_of(pid, "status");
    bool is_zombie = false, has_threads = false;
    const char *value;

    *out = (struct process){.pid = pid, .parent = -1};
    if (!file)
        return false;
    for (char line[256]; fgets(line, sizeof(line), file);) {
        if ((value = value_after(line, "Name:\t")))
            snprintf(out->name, sizeof(out->name), "%.*s", (int)strcspn(value, "\n"), value);
        else if ((value = value_after(line, "State:\t")))
            is_zombie = *value == 'Z' || *value == 'X';
        else if ((value = value_after(line, "PPid:")))
            out->parent = (pid_t)strtol(value, NULL, 10);
        else if ((value = value_after(line, "Uid:")))
            out->uid = (uid_t)strtoul(value, NULL, 10);
        else if ((value = value_after(line, "Threads:")))
            has_threads = strtol(value, NULL, 10) > 1;
    }
    fclose(file);
    return out->parent >= 0 && (!is_zombie || has_threads);
}

/* A named tenant's job runs under any uid, which its known processes tell. */
static uid_t uid_of_job(const struct targets *targets, const Wire__JobInfo *job)
{
    struct process process;

    for (size_t i = 0; tenant_may_be_named(job->uid) && i < targets->count; i++)
        if (targets->each[i].job == job && targets->each[i].pidfd >= 0 && read_process(targets->each[i].pid, &process))
            return process.uid;
    return job->uid;
}

/* This finds a process whose parent has ended, and which so is nobody's descendant any more. */
static bool names_job(const struct process *process, const Wire__JobInfo *job, uid_t uid)
{
    FILE *file = process->uid == uid ? open_file_of(process->pid, "environ") : NULL;
    char *entry = NULL;
    bool found = false;
    size_t size = 0;

    if (!file)
        return false;
    while (!found && getdelim(&entry, &size, '\0', file) > 0) {
        const char *value = value_after(entry, JOB_VARIABLE "=");
        found = value && value_after(value, job_id_text(job->id).chars);
    }
    free(entry);
    fclose(file);
    return found;
}

static int by_pid(const void *left, const void *right)
{
    const struct process *a = left, *b = right;

    return (a->pid > b->pid) - (a->pid < b->pid);
}

static struct processes list_processes(const struct targets *targets, const Wire__JobInfo *job)
{
    struct processes all = {.each = must(malloc(sizeof(struct process)))};
    uid_t uid = uid_of_job(targets, job);
    DIR *folder = opendir("/proc");

    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        struct process *process = &all.each[all.count];
        if (pid <= 0 || pid == getpid() || !read_process(pid, process))
            continue;
        const struct target *target = targets_find(targets, pid);
        process->is_member = (target && target->job == job && target->pidfd >= 0) || names_job(process, job, uid);
        all.each = must(reallocarray(all.each, ++all.count + 1, sizeof(*all.each)));
    }
    if (folder)
        closedir(folder);
    qsort(all.each, all.count, sizeof(*all.each), by_pid);
    return all;
}

static void mark_descendants(const struct processes *all)
{
    for (bool has_grown = true; has_grown;) {
        has_grown = false;
        for (struct process *process = all->each; process < all->each + all->count; process++) {
            const struct process *parent =
                bsearch(&(struct process){.pid = process->parent}, all->each, all->count, sizeof(*process), by_pid);
            if (!process->is_member && parent && parent->is_member)
                has_grown = process->is_member = true;
        }
    }
}

static struct target *add_member(struct targets *targets, const struct process *process, const Wire__JobInfo *job)
{
    struct target *target = targets_add(targets, process->pid, tenant_may_be_named(job->uid) ? job->uid : process->uid);
    struct process now;

    memcpy(target->name, process->name, sizeof(target->name));
    target->job = job;
    /* A newcomer may have got the pid before we opened it. That has another parent, and is not in the job. */
    if (!read_process(process->pid, &now) ||
        (now.parent != process->parent && !names_job(&now, job, uid_of_job(targets, job))))
        target_finish(target, ESRCH);
    return target;
}

void targets_add_members(struct targets *targets, const Wire__JobInfo *job)
{
    struct processes all = list_processes(targets, job);

    mark_descendants(&all);
    for (const struct process *process = all.each; process < all.each + all.count; process++) {
        if (!process->is_member)
            continue;
        struct target *target = targets_find(targets, process->pid);
        if (!target)
            target = add_member(targets, process, job);
        target->parent = process->parent;
    }
    free(all.each);
}
