#include <inttypes.h>

#include "client/ctl/commands.h"
#include "client/ctl/figures.h"

static void print_json(const Wire__Reclaimed *reclaimed)
{
    json_t *object = json_object();

    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < reclaimed->n_results; i++) {
        const Wire__Reclaimed__Result *result = reclaimed->results[i];
        json_t *device = json_object();
        json_set_text(device, "name", result->device);
        json_set_number(device, "freed_bytes", result->freed_bytes);
        json_set_number(device, "freed_nodes", result->freed_nodes);
        json_set_number(device, "kept_bytes", result->kept_bytes);
        json_push(devices, device);
    }
    json_t *silent = json_set_array(object, "silent");
    for (size_t i = 0; i < reclaimed->n_silent; i++)
        json_push(silent, client_json(reclaimed->silent[i]));
    json_set_number(object, "dropped_tickets", reclaimed->dropped_tickets);
    json_print(object);
}

static void print_lines(const Wire__Reclaimed *reclaimed, bool tickets)
{
    if (tickets)
        printf("dropped %" PRIu64 " held ticket%s\n", reclaimed->dropped_tickets, plural(reclaimed->dropped_tickets));
    for (size_t i = 0; i < reclaimed->n_results; i++) {
        const Wire__Reclaimed__Result *result = reclaimed->results[i];
        print_line(stdout, "%s: freed %s in %" PRIu64 " node%s; %s still reserved", result->device,
                   size_text(result->freed_bytes).chars, result->freed_nodes, plural(result->freed_nodes),
                   size_text(result->kept_bytes).chars);
    }
    for (size_t i = 0; i < reclaimed->n_silent; i++)
        print_line(stdout, "%s did not answer, and keeps %s; it may be stopped, or waiting for its GPU work",
                   client_name(reclaimed->silent[i]).chars, size_text(client_bytes(reclaimed->silent[i])).chars);
}

static int run_release(struct invocation *ctl, struct error *err)
{
    const char *device = option_value(ctl, "device");
    Wire__Reclaim reclaim = WIRE__RECLAIM__INIT;
    struct call call = {CALL_INIT, .slow = true, .expect = WIRE__REPLY__BODY_RECLAIMED};
    struct uuid uuid = {0};

    int rc = device ? ctl_device_uuid(ctl, device, &uuid, err) : ctl_connect(ctl, err);
    if (rc != 0)
        return rc;
    reclaim.all_devices = !device;
    reclaim.tickets = option_given(ctl, "tickets");
    reclaim.device = uuid_to_wire(&uuid);
    call.request.body_case = WIRE__REQUEST__BODY_RECLAIM;
    call.request.reclaim = &reclaim;
    rc = rpc_call(ctl->pool, &call, err);
    if (rc != 0)
        return rc;

    if (option_given(ctl, "json"))
        print_json(call.reply->reclaimed);
    else
        print_lines(call.reply->reclaimed, reclaim.tickets);
    call_end(&call);
    return 0;
}

const struct command release_command = {
    .name = "release",
    .summary = "give idle memory back to the driver now",
    .details = "Recalls clients' empty leases and frees idle nodes, without waiting for the idle\n"
               "timeout. Memory in use is never touched. Prints what was freed, what is still\n"
               "reserved, and who did not answer.\n"
               "\n"
               "--tickets first drops the held tickets that `gpupoolctl clients` lists, such as\n"
               "arrays on a Python queue. A receiver that comes for one later gets an error.\n"
               "Root and the daemon's user drop everyone's, and others only their own.\n",
    .options = {{"device", "DEVICE", "only this one: host, cuda:N, N or a UUID"},
                {"tickets", NULL, "also drop held tickets"},
                OPTION_JSON},
    .run = run_release,
};
