#include "client/ctl/command.h"

#include <assert.h>
#include <gpupool/binding.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/lib/session/device.h"
#include "common/units.h"

const char *option_value(const struct invocation *ctl, const char *name)
{
    for (size_t i = 0; i < MAX_OPTIONS && ctl->command->options[i].name; i++)
        if (strcmp(ctl->command->options[i].name, name) == 0)
            return ctl->values[i];
    assert(!"the command does not declare this option");
    return NULL;
}

int refuse_empty_values(const struct invocation *ctl, struct error *err)
{
    for (size_t i = 0; i < MAX_OPTIONS; i++)
        if (ctl->values[i] && ctl->command->options[i].value && !*ctl->values[i])
            return usage_error(err, "--%s needs a value", ctl->command->options[i].name);
    return 0;
}

int option_count(const struct invocation *ctl, const char *name, uint64_t max, uint64_t *out, struct error *err)
{
    const char *typed = option_value(ctl, name);
    struct error cause;

    return typed && parse_count(typed, max, out, &cause) != 0 ? usage_error(err, "--%s: %s", name, cause.text) : 0;
}

int parse_mode(const char *typed, uint32_t *out, struct error *err)
{
    char *end;
    unsigned long mode = strtoul(typed, &end, 8);

    if (*end || mode > 0777 || !(mode & S_IRUSR))
        return usage_error(err, "--mode takes an octal mode that lets the owner read, such as 640, not \"%s\"", typed);
    *out = (uint32_t)mode;
    return 0;
}

int refuse_terminal_output(struct error *err)
{
    if (isatty(STDOUT_FILENO))
        return usage_error(err, "raw bytes would garble the terminal: redirect them to a file, or pipe them to od");
    return 0;
}

int ctl_connect(struct invocation *ctl, struct error *err)
{
    gpupool_options options = {.struct_size = sizeof(options), .socket_path = ctl->socket, .label = "gpupoolctl"};

    if (ctl->pool)
        return 0;
    gpupool *pool = gpupool_context_new();
    if (!pool)
        return error_no_heap(err);
    pool->for_control = true;
    int rc = library_result(gpupool_context_start(pool, &options), err);
    if (rc == 0)
        ctl->pool = pool;
    else
        gpupool_disconnect(pool);
    return rc;
}

static Wire__Empty empty = WIRE__EMPTY__INIT;

int ctl_fetch_stats(struct invocation *ctl, struct call *call, struct error *err)
{
    *call = (struct call){CALL_INIT, .expect = WIRE__REPLY__BODY_STATS};
    call->request.body_case = WIRE__REQUEST__BODY_STATS;
    call->request.stats = &empty;

    int rc = ctl_connect(ctl, err);
    if (rc == 0)
        rc = rpc_call(ctl->pool, call, err);
    if (rc != 0)
        return rc;
    for (size_t i = 0; i < call->reply->stats->n_devices; i++) {
        if (!call->reply->stats->devices[i]->device) {
            call_end(call);
            return error_set(err, GPUPOOL_E_PROTOCOL, "the daemon sent figures that belong to no device");
        }
    }
    return 0;
}

int ctl_fetch_clients(struct invocation *ctl, struct call *call, struct error *err)
{
    *call = (struct call){CALL_INIT, .expect = WIRE__REPLY__BODY_CLIENTS};
    call->request.body_case = WIRE__REQUEST__BODY_CLIENTS;
    call->request.clients = &empty;

    int rc = ctl_connect(ctl, err);
    return rc != 0 ? rc : rpc_call(ctl->pool, call, err);
}

int ctl_find_device(const Wire__Stats *stats, const struct device_spec *spec, const Wire__Device **out,
                    struct error *err)
{
    unsigned matches = 0;

    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__Device *device = stats->devices[i]->device;
        struct uuid uuid;
        if (uuid_from_wire(device->uuid, &uuid) && device_spec_matches(spec, device->name, &uuid) && matches++ == 0)
            *out = device;
    }
    if (matches == 1)
        return 0;
    if (matches > 1)
        return error_set(err, GPUPOOL_E_INVALID, "%s fits %u GPUs; write more of the UUID", spec->name, matches);

    error_format(err, "the daemon has no device %s; it serves", spec->name);
    for (size_t i = 0; i < stats->n_devices; i++)
        error_append(err, "%s %s", i ? "," : "", stats->devices[i]->device->name);
    if (*stats->no_gpu_reason)
        error_append(err, " (%s)", stats->no_gpu_reason);
    return error_with_status(err, GPUPOOL_E_NO_DEVICE);
}

int ctl_device_uuid(struct invocation *ctl, const char *typed, struct uuid *out, struct error *err)
{
    const Wire__Device *device;
    struct device_spec spec;
    struct call call;

    if (parse_device(typed, &spec, err) != 0)
        return WRONG_USAGE;
    int rc = ctl_fetch_stats(ctl, &call, err);
    if (rc != 0)
        return rc;
    rc = ctl_find_device(call.reply->stats, &spec, &device, err);
    if (rc == 0)
        uuid_from_wire(device->uuid, out);
    call_end(&call);
    return rc;
}

int ctl_device_ordinal(struct invocation *ctl, const char *typed, int *out, struct error *err)
{
    struct uuid uuid;
    struct device *device;

    int rc = ctl_device_uuid(ctl, typed, &uuid, err);
    if (rc == 0)
        rc = device_by_wire(ctl->pool, uuid_to_wire(&uuid), &device, err);
    if (rc == 0)
        *out = device->ordinal;
    return rc;
}
