#include "tests/support/daemon.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/device.h"
#include "tests/support/raw.h"

enum {
    DEFAULT_STORE_CAPACITY = 1024
};

static struct list daemons = {&daemons, &daemons};

static struct path numbered_path(unsigned number, const char *extension)
{
    char name[32];

    (void)snprintf(name, sizeof(name), "daemon%u.%s", number, extension);
    return scratch_path(name);
}

static const char *forced_sharing(void)
{
    const char *variant = getenv("GPUPOOL_TEST_DEVICE");

    return variant && strcmp(variant, "host") != 0 ? variant : NULL;
}

/* The daemon must not mistake the service manager of whoever runs the tests for its own. */
static void leave_service_manager(void)
{
    static const char *const names[] = {"NOTIFY_SOCKET", "FDSTORE", "JOURNAL_STREAM", "WATCHDOG_USEC"};

    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        unsetenv(names[i]);
}

void daemon_spawn(struct daemon *daemon)
{
    const struct daemon_options *options = &daemon->options;
    const char *flags[][2] = {
        {"--config", daemon->config.chars},
        {"--socket", daemon->socket.chars},
        {"--store", options->store},
        {"--max-size", options->max_size},
        {"--idle-timeout", options->idle_timeout},
        {"--sharing", options->sharing ? options->sharing : forced_sharing()},
    };
    struct path program = program_path("gpupoold");
    const char *argv[2 * ARRAY_SIZE(flags) + 3] = {program.chars, options->watch_config ? "--watch-config" : NULL};

    for (size_t i = 0, n = 1 + options->watch_config; i < ARRAY_SIZE(flags); i++) {
        if (flags[i][1] && *flags[i][1]) {
            argv[n++] = flags[i][0];
            argv[n++] = flags[i][1];
        }
    }
    MUST(daemon->pid == 0);
    daemon->earlier_runs = daemon_logged(daemon, "is ready on");
    if (daemon->manager)
        daemon->pid = manager_start(daemon->manager, argv, options->process, daemon->log.chars);
    else
        daemon->pid = process_start(argv, &options->process, (struct process_files){.output = daemon->log.chars});
}

static bool is_up(struct daemon *daemon)
{
    if (process_has_ended(daemon->pid))
        die("the daemon ended with status %d as it started:\n%s", daemon_wait(daemon), file_read(daemon->log.chars));
    if (daemon->manager)
        return manager_heard(daemon->manager, "READY=1") > 0;
    /* A store keeps the socket open while no daemon runs. */
    if (daemon->options.store)
        return daemon_logged(daemon, "is ready on") > daemon->earlier_runs;
    struct raw raw = {.socket = raw_dial(daemon->socket.chars), .events = -1};
    if (raw.socket < 0)
        return false;
    raw_close(&raw);
    return true;
}

void daemon_launch(struct daemon *daemon)
{
    daemon_spawn(daemon);
    WAIT_UNTIL(is_up(daemon));
    if (!daemon->options.private_socket)
        MUST(chmod(daemon->socket.chars, 0666) == 0);
}

/* Counted while one session is open, as the end of a session cannot be seen from outside. GPUs may come late. */
static unsigned count_files(const struct daemon *daemon)
{
    struct raw raw = raw_session(daemon->socket.chars);

    raw_ping(&raw);
    unsigned count = process_files(daemon->pid, "") - process_files(daemon->pid, "fakecuda") - raw.gpu_files;
    raw_close(&raw);
    return count;
}

struct daemon *daemon_start(const struct daemon_options *options)
{
    static unsigned number;
    struct daemon *daemon = calloc(1, sizeof(*daemon));

    MUST(daemon);
    if (options)
        daemon->options = *options;
    number++;
    daemon->socket = numbered_path(number, "sock");
    daemon->config = numbered_path(number, "conf");
    daemon->log = numbered_path(number, "log");
    file_write(daemon->config.chars, daemon->options.config ? daemon->options.config : "");
    leave_service_manager();
    MUST(setenv("GPUPOOL_SOCKET", daemon->socket.chars, 1) == 0);
    if (daemon->options.managed) {
        int capacity = daemon->options.store_capacity ? daemon->options.store_capacity : DEFAULT_STORE_CAPACITY;
        daemon->manager = manager_new(daemon->socket.chars, capacity < 0 ? 0 : (unsigned)capacity);
    }
    list_append(&daemons, &daemon->link);
    daemon_launch(daemon);
    daemon->files_at_rest = count_files(daemon);
    return daemon;
}

int daemon_wait(struct daemon *daemon)
{
    int status = process_wait(daemon->pid);

    daemon->pid = 0;
    return status;
}

static void end_by_signal(struct daemon *daemon, int signal, int expected)
{
    MUST(daemon->pid > 0 && kill(daemon->pid, signal) == 0);
    int status = daemon_wait(daemon);
    if (status != expected)
        die("the daemon ended with status %d instead of %d", status, expected);
}

void daemon_kill(struct daemon *daemon)
{
    end_by_signal(daemon, SIGKILL, 128 + SIGKILL);
}

void daemon_terminate(struct daemon *daemon)
{
    end_by_signal(daemon, SIGTERM, 0);
}

void daemon_restart(struct daemon *daemon, int signal)
{
    if (signal == SIGKILL)
        daemon_kill(daemon);
    else
        daemon_terminate(daemon);
    daemon_launch(daemon);
}

void daemon_reload(struct daemon *daemon, const char *config)
{
    file_write(daemon->config.chars, config);
    MUST(daemon->pid > 0 && kill(daemon->pid, SIGHUP) == 0);
}

unsigned daemon_logged(const struct daemon *daemon, const char *part)
{
    char *log = file_read(daemon->log.chars);
    unsigned count = 0;

    for (const char *found = log; (found = strstr(found, part)); found++)
        count++;
    free(log);
    return count;
}

static Wire__Reply *ask(const struct daemon *daemon, Wire__Request request)
{
    struct raw raw = raw_session(daemon->socket.chars);
    Wire__Reply *reply = raw_call(&raw, request);

    if (reply->status != GPUPOOL_OK)
        die("the daemon refused the harness: %s", reply->error);
    raw_close(&raw);
    return reply;
}

static struct device_stats read_device(const Wire__DeviceStats *found)
{
    return (struct device_stats){
        .limit = found->device->limit,
        .reserved_bytes = found->reserved_bytes,
        .peak_reserved_bytes = found->peak_reserved_bytes,
        .leased_bytes = found->leased_bytes,
        .idle_bytes = found->idle_bytes,
        .idle_nodes = found->idle_nodes,
        .nodes = found->nodes,
        .driver_allocations = found->driver_allocations,
        .driver_frees = found->driver_frees,
        .bundle_bytes = found->bundle_bytes,
        .channel_bytes = found->channel_bytes,
        .freeing_bytes = found->freeing_bytes,
        .refusals = found->refusals,
        .waiting = found->waiting,
        .driver_restarts = found->driver_restarts,
        .switches = found->switches,
        .evictions = found->evictions,
        .wakes = found->wakes,
        .waiting_wakes = found->waiting_wakes,
        .host_copy_bytes = found->host_copy_bytes,
        .unavailable = *found->device->unavailable != '\0',
        .has_context = found->has_context,
    };
}

struct device_stats daemon_unavailable(const struct daemon *daemon)
{
    Wire__Reply *reply = ask(daemon, RAW_REQUEST(STATS, .stats = RAW_EMPTY));
    struct device_stats stats = {0};

    for (size_t i = 0; i < reply->stats->n_devices && !stats.unavailable; i++)
        if (*reply->stats->devices[i]->device->unavailable)
            stats = read_device(reply->stats->devices[i]);
    raw_free(reply);
    return stats;
}

struct device_stats daemon_stats(const struct daemon *daemon, int device)
{
    Wire__Reply *reply = ask(daemon, RAW_REQUEST(STATS, .stats = RAW_EMPTY));
    char name[32] = "host";

    if (device >= 0)
        (void)snprintf(name, sizeof(name), "cuda:%d", device);
    for (size_t i = 0; i < reply->stats->n_devices; i++) {
        const Wire__DeviceStats *found = reply->stats->devices[i];
        if (strcmp(found->device->name, name) != 0)
            continue;
        struct device_stats stats = read_device(found);
        raw_free(reply);
        return stats;
    }
    die("the daemon does not serve %s: %s", name, reply->stats->no_gpu_reason);
}

static struct client_stats read_client(const Wire__Client *client)
{
    struct client_stats stats = {.session = client->session,
                                 .uid = client->uid,
                                 .pid = (pid_t)client->pid,
                                 .state = client->state,
                                 .silent = client->silent};

    (void)snprintf(stats.label, sizeof(stats.label), "%s", client->label);
    for (size_t i = 0; i < client->n_usage; i++) {
        const Wire__Usage *usage = client->usage[i];
        stats.bytes += usage->bytes;
        stats.leased_bytes += usage->leased_bytes;
        stats.deferred_bytes += usage->deferred_bytes;
        for (size_t k = 0; k < usage->n_kinds; k++)
            stats.kinds |= 1U << usage->kinds[k];
    }
    return stats;
}

size_t daemon_clients(const struct daemon *daemon, struct client_stats *out, size_t capacity)
{
    Wire__Reply *reply = ask(daemon, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY));
    size_t count = reply->clients->n_clients;

    for (size_t i = 0; i < count && i < capacity; i++)
        out[i] = read_client(reply->clients->clients[i]);
    raw_free(reply);
    return count;
}

struct client_stats daemon_client(const struct daemon *daemon, pid_t pid)
{
    Wire__Reply *reply = ask(daemon, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY));
    struct client_stats stats = {0};

    for (size_t i = 0; i < reply->clients->n_clients; i++)
        if ((pid_t)reply->clients->clients[i]->pid == pid)
            stats = read_client(reply->clients->clients[i]);
    raw_free(reply);
    return stats;
}

void daemon_release(const struct daemon *daemon)
{
    Wire__Reclaim reclaim = WIRE__RECLAIM__INIT;

    reclaim.all_devices = true;
    raw_free(ask(daemon, RAW_REQUEST(RECLAIM, .reclaim = &reclaim)));
}

static void describe_holdings(const Wire__Stats *stats, FILE *out)
{
    uint64_t sessions = 0, descriptors = 0, objects = 0;

    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];
        if (device->reserved_bytes || device->nodes || device->waiting)
            (void)fprintf(out, " %s has %lu bytes in %lu nodes (%lu leased, %lu in bundles, %lu in channels);",
                          device->device->name, device->reserved_bytes, device->nodes, device->leased_bytes,
                          device->bundle_bytes, device->channel_bytes);
    }
    for (size_t i = 0; i < stats->n_users; i++) {
        const Wire__UserStats *user = stats->users[i];
        sessions += user->sessions;
        descriptors += user->uid == geteuid() ? 0 : user->descriptors;
        objects += user->objects;
        for (size_t k = 0; k < user->n_usage; k++)
            if (user->usage[k]->bytes)
                (void)fprintf(out, " uid %u is charged %lu bytes;", user->uid, user->usage[k]->bytes);
    }
    if (stats->clients || sessions > 1 || descriptors || objects)
        (void)fprintf(out, " %u other clients; charges for %lu sessions, %lu descriptors and %lu objects;",
                      stats->clients, sessions, descriptors, objects);
}

/* What has not come back yet; empty if nothing. The caller frees it. */
static char *find_leftovers(const struct daemon *daemon)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);

    MUST(out);
    daemon_release(daemon);
    Wire__Reply *reply = ask(daemon, RAW_REQUEST(STATS, .stats = RAW_EMPTY));
    describe_holdings(reply->stats, out);
    raw_free(reply);

    unsigned files = count_files(daemon);
    if (files > daemon->files_at_rest)
        (void)fprintf(out, " %u descriptors are open, and were %u at the start;", files, daemon->files_at_rest);
    /* The record stays in the store, and so does the socket of each tenant. */
    reply = ask(daemon, RAW_REQUEST(TENANTS, .tenants = 0));
    size_t lasting = 1 + reply->tenants->n_tenants;
    raw_free(reply);
    if (daemon->manager && manager_stored(daemon->manager) > lasting)
        (void)fprintf(out, " the store holds %u descriptors;", manager_stored(daemon->manager));
    MUST(fclose(out) == 0);
    return text;
}

static void wait_until_empty(const struct daemon *daemon)
{
    uint64_t deadline = deadline_after(PATIENCE_MS);

    for (bool empty = false; !empty;) {
        char *leftovers = find_leftovers(daemon);
        empty = !*leftovers;
        if (!empty && now_ns() > deadline)
            die("not everything came back to the daemon:%s", leftovers);
        free(leftovers);
        sleep_ms(empty ? 0 : 2);
    }
}

void daemon_finish(struct daemon *daemon)
{
    if (daemon->pid) {
        if (process_has_ended(daemon->pid))
            die("the daemon had ended with status %d", daemon_wait(daemon));
        wait_until_empty(daemon);
        daemon_terminate(daemon);
    }
    if (daemon->manager && manager_overflows(daemon->manager) > 0)
        die("the daemon sent descriptors to a full store");
    manager_free(daemon->manager);
    list_remove(&daemon->link);
    free(daemon);
}

void daemons_finish(void)
{
    list_for_each_safe(struct daemon, daemon, &daemons, link)
        daemon_finish(daemon);
}
