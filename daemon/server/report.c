#include "daemon/server/report.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/core/claim.h"
#include "daemon/server/job_report.h"
#include "daemon/server/reply.h"

static bool may_see(const struct session *viewer, const struct tenant *tenant)
{
    return peer_may_list(&viewer->peer, viewer->core, tenant->id);
}

/* ---- Statistics ---- */

static void describe_device(const struct device *device, Wire__DeviceStats *out)
{
    device_describe(device, out->device);
    out->reserved_bytes = device->reserved;
    out->peak_reserved_bytes = device->peak_reserved;
    out->leased_bytes = device->bytes[NODE_LEASED];
    out->idle_bytes = device->bytes[NODE_IDLE];
    out->bundle_bytes = device->bytes[NODE_BUNDLE];
    out->channel_bytes = device->bytes[NODE_CHANNEL];
    out->job_bytes = device->bytes[NODE_JOB];
    out->ticket_bytes = device->ticket_bytes;
    out->freeing_bytes = device->bytes[NODE_FREEING];
    out->nodes = device->n_nodes;
    out->idle_nodes = device->n_idle;
    out->driver_allocations = device->driver_allocations;
    out->driver_frees = device->driver_frees;
    out->refusals = device->refusals;
    out->waiting = claims_waiting(device);
    out->has_context = device->has_context;
    out->driver_restarts = device->driver_losses;
    out->switches = device->switches;
    out->switch_ns = device->switch_ns;
    out->evictions = device->evictions;
    out->wakes = device->wakes;
    out->wake_ns = device->wake_ns;
    out->waiting_wakes = device->waiting_wakes;
    out->host_copy_bytes = device->host_copy_bytes;
    if (device->gpu) {
        out->compute_mode = (uint32_t)device->gpu->compute_mode;
        out->pci_bus_id = device->gpu->pci_bus_id;
    }
}

/* A tenant of the config is listed even while it holds nothing, to show its quota. */
static bool is_listed(const struct tenant *tenant)
{
    return tenant_is_active(tenant) || (tenant_is_named(tenant) && !tenant_has_left(tenant));
}

static bool describe_user(const struct tenant *tenant, Wire__UserStats *out)
{
    const struct core *core = tenant->core;

    out->uid = tenant->id;
    out->sessions = tenant->used[RESOURCE_SESSIONS];
    out->descriptors = tenant->used[RESOURCE_DESCRIPTORS];
    out->objects = tenant->used[RESOURCE_OBJECTS];
    out->usage = (Wire__Usage **)repeated_new(core->n_devices, &wire__usage__descriptor);
    for (size_t i = 0; out->usage && i < core->n_devices; i++) {
        struct device *device = core->devices[i];
        if (!device_matters(device))
            continue;
        Wire__Usage *usage = out->usage[out->n_usage++];
        uint64_t quota = tenant_quota(tenant, device);

        usage->device = device->name;
        usage->bytes = tenant->bytes[device->index];
        usage->quota = quota == UNLIMITED ? 0 : quota;
    }
    return out->usage != NULL;
}

/* From Linux 6.2 on the folder's size is the count, which saves listing thousands. */
static uint64_t count_open_files(void)
{
    struct stat folder;
    uint64_t count = 0;

    if (stat("/proc/self/fd", &folder) == 0 && folder.st_size > 0)
        return (uint64_t)folder.st_size;
    DIR *listing = opendir("/proc/self/fd");
    if (!listing)
        return 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return excess(count, 3); /* ".", ".." and the listing's own */
}

static void describe_daemon(const struct server *server, Wire__Stats *out)
{
    const struct core *core = server->core;
    struct rlimit files = {0};

    getrlimit(RLIMIT_NOFILE, &files);
    out->clients = (uint32_t)core->sessions.count - 1;
    out->no_gpu_reason = (char *)core->no_gpu_reason;
    out->pid = (uint32_t)getpid();
    out->uptime_ms = (now_ns() - server->started) / NS_PER_MS;
    out->file_limit = files.rlim_cur;
    out->files_open = count_open_files();
    out->store_capacity = ledger_would_survive(core->ledger) ? ledger_capacity(core->ledger) : 0;
    out->store_used = ledger_used(core->ledger);
}

int report_handle_stats(struct request *request, struct error *err)
{
    const struct core *core = request->server->core;
    Wire__Device **devices = (Wire__Device **)repeated_new(core->n_devices, &wire__device__descriptor);
    Wire__Stats stats = WIRE__STATS__INIT;
    struct reply reply = {REPLY_INIT};

    describe_daemon(request->server, &stats);
    stats.devices = (Wire__DeviceStats **)repeated_new(core->n_devices, &wire__device_stats__descriptor);
    stats.users = (Wire__UserStats **)repeated_new(core->tenants.count, &wire__user_stats__descriptor);
    bool whole = devices && stats.devices && stats.users;

    for (size_t i = 0; whole && i < core->n_devices; i++) {
        if (!device_matters(core->devices[i]))
            continue;
        stats.devices[stats.n_devices]->device = devices[i];
        describe_device(core->devices[i], stats.devices[stats.n_devices++]);
    }
    map_for_each(struct tenant, tenant, &core->tenants, link)
        if (whole && may_see(request->session, tenant) && is_listed(tenant))
            whole = describe_user(tenant, stats.users[stats.n_users++]);
    if (whole) {
        reply.message.body_case = WIRE__REPLY__BODY_STATS;
        reply.message.stats = &stats;
        reply_send(request->session, request->message->id, &reply);
    }

    for (size_t i = 0; i < stats.n_users; i++)
        free((void *)stats.users[i]->usage);
    free((void *)stats.users);
    free((void *)stats.devices);
    free((void *)devices);
    return whole ? 0 : error_no_heap(err);
}

/* ---- Clients ---- */

/* A session's nodes on one device are all on the host, or of one GPU kind, or of both. */
static void describe_kinds(unsigned kinds, Wire__Usage *out)
{
    static Wire__Kind all[] = {WIRE__KIND__KIND_HOST, WIRE__KIND__KIND_IPC, WIRE__KIND__KIND_VMM};

    out->kinds = kinds ? &all[__builtin_ctz(kinds)] : NULL;
    out->n_kinds = (size_t)__builtin_popcount(kinds);
}

static bool describe_client(const struct session *session, uint64_t now, Wire__Client *out)
{
    const struct core *core = session->core;

    out->session = session_id(session);
    out->uid = session->peer.tenant;
    out->pid = (uint32_t)session->peer.pid;
    out->label = (char *)session->label;
    out->command = (char *)session->command;
    out->cgroup = (char *)session->cgroup;
    out->age_ms = (now - session->started) / NS_PER_MS;
    out->job = session->job ? session->job->terms.id : 0;
    out->state = (Wire__Client__State)session->state;
    out->silent = session->silent && session->state == SESSION_CONNECTED;
    out->usage = (Wire__Usage **)repeated_new(core->n_devices, &wire__usage__descriptor);

    for (size_t i = 0; out->usage && i < core->n_devices; i++) {
        struct usage usage = session_usage(session, core->devices[i]);
        if (usage.bytes == 0)
            continue;
        Wire__Usage *described = out->usage[out->n_usage++];
        described->device = core->devices[i]->name;
        described->bytes = usage.bytes;
        described->leased_bytes = usage.leased_bytes;
        described->deferred_bytes = min_u64(session->devices[i].deferred_bytes, usage.bytes);
        describe_kinds(usage.kinds, described);
    }
    return out->usage != NULL;
}

static int oldest_first(const void *left, const void *right)
{
    const Wire__Client *a = *(Wire__Client *const *)left, *b = *(Wire__Client *const *)right;

    if (a->age_ms != b->age_ms)
        return a->age_ms > b->age_ms ? -1 : 1;
    return a->session < b->session ? -1 : a->session > b->session;
}

Wire__Client **report_clients(const struct session *viewer, bool only_silent, size_t *count)
{
    const struct core *core = viewer->core;
    Wire__Client **clients = (Wire__Client **)repeated_new(core->sessions.count, &wire__client__descriptor);
    uint64_t now = now_ns();

    *count = 0;
    if (!clients)
        return NULL;
    map_for_each(struct session, session, &core->sessions, link) {
        if (session == viewer || !may_see(viewer, session->tenant) || (only_silent && !session->silent))
            continue;
        if (!describe_client(session, now, clients[(*count)++])) {
            report_free_clients(clients, *count);
            return NULL;
        }
    }
    qsort((void *)clients, *count, sizeof(Wire__Client *), oldest_first);
    return clients;
}

void report_free_clients(Wire__Client **clients, size_t count)
{
    for (size_t i = 0; clients && i < count; i++)
        free((void *)clients[i]->usage);
    free((void *)clients);
}

static bool describe_sender(const struct sender *sender, uint64_t now, Wire__Sender *out)
{
    struct core *core = sender->tenant->core;
    const struct session *session = session_find(core, sender->link.key);

    out->session = sender->link.key;
    out->uid = sender->tenant->id;
    out->pid = (uint32_t)sender->pid;
    out->label = (char *)sender->label;
    out->command = (char *)sender->command;
    out->connected = session && session->state == SESSION_CONNECTED;
    list_for_each(struct stay, stay, &sender->stays, sender_link) {
        out->tickets++;
        out->age_ms = max_u64(out->age_ms, excess(now, stay->began) / NS_PER_MS);
    }
    out->usage = (Wire__Usage **)repeated_new(core->n_devices, &wire__usage__descriptor);
    for (size_t i = 0; out->usage && i < core->n_devices; i++) {
        Wire__Usage *usage = out->usage[out->n_usage];

        usage->device = core->devices[i]->name;
        usage->bytes = sender_bytes(sender, core->devices[i]);
        out->n_usage += usage->bytes > 0;
    }
    return out->usage != NULL;
}

int report_handle_clients(struct request *request, struct error *err)
{
    const struct core *core = request->server->core;
    Wire__Clients clients = WIRE__CLIENTS__INIT;
    struct reply reply = {REPLY_INIT};
    uint64_t now = now_ns();

    clients.clients = report_clients(request->session, false, &clients.n_clients);
    clients.senders = (Wire__Sender **)repeated_new(core->senders.count, &wire__sender__descriptor);
    bool whole = clients.clients && clients.senders && jobs_describe(request->session, &clients);

    map_for_each(struct sender, sender, &core->senders, link)
        if (whole && may_see(request->session, sender->tenant))
            whole = describe_sender(sender, now, clients.senders[clients.n_senders++]);
    if (whole) {
        reply.message.body_case = WIRE__REPLY__BODY_CLIENTS;
        reply.message.clients = &clients;
        reply_send(request->session, request->message->id, &reply);
    }

    for (size_t i = 0; i < clients.n_senders; i++)
        free((void *)clients.senders[i]->usage);
    free((void *)clients.senders);
    jobs_free_described(&clients);
    report_free_clients(clients.clients, clients.n_clients);
    return whole ? 0 : error_no_heap(err);
}
