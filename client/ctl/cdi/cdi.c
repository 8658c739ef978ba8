/* `gpupoolctl cdi`: gives containers a tenant's socket and the tools. docs/containers.md is its guide. */
#include <stdlib.h>

#include "client/ctl/cdi/hooks.h"
#include "client/ctl/cdi/spec.h"
#include "client/ctl/commands.h"
#include "client/ctl/models/atomic_file.h"
#include "client/ctl/tenants.h"
#include "common/container.h"

#define DEFAULT_FOLDER "/etc/cdi"
#define DEFAULT_FILE DEFAULT_FOLDER "/gpupool.json"

static int write_file(const json_t *spec, const char *path, struct error *err)
{
    FILE *file;

    int rc = atomic_file_begin(path, &file, err);
    if (rc != 0)
        return rc;
    json_dumpf(spec, file, JSON_INDENT(2));
    fputc('\n', file);
    if (!ferror(file))
        return atomic_file_commit(file, path, err);
    rc = error_errno(err, "cannot write to %s", path);
    atomic_file_abandon(file);
    return rc;
}

static void print_devices(const json_t *spec, const char *path)
{
    const json_t *devices = json_object_get(spec, "devices");

    print_line(stdout, "wrote %s, with these devices:", path);
    for (size_t i = 0; i < json_array_size(devices); i++)
        print_line(stdout, "  " CDI_KIND "=%s", json_string_value(json_object_get(json_array_get(devices, i), "name")));
}

static int deliver(json_t *spec, const char *output, struct error *err)
{
    const char *path = output ? output : DEFAULT_FILE;

    if (strcmp(path, "-") == 0) {
        json_print(spec);
        return 0;
    }
    int rc = output ? 0 : folder_make(DEFAULT_FOLDER, err);
    if (rc == 0)
        rc = write_file(spec, path, err);
    if (rc == 0)
        print_devices(spec, path);
    json_decref(spec);
    return rc;
}

static int write_spec(struct invocation *ctl, const struct tools *tools, struct error *err)
{
    struct call call;
    json_t *spec = NULL;

    int rc = tenants_list(ctl, &call, err);
    if (rc != 0)
        return rc;
    if (call.reply->tenants->n_tenants == 0)
        rc = error_set(err, GPUPOOL_E_NOT_FOUND,
                       "the daemon has no named tenant; add a [tenant NAME] section to its config, and reload it");
    else
        rc = spec_make(tools, call.reply->tenants, &spec, err);
    call_end(&call);
    return rc != 0 ? rc : deliver(spec, option_value(ctl, "output"), err);
}

static int run_cdi(struct invocation *ctl, struct error *err)
{
    const char *hook = option_value(ctl, "hook"), *folder = option_value(ctl, "copy-tools");
    struct tools *tools;

    int rc = refuse_empty_values(ctl, err);
    if (rc != 0)
        return rc;
    if (option_given(ctl, "output") + (hook != NULL) + (folder != NULL) > 1)
        return usage_error(err, "give only one of --output, --copy-tools and --hook");
    if (hook)
        return hook_run(hook, err);
    rc = tools_find(&tools, err);
    if (rc != 0)
        return rc;
    rc = folder ? tools_copy(tools, folder, err) : write_spec(ctl, tools, err);
    if (rc == 0 && !tools_get(tools, TOOL_PRELOAD_LIST))
        print_line(stderr, "gpupoolctl: this build cannot limit a container's own programs, since it was made without "
                           "cuda.h or libprotobuf-c.a");
    free(tools);
    return rc;
}

const struct command cdi_command = {
    .name = "cdi",
    .summary = "let containers join a tenant with one flag",
    .details = "Writes a Container Device Interface file for Podman, Docker and others. With\n"
               "--device " CDI_KIND "=NAME, a container gets that tenant's socket and\n"
               "gpupoolctl. With NAME" LIMITED_SUFFIX ", its own CUDA programs are also under the\n"
               "tenant's limit. Run it again after adding or removing a tenant.\n",
    .options =
        {
            {"output", "FILE", "default: " DEFAULT_FILE "; - for standard output"},
            {"copy-tools", "FOLDER", "only fill a folder for a pod's " CONTAINER_TOOLS},
            {"hook", "CHECK", "for the container runtime, as the file says"},
        },
    .run = run_cdi,
};
