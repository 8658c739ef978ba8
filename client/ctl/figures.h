/* The figures that the daemon reports, as stats, clients, ls and top all show them. */
#pragma once

#include "client/ctl/command.h"
#include "client/ctl/output.h"

/* One number of a device's. */
struct figure {
    const char *key;    /* in JSON */
    const char *metric; /* for Prometheus */
    const char *help;
    size_t offset; /* in Wire__DeviceStats */
    bool is_time;  /* nanoseconds there, milliseconds in JSON, and seconds for Prometheus */
};

extern const struct figure device_figures[];
extern const size_t n_device_figures;

uint64_t figure_of(const struct figure *figure, const Wire__DeviceStats *device);

/* What the user or client holds on the named device, or NULL. */
const Wire__Usage *usage_on(Wire__Usage *const *usage, size_t n, const char *device);
uint64_t usage_total(Wire__Usage *const *usage, size_t n);

uint64_t client_bytes(const Wire__Client *client);
const char *client_state_name(const Wire__Client *client);

/* The largest holder first, and the runners of jobs last. */
void clients_sort(Wire__Clients *clients);

/* How many of the sorted clients a table shows. It leaves out the runners, whose rows are in the table of jobs. */
size_t clients_count_rows(const Wire__Clients *clients);

/* "pid 4242 (train.py, alice)". */
struct client_name {
    char chars[PROTOCOL_MAX_TEXT + 80];
};
struct client_name client_name(const Wire__Client *client);

json_t *client_json(const Wire__Client *client);

/* The first n clients, with a column for each device that any client uses. `full` adds SHARING and CGROUP. */
struct table clients_table(const Wire__Clients *clients, size_t n, const Wire__Stats *stats, bool full);

const char *bundle_state_name(gpupool_bundle_state state);
const char *bundle_standing_name(gpupool_bundle_standing standing);

/* "+host" marks a host copy. The standing follows, if it is not current. */
void table_bundle_state(struct table *table, const gpupool_bundle_info *bundle);
