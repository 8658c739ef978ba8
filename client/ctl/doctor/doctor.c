#include "client/ctl/commands.h"
#include "client/ctl/doctor/checks.h"
#include "client/ctl/tenants.h"

static void check_tenants(struct report *report, struct invocation *ctl)
{
    struct check check = {report, "tenant"};
    struct error err;
    struct call call;

    if (tenants_list(ctl, &call, &err) != 0) {
        report_add(check, VERDICT_FAILED, "see `systemctl status gpupoold`", "%s", err.text);
        return;
    }
    for (size_t i = 0; i < call.reply->tenants->n_tenants; i++) {
        const Wire__Tenant *tenant = call.reply->tenants->tenants[i];
        if (*tenant->unavailable)
            report_add(check, VERDICT_FAILED, "mend that, and reload the daemon's config", "%s has no socket: %s",
                       tenant->name, tenant->unavailable);
        else
            report_ok(check, "%s is served on %s", tenant->name, tenant->socket);
    }
    call_end(&call);
}

/* Leaves the process unconnected, as the trials fork. */
static bool check_daemon(struct report *report, struct invocation *ctl, struct call *call)
{
    struct check check = {report, "daemon"};
    struct error err;
    int rc = ctl_fetch_stats(ctl, call, &err);

    if (rc == 0)
        report_ok(check, "pid %u, up %s, %u client%s", call->reply->stats->pid,
                  age_text(call->reply->stats->uptime_ms).chars, call->reply->stats->clients,
                  plural(call->reply->stats->clients));
    else if (rc == GPUPOOL_E_QUOTA)
        report_add(check, VERDICT_FAILED, "end some of your clients, or raise the quota in the daemon's config", "%s",
                   err.text);
    else
        report_add(check, VERDICT_FAILED, "see `systemctl status gpupoold`, and run `sudo systemctl restart gpupoold`",
                   "%s", err.text);
    if (rc == 0)
        check_tenants(report, ctl);
    gpupool_disconnect(ctl->pool);
    ctl->pool = NULL;
    return rc == 0;
}

static void check_service(struct report *report, const char *socket, const Wire__Stats *stats)
{
    check_descriptors(report, stats);
    check_restart_store(report, stats);
    bool has_driver = check_driver(report, stats);

    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];
        bool is_gpu = device->device->uuid.len > 0;
        if (*device->device->unavailable) {
            report_add((struct check){report, "available", device->device->name}, VERDICT_FAILED,
                       "make `nvidia-smi` work, and check `gpus` in the daemon's config; the daemon tries again by "
                       "itself, and at a reload",
                       "no, and the %s on it are kept: %s", size_text(device->reserved_bytes).chars,
                       device->device->unavailable);
            continue;
        }
        if (is_gpu) {
            check_compute_mode(report, device);
            check_persistence_mode(report, device);
        }
        /* A limit of 0 is how a config turns a device off. */
        if (device->device->limit > 0 && (!is_gpu || (has_driver && device->compute_mode == 0)))
            check_round_trip(report, socket, device->device);
    }
}

static int run_doctor(struct invocation *ctl, struct error *err)
{
    struct report report = {.checks = option_given(ctl, "json") ? must(json_array()) : NULL};
    struct call call;

    if (check_socket(&report, ctl->socket) && check_daemon(&report, ctl, &call)) {
        check_service(&report, ctl->socket, call.reply->stats);
        call_end(&call);
    } else {
        check_driver(&report, NULL);
    }
    if (report.checks)
        json_print(must(json_pack("{s:b, s:o}", "ok", report.failures == 0, "checks", report.checks)));
    if (report.failures)
        return error_set(err, GPUPOOL_E_SYSTEM, "%u check%s failed", report.failures, plural(report.failures));
    return 0;
}

const struct command doctor_command = {
    .name = "doctor",
    .summary = "check the set-up, and say how to mend it",
    .details = "Checks the socket, the group, the daemon, descriptor limits, the driver and each\n"
               "GPU's modes, and passes memory between two processes on each device. Run it as\n"
               "the user, and in the container, that has the trouble. Exits with 1 if a check\n"
               "failed; warnings do not count.\n",
    .options = {OPTION_JSON},
    .run = run_doctor,
};
