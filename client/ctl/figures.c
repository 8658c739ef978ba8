#include "client/ctl/figures.h"

#include <stdlib.h>

#include "client/ctl/jobs.h"
#include "client/ctl/tenants.h"

#define FIGURE(field, suffix, help)                                                                                    \
    {                                                                                                                  \
#field, "gpupool_device_" #field suffix, help, offsetof(Wire__DeviceStats, field), false                       \
    }
#define TIME_FIGURE(stem, help)                                                                                        \
    {                                                                                                                  \
#stem "_ms", "gpupool_device_" #stem "_seconds_total", help, offsetof(Wire__DeviceStats, stem##_ns), true      \
    }

const struct figure device_figures[] = {
    FIGURE(reserved_bytes, "", "Bytes in all the nodes of the device, and those of jobs."),
    FIGURE(peak_reserved_bytes, "", "The most bytes reserved since the daemon started."),
    FIGURE(leased_bytes, "", "Bytes in nodes that are lent to clients."),
    FIGURE(bundle_bytes, "", "Bytes in nodes of bundles."),
    FIGURE(channel_bytes, "", "Bytes in nodes of channels."),
    FIGURE(job_bytes, "", "Bytes that jobs have charged or reserved, beyond their leases."),
    FIGURE(ticket_bytes, "", "Bytes that held tickets keep, among those of leases and bundles."),
    FIGURE(idle_bytes, "", "Bytes in nodes on the free list."),
    FIGURE(freeing_bytes, "", "Bytes on their way back to the driver."),
    FIGURE(nodes, "", "Nodes of every use."),
    FIGURE(idle_nodes, "", "Nodes on the free list."),
    FIGURE(driver_allocations, "_total", "Nodes taken from the driver."),
    FIGURE(driver_frees, "_total", "Nodes given back to the driver."),
    FIGURE(driver_restarts, "_total", "Times that the driver broke or died in the daemon, and was started again."),
    FIGURE(refusals, "_total", "Requests for memory that were refused."),
    FIGURE(waiting, "_requests", "Requests in line for memory."),
    FIGURE(host_copy_bytes, "", "Bytes of the copies that loaded bundles keep on the host, among those of bundles."),
    FIGURE(switches, "_total", "Times that a bundle was brought onto the GPU from host memory."),
    TIME_FIGURE(switch, "Time spent in copying bundles onto the GPU and off it."),
    FIGURE(evictions, "_total", "Times that a bundle gave up its memory on the GPU."),
    FIGURE(wakes, "_total", "Wakes that had to ask the daemon, and were served."),
    TIME_FIGURE(wake, "Time that those wakes took, until their bytes were there."),
    FIGURE(waiting_wakes, "", "Wakes that wait for their turn."),
};
const size_t n_device_figures = ARRAY_SIZE(device_figures);

uint64_t figure_of(const struct figure *figure, const Wire__DeviceStats *device)
{
    uint64_t value;

    memcpy(&value, (const char *)device + figure->offset, sizeof(value));
    return value;
}

const Wire__Usage *usage_on(Wire__Usage *const *usage, size_t n, const char *device)
{
    for (size_t i = 0; i < n; i++)
        if (strcmp(usage[i]->device, device) == 0)
            return usage[i];
    return NULL;
}

uint64_t usage_total(Wire__Usage *const *usage, size_t n)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < n; i++)
        bytes += usage[i]->bytes;
    return bytes;
}

uint64_t client_bytes(const Wire__Client *client)
{
    return usage_total(client->usage, client->n_usage);
}

const char *client_state_name(const Wire__Client *client)
{
    switch (client->state) {
    case WIRE__CLIENT__STATE__CONNECTED:
        return "connected";
    case WIRE__CLIENT__STATE__HUNG_UP:
        return "hung-up";
    case WIRE__CLIENT__STATE__DETACHED:
        return "detached";
    default:
        return "unknown";
    }
}

static int larger_first(const void *left, const void *right, void *arg)
{
    const Wire__Client *a = *(Wire__Client *const *)left, *b = *(Wire__Client *const *)right;
    const Wire__Clients *clients = arg;

    if (client_is_runner(clients, a) != client_is_runner(clients, b))
        return client_is_runner(clients, a) ? 1 : -1;
    if (client_bytes(a) != client_bytes(b))
        return client_bytes(a) > client_bytes(b) ? -1 : 1;
    if (a->pid != b->pid)
        return a->pid < b->pid ? -1 : 1;
    return (a->session > b->session) - (a->session < b->session);
}

void clients_sort(Wire__Clients *clients)
{
    if (clients->n_clients > 1)
        qsort_r((void *)clients->clients, clients->n_clients, sizeof(Wire__Client *), larger_first, clients);
}

size_t clients_count_rows(const Wire__Clients *clients)
{
    size_t count = clients->n_clients;

    while (count > 0 && client_is_runner(clients, clients->clients[count - 1]))
        count--;
    return count;
}

struct client_name client_name(const Wire__Client *client)
{
    struct client_name name;

    snprintf(name.chars, sizeof(name.chars), "pid %u (%.*s, %s)", client->pid, PROTOCOL_MAX_TEXT, client->label,
             user_text(client->uid).chars);
    return name;
}

static const char *kind_name(Wire__Kind kind)
{
    static const char *const names[] = {
        [WIRE__KIND__KIND_HOST] = "memfd",
        [WIRE__KIND__KIND_IPC] = "ipc",
        [WIRE__KIND__KIND_VMM] = "vmm",
    };

    return (size_t)kind < ARRAY_SIZE(names) ? names[kind] : "unknown";
}

static json_t *usage_json(const Wire__Usage *usage)
{
    json_t *object = json_object();

    json_set_text(object, "name", usage->device);
    json_set_number(object, "bytes", usage->bytes);
    json_set_number(object, "leased_bytes", usage->leased_bytes);
    json_t *kinds = json_set_array(object, "sharing");
    for (size_t i = 0; i < usage->n_kinds; i++)
        json_push(kinds, json_text(kind_name(usage->kinds[i])));
    json_set_number(object, "deferred_bytes", usage->deferred_bytes);
    return object;
}

json_t *client_json(const Wire__Client *client)
{
    json_t *object = json_object();

    json_set_id(object, "session", client->session);
    json_set_number(object, "uid", client->uid);
    json_set_text(object, "user", user_text(client->uid).chars);
    json_set_number(object, "pid", client->pid);
    json_set_text(object, "label", client->label);
    json_set_text(object, "command", client->command);
    json_set_text(object, "cgroup", client->cgroup);
    json_set_text(object, "job", client->job ? job_id_text(client->job).chars : NULL);
    json_set_number(object, "age_ms", client->age_ms);
    json_set_text(object, "state", client_state_name(client));
    json_set(object, "silent", json_boolean(client->silent));
    json_set_number(object, "bytes", client_bytes(client));
    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < client->n_usage; i++)
        json_push(devices, usage_json(client->usage[i]));
    return object;
}

static bool is_used(const Wire__Clients *clients, const char *device)
{
    for (size_t i = 0; i < clients->n_clients; i++) {
        const Wire__Usage *usage = usage_on(clients->clients[i]->usage, clients->clients[i]->n_usage, device);
        if (usage && usage->bytes)
            return true;
    }
    return false;
}

static void add_sharing_cell(struct table *table, const Wire__Client *client)
{
    bool ipc = false, vmm = false;

    for (size_t i = 0; i < client->n_usage; i++) {
        for (size_t k = 0; k < client->usage[i]->n_kinds; k++) {
            ipc |= client->usage[i]->kinds[k] == WIRE__KIND__KIND_IPC;
            vmm |= client->usage[i]->kinds[k] == WIRE__KIND__KIND_VMM;
        }
    }
    table_cell(table, "%s", ipc && vmm ? "ipc+vmm" : ipc ? "ipc" : vmm ? "vmm" : "-");
}

struct table clients_table(const Wire__Clients *clients, size_t n, const Wire__Stats *stats, bool full)
{
    struct table table = table_new(">PID,USER,>AGE,STATE");
    const char **devices = (const char **)must(calloc(stats->n_devices + 1, sizeof(*devices)));
    size_t n_devices = 0;

    for (size_t i = 0; i < stats->n_devices; i++) {
        struct text heading;
        if (!is_used(clients, stats->devices[i]->device->name))
            continue;
        devices[n_devices] = stats->devices[i]->device->name;
        snprintf(heading.chars, sizeof(heading.chars), ">%s", devices[n_devices++]);
        table_add_column(&table, heading.chars);
    }
    if (full)
        table_add_column(&table, "SHARING");
    if (clients->n_jobs > 0)
        table_add_column(&table, "IN JOB");
    table_add_column(&table, "LABEL");
    table_add_column(&table, "~COMMAND");
    if (full)
        table_add_column(&table, "~CGROUP");

    for (size_t i = 0; i < n; i++) {
        const Wire__Client *client = clients->clients[i];
        table_cell(&table, "%u", client->pid);
        table_cell(&table, "%s", user_text(client->uid).chars);
        table_cell(&table, "%s", age_text(client->age_ms).chars);
        table_cell(&table, "%s%s", client_state_name(client), client->silent ? ",silent" : "");
        for (size_t d = 0; d < n_devices; d++) {
            const Wire__Usage *usage = usage_on(client->usage, client->n_usage, devices[d]);
            table_cell(&table, "%s", usage && usage->bytes ? size_text(usage->bytes).chars : "-");
        }
        if (full)
            add_sharing_cell(&table, client);
        if (clients->n_jobs > 0)
            table_cell(&table, "%s", client->job ? job_short_id_text(client->job).chars : "-");
        table_cell(&table, "%s", client->label);
        table_cell(&table, "%s", client->command);
        if (full)
            table_cell(&table, "%s", *client->cgroup ? client->cgroup : "-");
    }
    free((void *)devices);
    return table;
}

const char *bundle_state_name(gpupool_bundle_state state)
{
    return state == GPUPOOL_BUNDLE_LOADED ? "LOADED" : state == GPUPOOL_BUNDLE_READY ? "READY" : "EMPTY";
}

const char *bundle_standing_name(gpupool_bundle_standing standing)
{
    return standing == GPUPOOL_BUNDLE_CURRENT ? "current" : standing == GPUPOOL_BUNDLE_REMOVED ? "removed" : "replaced";
}

void table_bundle_state(struct table *table, const gpupool_bundle_info *bundle)
{
    const char *state = bundle->host_copy_bytes ? "LOADED+host" : bundle_state_name(bundle->state);

    if (bundle->standing == GPUPOOL_BUNDLE_CURRENT)
        table_cell(table, "%s%s", state, *bundle->unavailable ? ", unavailable" : "");
    else
        table_cell(table, "%s, %s", state, bundle_standing_name(bundle->standing));
}
