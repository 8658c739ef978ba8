/*
 * A scrape fails as a whole if a metric's lines are apart or a series comes twice, and users choose their own labels.
 * So samples are gathered first, by metric and by their escaped labels, and those that coincide are added up.
 */
#include "client/ctl/metrics.h"

#include <stdlib.h>

#include "client/ctl/figures.h"
#include "client/ctl/jobs.h"
#include "client/ctl/tenants.h"
#include "client/ctl/turns.h"
#include "client/lib/bundle/request.h"

/* Names and values in turn. */
#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define NO_LABELS ((const char *const[]){NULL})

static void put_label_value(FILE *out, const char *value)
{
    char printable[4 * PROTOCOL_MAX_TEXT + 1];

    for (const char *c = text_printable(printable, sizeof(printable), value); *c; c++) {
        if (*c == '\\' || *c == '"')
            putc('\\', out);
        putc(*c, out);
    }
}

static char *labels_text(const char *const *labels)
{
    char *text = NULL;
    size_t size;
    FILE *out = must(open_memstream(&text, &size));

    for (size_t i = 0; labels[i]; i += 2) {
        fprintf(out, "%s%s=\"", i ? "," : "{", labels[i]);
        put_label_value(out, labels[i + 1]);
        fputs(labels[i + 2] ? "\"" : "\"}", out);
    }
    fclose(out);
    return must(text);
}

/* A new one is 0. */
static json_t *find_sample(json_t *metrics, const char *name, const char *help, const char *const *labels, bool is_time)
{
    if (!json_object_get(metrics, name))
        json_set(metrics, name, json_pack("{s:s, s:b, s:{}}", "help", help, "is_time", is_time, "series"));

    json_t *series = json_object_get(json_object_get(metrics, name), "series");
    char *key = labels_text(labels);
    if (!json_object_get(series, key))
        json_set(series, key, json_integer(0));
    json_t *sample = json_object_get(series, key);
    free(key);
    return sample;
}

static uint64_t value_of(const json_t *sample)
{
    return (uint64_t)json_integer_value(sample);
}

static void increase(json_t *sample, uint64_t amount)
{
    uint64_t sum = value_of(sample) + amount;

    json_integer_set(sample, (json_int_t)sum);
}

static void add(json_t *metrics, const char *name, const char *help, const char *const *labels, uint64_t value)
{
    increase(find_sample(metrics, name, help, labels, false), value);
}

static void add_daemon(json_t *metrics, const Wire__Stats *stats)
{
    add(metrics, "gpupool_clients", "Sessions, not counting the one that asks.", NO_LABELS, stats->clients);
    add(metrics, "gpupool_uptime_seconds", "Time since the daemon started.", NO_LABELS, stats->uptime_ms / 1000);
    add(metrics, "gpupool_open_fds", "Descriptors that the daemon has open.", NO_LABELS, stats->files_open);
    add(metrics, "gpupool_max_fds", "The daemon's limit on open descriptors.", NO_LABELS, stats->file_limit);
    add(metrics, "gpupool_stored_fds", "Descriptors kept for a restart.", NO_LABELS, stats->store_used);
    add(metrics, "gpupool_max_stored_fds", "Room in the descriptor store; 0 if there is none now.", NO_LABELS,
        stats->store_capacity);
}

static void add_device(json_t *metrics, const Wire__DeviceStats *stats)
{
    const Wire__Device *device = stats->device;
    const char *const *labels = LABELS("device", device->name);
    struct uuid uuid;

    uuid_from_wire(device->uuid, &uuid);
    struct text id = uuid_text(&uuid);
    add(metrics, "gpupool_device_info", "What the device is; always 1.",
        LABELS("device", device->name, "uuid", uuid_is_host(&uuid) ? "" : id.chars, "model", device->model), 1);
    add(metrics, "gpupool_device_available", "1 if the device can be used now, and 0 if not.", labels,
        !*device->unavailable);
    add(metrics, "gpupool_device_size_bytes", "Bytes that the device has.", labels, device->size);
    add(metrics, "gpupool_device_limit_bytes", "Bytes that the pool may reserve.", labels, device->limit);
    for (size_t i = 0; i < n_device_figures; i++) {
        const struct figure *figure = &device_figures[i];
        increase(find_sample(metrics, figure->metric, figure->help, labels, figure->is_time), figure_of(figure, stats));
    }
}

static void add_user(json_t *metrics, const Wire__UserStats *user)
{
    struct text name = user_text(user->uid);
    const char *const *labels = LABELS("user", name.chars);

    add(metrics, "gpupool_user_sessions", "Sessions of the user.", labels, user->sessions);
    add(metrics, "gpupool_user_descriptors", "Descriptors charged to the user.", labels, user->descriptors);
    add(metrics, "gpupool_user_objects", "Objects charged to the user.", labels, user->objects);
    for (size_t i = 0; i < user->n_usage; i++) {
        const Wire__Usage *usage = user->usage[i];
        const char *const *there = LABELS("user", name.chars, "device", usage->device);
        add(metrics, "gpupool_user_bytes", "Bytes charged to the user.", there, usage->bytes);
        if (usage->quota)
            add(metrics, "gpupool_user_quota_bytes", "Bytes that the user may hold.", there, usage->quota);
    }
}

/* Prometheus keeps the label `job` for itself. Outside a job, a NULL ends the labels before job_id. */
static void add_client(json_t *metrics, const Wire__Client *client)
{
    struct text user = user_text(client->uid), job = job_id_text(client->job);

    for (size_t i = 0; i < client->n_usage; i++)
        add(metrics, "gpupool_client_bytes", "Bytes held by the clients with this label, shared nodes in full.",
            LABELS("user", user.chars, "label", client->label, "device", client->usage[i]->device,
                   client->job ? "job_id" : NULL, job.chars),
            client->usage[i]->bytes);
}

static void add_job(json_t *metrics, const Wire__JobInfo *job)
{
    struct text user = user_text(job->uid), id = job_id_text(job->id);

    add(metrics, "gpupool_job_info", "Whether the job is running, waiting for memory or queued; always 1.",
        LABELS("user", user.chars, "label", job->label, "job_id", id.chars, "state", job_state_name(job)), 1);
    add(metrics, "gpupool_job_refusals_total", "Requests of the job for memory that were refused.",
        LABELS("user", user.chars, "label", job->label, "job_id", id.chars), job->refusals);
    for (size_t i = 0; i < job->n_usage; i++) {
        const Wire__JobUsage *usage = job->usage[i];
        const char *const *labels =
            LABELS("user", user.chars, "label", job->label, "job_id", id.chars, "device", usage->device);
        add(metrics, "gpupool_job_used_bytes", "Bytes that the job's processes use.", labels, usage->used_bytes);
        add(metrics, "gpupool_job_peak_bytes", "The most bytes that the job has used.", labels, usage->peak_bytes);
        add(metrics, "gpupool_job_held_bytes", "Bytes of the job that count against its user's quota and the cap.",
            labels, usage->held_bytes);
        add(metrics, "gpupool_job_limit_bytes", "The least of the job's limit, its user's quota and the cap.", labels,
            usage->limit);
        add(metrics, "gpupool_job_reserved_bytes", "Bytes that are guaranteed to the job.", labels,
            usage->reserved_bytes);
        add(metrics, "gpupool_job_waiting_bytes", "Bytes that the job is in line for.", labels, usage->waiting_bytes);
    }
}

static void add_turns(json_t *metrics, const gpupool_bundle_info *bundle, const char *user)
{
    const char *const *labels = LABELS("user", user, "name", bundle->name, "device", bundle->device_name);
    json_t *longest = find_sample(metrics, "gpupool_bundle_waiting_seconds",
                                  "How long the oldest wake of the bundle has waited.", labels, true);

    for (size_t i = 0; i < bundle->n_holders; i++)
        increase(longest, excess(bundle->holders[i].waiting_ms * NS_PER_MS, value_of(longest)));
    add(metrics, "gpupool_bundle_host_copy_bytes", "Bytes of the copy that the loaded bundle keeps on the host.",
        labels, bundle->host_copy_bytes);
    /* A sum over the versions would fall when an old one goes, which Prometheus would take for a fresh start. */
    if (!bundle_is_published(bundle))
        return;
    add(metrics, "gpupool_bundle_switches_total", "Times that the current version was brought onto its GPU.", labels,
        bundle->switches);
    increase(find_sample(metrics, "gpupool_bundle_switch_seconds_total",
                         "Time spent in copying the current version onto its GPU and off it.", labels, true),
             bundle->switch_ns);
}

static void add_bundle(json_t *metrics, const gpupool_bundle_info *bundle)
{
    struct text user = user_text(bundle->owner);

    add(metrics, "gpupool_bundle_bytes", "Bytes reserved for the bundle.",
        LABELS("user", user.chars, "name", bundle->name, "device", bundle->device_name, "state",
               bundle_state_name(bundle->state), "standing", bundle_standing_name(bundle->standing)),
        bundle->reserved_bytes);
    for (size_t i = 0; i < bundle->n_holders; i++)
        add(metrics, "gpupool_bundle_holders", "Clients that hold the bundle: awake, asleep, waiting or silent.",
            LABELS("user", user.chars, "name", bundle->name, "device", bundle->device_name, "label",
                   bundle->holders[i].label, "state", holder_state_name(bundle->holders[i].state)),
            1);
    if (strcmp(bundle->device_name, "host") != 0)
        add_turns(metrics, bundle, user.chars);
}

static void add_channel(json_t *metrics, const gpupool_channel_info *channel)
{
    struct text user = user_text(channel->uid);
    const char *const *labels = LABELS("user", user.chars, "name", channel->name);

    add(metrics, "gpupool_channel_bytes", "Bytes reserved for the channel's cells.", labels, channel->bytes);
    add(metrics, "gpupool_channel_in_flight_cells", "Cells that are sent and not back.", labels, channel->in_flight);
    add(metrics, "gpupool_channel_sent_cells_total", "Cells sent.", labels, channel->sent);
    add(metrics, "gpupool_channel_skipped_cells_total", "Cells that a consumer skipped.", labels, channel->skipped);
    add(metrics, "gpupool_channel_dropped_cells_total", "Cells that a queue dropped.", labels, channel->queue.dropped);
}

void metrics_print(const struct snapshot *snapshot)
{
    json_t *metrics = must(json_object()), *metric, *value;
    const char *name, *labels;

    add_daemon(metrics, snapshot->stats);
    for (size_t i = 0; i < snapshot->stats->n_devices; i++)
        add_device(metrics, snapshot->stats->devices[i]);
    for (size_t i = 0; i < snapshot->stats->n_users; i++)
        add_user(metrics, snapshot->stats->users[i]);
    for (size_t i = 0, n = clients_count_rows(snapshot->clients); i < n; i++)
        add_client(metrics, snapshot->clients->clients[i]);
    for (size_t i = 0; i < snapshot->clients->n_jobs; i++)
        add_job(metrics, snapshot->clients->jobs[i]);
    for (size_t i = 0; i < snapshot->bundles->count; i++)
        add_bundle(metrics, snapshot->bundles->bundles[i]);
    for (size_t i = 0; i < snapshot->n_channels; i++)
        add_channel(metrics, &snapshot->channels[i]);

    json_object_foreach(metrics, name, metric)
    {
        printf("# HELP %s %s\n", name, json_string_value(json_object_get(metric, "help")));
        printf("# TYPE %s %s\n", name, strstr(name, "_total") ? "counter" : "gauge");
        json_object_foreach(json_object_get(metric, "series"), labels, value)
        {
            if (json_is_true(json_object_get(metric, "is_time")))
                printf("%s%s %.6f\n", name, labels, (double)value_of(value) / NS_PER_S);
            else
                printf("%s%s %ju\n", name, labels, (uintmax_t)value_of(value));
        }
    }
    json_decref(metrics);
}
