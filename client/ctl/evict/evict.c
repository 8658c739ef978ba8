/* The daemon only says who its clients and jobs are. This process ends them. */
#include <errno.h>
#include <poll.h>
#include <pwd.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/ctl/commands.h"
#include "client/ctl/evict/eviction.h"
#include "client/ctl/evict/members.h"
#include "client/ctl/figures.h"
#include "client/ctl/jobs.h"
#include "client/lib/session/tenant.h"

enum {
    KILL_WAIT_MS = 30000,   /* tearing down a large CUDA process takes seconds */
    SETTLE_WAIT_MS = 10000, /* for the daemon to notice, and to free */
};

static int read_user(struct invocation *ctl, const char *user, uint64_t *out, struct error *err)
{
    tenant_id tenant = 0;

    int rc = tenant_name_is_valid(user) ? ctl_connect(ctl, err) : 0;
    if (rc == 0)
        rc = tenant_find_id(ctl->pool, user, &tenant, err);
    if (rc != 0)
        return rc;
    const struct passwd *entry = tenant ? NULL : getpwnam(user);
    *out = entry ? entry->pw_uid : tenant;
    if (!tenant && !entry && parse_count(user, UINT32_MAX - 1, out, err) != 0)
        return usage_error(err, "there is no user \"%s\", and no such tenant; give a name or a uid", user);
    return 0;
}

static int read_options(struct invocation *ctl, struct eviction *eviction, struct error *err)
{
    const char *pid = option_value(ctl, "pid"), *user = option_value(ctl, "user"), *grace = option_value(ctl, "grace");

    if ((pid != NULL) + (user != NULL) + option_given(ctl, "job") != 1)
        return usage_error(err, "give one of --pid, --job and --user");
    eviction->way = pid ? BY_PID : user ? BY_USER : BY_JOB;
    eviction->dry_run = option_given(ctl, "dry-run");
    if (parse_time_ms(grace ? grace : "5s", &eviction->grace_ms, err) != 0)
        return WRONG_USAGE;
    if (pid && (parse_count(pid, INT32_MAX, &eviction->id, err) != 0 || eviction->id == 0))
        return usage_error(err, "\"%s\" is not a pid; `gpupoolctl clients` lists them", pid);
    return user ? read_user(ctl, user, &eviction->id, err) : 0;
}

static const Wire__Client *find_session(const Wire__Clients *clients, uint64_t session)
{
    for (size_t i = 0; i < clients->n_clients; i++)
        if (clients->clients[i]->session == session)
            return clients->clients[i];
    return NULL;
}

/* In another pid namespace, the daemon's pids would name strangers. A second session shows how it sees our own. */
static int check_pid_namespace(struct invocation *ctl, struct error *err)
{
    struct invocation second = {.socket = ctl->socket};
    struct call call;

    int rc = ctl_connect(ctl, err);
    if (rc == 0)
        rc = ctl_fetch_clients(&second, &call, err);
    if (rc == 0) {
        const Wire__Client *self = find_session(call.reply->clients, rpc_session(ctl->pool).id);
        if (!self || self->pid != (uint32_t)getpid())
            rc = error_set(err, GPUPOOL_E_DENIED,
                           "the daemon is in another pid namespace, so its pids mean other processes here; run evict "
                           "where the daemon runs, outside this container");
        call_end(&call);
    }
    gpupool_disconnect(second.pool);
    return rc;
}

static bool is_chosen(const struct eviction *eviction, uint32_t pid, uint32_t uid)
{
    return eviction->way != BY_JOB && (eviction->way == BY_USER ? uid : pid) == eviction->id;
}

static int choose_jobs(struct invocation *ctl, struct eviction *eviction, struct error *err)
{
    const Wire__Clients *clients = eviction->before.clients;
    const Wire__JobInfo *named = NULL;

    if (eviction->way == BY_JOB) {
        int rc = job_find(clients, option_value(ctl, "job"), rpc_session(ctl->pool).admin, &named, err);
        if (rc != 0)
            return rc;
    }
    eviction->jobs = (const Wire__JobInfo **)must(calloc(clients->n_jobs + 1, sizeof(*eviction->jobs)));
    for (size_t i = 0; i < clients->n_jobs; i++)
        if (clients->jobs[i] == named || is_chosen(eviction, clients->jobs[i]->pid, clients->jobs[i]->uid))
            eviction->jobs[eviction->n_jobs++] = clients->jobs[i];
    return 0;
}

/* The one with this id and user, if it is chosen. */
static const Wire__JobInfo *chosen_job(const struct eviction *eviction, uint64_t id, uint32_t uid)
{
    for (size_t i = 0; i < eviction->n_jobs; i++)
        if (eviction->jobs[i]->id == id && eviction->jobs[i]->uid == uid)
            return eviction->jobs[i];
    return NULL;
}

static void choose_clients(struct eviction *eviction)
{
    const Wire__Clients *clients = eviction->before.clients;
    struct rlimit files;

    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    for (size_t i = 0; i < clients->n_clients; i++) {
        const Wire__Client *client = clients->clients[i];
        const Wire__JobInfo *job = chosen_job(eviction, client->job, client->uid);
        if (client->pid == (uint32_t)getpid() || (!job && !is_chosen(eviction, client->pid, client->uid)))
            continue;
        struct target *target = targets_find(&eviction->targets, (pid_t)client->pid);
        if (!target) {
            target = targets_add(&eviction->targets, (pid_t)client->pid, client->uid);
            target->client = client;
            target->job = job;
        }
        target->bytes += client_bytes(client);
    }
}

static void add_members(struct eviction *eviction)
{
    for (size_t i = 0; i < eviction->n_jobs; i++)
        targets_add_members(&eviction->targets, eviction->jobs[i]);
}

static int choose_targets(struct invocation *ctl, struct eviction *eviction, struct error *err)
{
    int rc = snapshot_take(ctl, false, &eviction->before, err);
    if (rc == 0)
        rc = choose_jobs(ctl, eviction, err);
    if (rc != 0)
        return rc;
    choose_clients(eviction);
    if (eviction->targets.count == 0 && eviction->n_jobs == 0)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "no client has %s %ju%s; `gpupoolctl clients` lists them",
                         eviction->way == BY_USER ? "uid" : "pid", (uintmax_t)eviction->id,
                         rpc_session(ctl->pool).admin ? "" : " among your own, and only root can evict others'");

    /* A pid may have been reused before we opened it. If its session is still there afterwards, it was not. */
    rc = snapshot_take(ctl, false, &eviction->after, err);
    if (rc != 0)
        return rc;
    for_each_target(target, &eviction->targets)
        if (!find_session(eviction->after.clients, target->client->session))
            target_finish(target, ESRCH);
    add_members(eviction);
    return 0;
}

/* A job may start more processes meanwhile, so this looks again until it finds none. */
static void signal_and_await(struct eviction *eviction, int number, uint64_t timeout_ms)
{
    uint64_t deadline = deadline_after((int64_t)timeout_ms);

    while (targets_signal(&eviction->targets, number)) {
        targets_await(&eviction->targets, deadline);
        add_members(eviction);
        if (now_ns() >= deadline)
            break;
    }
}

static void end_targets(struct eviction *eviction)
{
    signal_and_await(eviction, SIGTERM, eviction->grace_ms);
    signal_and_await(eviction, SIGKILL, KILL_WAIT_MS);
    for_each_target(target, &eviction->targets)
        if (target->pidfd >= 0)
            target_finish(target, ETIMEDOUT);
}

static bool has_settled(const struct eviction *eviction)
{
    for (size_t i = 0; i < eviction->after.clients->n_clients; i++) {
        const struct target *target = targets_find(&eviction->targets, (pid_t)eviction->after.clients->clients[i]->pid);
        if (target && !target->cause)
            return false;
    }
    for (size_t i = 0; i < eviction->after.stats->n_devices; i++)
        if (eviction->after.stats->devices[i]->freeing_bytes)
            return false;
    return true;
}

static int await_memory(struct invocation *ctl, struct eviction *eviction, struct error *err)
{
    uint64_t deadline = deadline_after(SETTLE_WAIT_MS);

    /* Settled twice running, since a snapshot's figures are a little older than its clients. */
    for (unsigned settled = 0; settled < 2 && now_ns() < deadline; settled = has_settled(eviction) ? settled + 1 : 0) {
        poll(NULL, 0, 10);
        snapshot_end(&eviction->after);
        int rc = snapshot_take(ctl, false, &eviction->after, err);
        if (rc != 0)
            return rc;
    }
    return 0;
}

static int evict(struct invocation *ctl, struct eviction *eviction, struct error *err)
{
    size_t failures = 0;

    int rc = check_pid_namespace(ctl, err);
    if (rc == 0)
        rc = choose_targets(ctl, eviction, err);
    if (rc != 0)
        return rc;
    if (eviction->dry_run) {
        targets_try(&eviction->targets);
    } else {
        end_targets(eviction);
        if (await_memory(ctl, eviction, err) != 0)
            return error_append(err, " (the signals were sent, but what came back is unknown)");
    }

    if (option_given(ctl, "json"))
        eviction_print_json(eviction);
    else
        eviction_print_lines(eviction);
    for_each_target(target, &eviction->targets)
        failures += target->cause != 0;
    if (failures)
        return error_set(err, GPUPOOL_E_DENIED, "cannot end %zu of the %zu chosen", failures, eviction->targets.count);
    return 0;
}

static int run_evict(struct invocation *ctl, struct error *err)
{
    struct eviction eviction = {0};

    int rc = read_options(ctl, &eviction, err);
    if (rc == 0)
        rc = evict(ctl, &eviction, err);
    targets_free(&eviction.targets);
    free((void *)eviction.jobs);
    snapshot_end(&eviction.before);
    snapshot_end(&eviction.after);
    return rc;
}

const struct command evict_command = {
    .name = "evict",
    .summary = "end a forgotten job, and report what came back",
    .details = "Ends clients of the daemon with SIGTERM and, after the grace time, SIGKILL. The\n"
               "signals are sent with your own rights. Committed bundles stay. A job of\n"
               "`gpupoolctl run` ends with all its processes, also those that use no GPU.\n",
    .options =
        {
            {"pid", "PID", "the client with this pid, or the job that it runs"},
            {"job", "JOB", "the job with this label, pid or id"},
            {"user", "USER", "every job and client of this user or tenant"},
            {"dry-run", NULL, "only say what would be ended"},
            {"grace", "TIME", "between the two signals; default: 5s"},
            OPTION_JSON,
        },
    .run = run_evict,
};
