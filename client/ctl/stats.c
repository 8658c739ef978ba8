#include <inttypes.h>

#include "client/ctl/commands.h"
#include "client/ctl/figures.h"
#include "client/ctl/metrics.h"
#include "client/ctl/tenants.h"
#include "client/ctl/turns.h"
#include "proto/tenant_name.h"

static json_t *device_json(const Wire__DeviceStats *stats)
{
    const Wire__Device *device = stats->device;
    json_t *object = json_object();
    struct uuid uuid;

    uuid_from_wire(device->uuid, &uuid);
    json_set_text(object, "name", device->name);
    json_set_text(object, "uuid", uuid_is_host(&uuid) ? NULL : uuid_text(&uuid).chars);
    json_set_text(object, "model", device->model);
    json_set_text(object, "pci_bus_id", *stats->pci_bus_id ? stats->pci_bus_id : NULL);
    json_set_text(object, "unavailable", *device->unavailable ? device->unavailable : NULL);
    json_set_number(object, "size_bytes", device->size);
    json_set_number(object, "limit_bytes", device->limit);
    for (size_t i = 0; i < n_device_figures; i++) {
        const struct figure *figure = &device_figures[i];
        json_set_number(object, figure->key, figure_of(figure, stats) / (figure->is_time ? NS_PER_MS : 1));
    }
    json_set(object, "has_vmm", json_boolean(device->has_vmm));
    json_set(object, "has_context", json_boolean(stats->has_context));
    return object;
}

static json_t *user_json(const Wire__UserStats *user)
{
    json_t *object = json_object();

    json_set_number(object, "uid", user->uid);
    json_set_text(object, "user", user_text(user->uid).chars);
    json_set_number(object, "sessions", user->sessions);
    json_set_number(object, "descriptors", user->descriptors);
    json_set_number(object, "objects", user->objects);
    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < user->n_usage; i++) {
        json_t *device = json_object();
        json_set_text(device, "name", user->usage[i]->device);
        json_set_number(device, "bytes", user->usage[i]->bytes);
        if (user->usage[i]->quota)
            json_set_number(device, "quota_bytes", user->usage[i]->quota);
        else
            json_set(device, "quota_bytes", json_null());
        json_push(devices, device);
    }
    return object;
}

static json_t *daemon_json(const Wire__Stats *stats)
{
    json_t *object = json_object();

    json_set_number(object, "pid", stats->pid);
    json_set_number(object, "uptime_ms", stats->uptime_ms);
    json_set_number(object, "files_open", stats->files_open);
    json_set_number(object, "file_limit", stats->file_limit);
    json_set_number(object, "store_used", stats->store_used);
    json_set_number(object, "store_capacity", stats->store_capacity);
    return object;
}

static void print_json(const Wire__Stats *stats)
{
    json_t *object = json_object();

    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < stats->n_devices; i++)
        json_push(devices, device_json(stats->devices[i]));
    json_set_number(object, "clients", stats->clients);
    json_t *users = json_set_array(object, "users");
    for (size_t i = 0; i < stats->n_users; i++)
        json_push(users, user_json(stats->users[i]));
    json_set(object, "daemon", daemon_json(stats));
    json_set_text(object, "no_gpu_reason", *stats->no_gpu_reason ? stats->no_gpu_reason : NULL);
    json_print(object);
}

static void print_devices(const Wire__Stats *stats)
{
    struct table table =
        table_new("DEVICE,>LIMIT,>RESERVED,>PEAK,>LEASED,>BUNDLES,>CHANNELS,>JOBS,>IDLE,>ALLOCS,>FREES");

    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];
        table_cell(&table, "%s", device->device->name);
        table_size(&table, device->device->limit);
        table_size(&table, device->reserved_bytes);
        table_size(&table, device->peak_reserved_bytes);
        table_size(&table, device->leased_bytes);
        table_size(&table, device->bundle_bytes);
        table_size(&table, device->channel_bytes);
        table_size(&table, device->job_bytes);
        table_size(&table, device->idle_bytes);
        table_cell(&table, "%" PRIu64, device->driver_allocations);
        table_cell(&table, "%" PRIu64, device->driver_frees);
    }
    table_print(&table, stdout, 0);
}

static void print_users(const Wire__Stats *stats)
{
    struct table table = table_new("USER,DEVICE,>HOLDS,>QUOTA");
    bool any = false;

    for (size_t i = 0; i < stats->n_users; i++) {
        for (size_t d = 0; d < stats->users[i]->n_usage; d++) {
            const Wire__Usage *usage = stats->users[i]->usage[d];
            /* A named tenant's quota is shown even while unused, as proof that the config has taken effect. */
            if (usage->bytes == 0 && !(usage->quota && tenant_may_be_named(stats->users[i]->uid)))
                continue;
            table_cell(&table, "%s", user_text(stats->users[i]->uid).chars);
            table_cell(&table, "%s", usage->device);
            table_size(&table, usage->bytes);
            table_cell(&table, "%s", usage->quota ? size_text(usage->quota).chars : "-");
            any = true;
        }
    }
    if (any)
        putchar('\n');
    table_print(&table, stdout, 0);
}

static void print_tables(const Wire__Stats *stats)
{
    print_devices(stats);
    print_users(stats);
    printf("\n%u client%s, up %s\n", stats->clients, plural(stats->clients), age_text(stats->uptime_ms).chars);
    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];
        if (*device->device->unavailable)
            print_line(stdout, "%s is unavailable: %s", device->device->name, device->device->unavailable);
        if (device->driver_restarts)
            print_line(stdout, "%s: the driver has failed %" PRIu64 " time%s; see the daemon's log",
                       device->device->name, device->driver_restarts, plural(device->driver_restarts));
        if (device->waiting || device->refusals)
            print_line(stdout, "%s: %" PRIu64 " request%s refused, %" PRIu64 " waiting", device->device->name,
                       device->refusals, plural(device->refusals), device->waiting);
        if (device->host_copy_bytes)
            print_line(stdout, "%s: %s of its bundles are copies of those on a GPU", device->device->name,
                       size_text(device->host_copy_bytes).chars);
        device_print_turns(stdout, device);
    }
    if (*stats->no_gpu_reason)
        print_line(stdout, "No GPU: %s", stats->no_gpu_reason);
}

static int run_metrics(struct invocation *ctl, struct error *err)
{
    struct snapshot snapshot;

    if (option_given(ctl, "json"))
        return usage_error(err, "give --json or --prometheus, not both");
    int rc = snapshot_take(ctl, true, &snapshot, err);
    if (rc != 0)
        return rc;
    metrics_print(&snapshot);
    snapshot_end(&snapshot);
    return 0;
}

static int run_stats(struct invocation *ctl, struct error *err)
{
    struct call call;

    if (option_given(ctl, "prometheus"))
        return run_metrics(ctl, err);
    int rc = ctl_fetch_stats(ctl, &call, err);
    if (rc != 0)
        return rc;
    if (option_given(ctl, "json"))
        print_json(call.reply->stats);
    else
        print_tables(call.reply->stats);
    call_end(&call);
    return 0;
}

const struct command stats_command = {
    .name = "stats",
    .summary = "show the memory of each device and user",
    .details = "Shows what the pool has reserved on each device, what that is used for, how often\n"
               "it has allocated from the driver and freed to it, and how often bundles have\n"
               "switched places on a GPU.\n",
    .options = {OPTION_JSON, {"prometheus", NULL, "print metrics for node_exporter's textfile collector"}},
    .run = run_stats,
};
