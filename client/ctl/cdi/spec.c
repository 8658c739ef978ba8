#include "client/ctl/cdi/spec.h"

#include <sys/stat.h>

#include "client/ctl/cdi/hooks.h"
#include "common/container.h"

/* Podman 4.3 takes no later version. */
#define CDI_VERSION "0.5.0"

/*
 * Each tool is mounted by itself. Such a mount keeps the file that it was made from, so a running container keeps one
 * consistent set through an upgrade, and a new container gets the new one.
 */
static void add_mount(json_t *mounts, const char *source, const char *target)
{
    json_push(mounts, must(json_pack("{s:s, s:s, s:[ssss]}", "hostPath", source, "containerPath", target, "options",
                                     "bind", "ro", "nosuid", "nodev")));
}

static void add_hook(json_t *hooks, const struct tools *tools, const char *moment, json_t *check)
{
    json_push(hooks, must(json_pack("{s:s, s:s, s:[ssso]}", "hookName", moment, "path",
                                    tools_get(tools, "lib/gpupoolctl")->source.chars, "args", "gpupoolctl", "cdi",
                                    "--hook", check)));
}

static json_t *device_of(const struct tools *tools, const Wire__Tenant *tenant, bool is_limited)
{
    json_t *edits = must(json_object()), *mounts = json_set_array(edits, "mounts");
    json_t *hooks = json_set_array(edits, "hooks");

    add_mount(mounts, tenant->mount, CONTAINER_SOCKET_FOLDER);
    add_hook(hooks, tools, "createRuntime", json_sprintf(HOOK_TENANT "%s", tenant->name));
    if (is_limited) {
        /* A variable would replace the image's own LD_PRELOAD, and `env -i` or sudo would drop it. */
        add_mount(mounts, tools_get(tools, TOOL_PRELOAD_LIST)->source.chars, "/etc/ld.so.preload");
        add_hook(hooks, tools, "poststart", json_string(HOOK_LIMITED));
    }
    return must(
        json_pack("{s:s+, s:o}", "name", tenant->name, is_limited ? LIMITED_SUFFIX : "", "containerEdits", edits));
}

static int check_path(const char *path, struct error *err)
{
    if (*path != '/' || !text_is_utf8(path))
        return error_set(err, GPUPOOL_E_INVALID, "a CDI file cannot name %s, which is not a full path in UTF-8", path);
    return 0;
}

static int check_tool(const struct tool *tool, struct error *err)
{
    struct stat file;

    if (stat(tool->source.chars, &file) != 0)
        return error_errno(err, "cannot read %s", tool->source.chars);
    if (!(file.st_mode & S_IROTH) || ((file.st_mode & S_IXUSR) && !(file.st_mode & S_IXOTH)))
        return error_set(err, GPUPOOL_E_DENIED, "a container's users could not use %s; run `chmod a+rX` on it",
                         tool->source.chars);
    return check_path(tool->source.chars, err);
}

static int check_tenant(const Wire__Tenant *tenant, struct error *err)
{
    if (*tenant->unavailable)
        return error_set(err, GPUPOOL_E_SYSTEM, "the tenant %s has no socket: %s", tenant->name, tenant->unavailable);
    return check_path(tenant->mount, err);
}

int spec_make(const struct tools *tools, const Wire__Tenants *tenants, json_t **out, struct error *err)
{
    int rc = 0;

    for (size_t i = 0; rc == 0 && i < tools->count; i++)
        rc = check_tool(&tools->each[i], err);
    for (size_t i = 0; rc == 0 && i < tenants->n_tenants; i++)
        rc = check_tenant(tenants->tenants[i], err);
    if (rc != 0)
        return rc;

    json_t *spec = must(json_pack("{s:s, s:s, s:{}}", "cdiVersion", CDI_VERSION, "kind", CDI_KIND, "containerEdits"));
    json_t *mounts = json_set_array(json_object_get(spec, "containerEdits"), "mounts");
    for (size_t i = 0; i < tools->count; i++) {
        struct path target;
        path_fill(&target, CONTAINER_TOOLS, tools->each[i].name);
        add_mount(mounts, tools->each[i].source.chars, target.chars);
    }
    add_mount(mounts, tools_get(tools, TOOL_LAUNCHER)->source.chars, "/usr/local/bin/gpupoolctl");

    json_t *devices = json_set_array(spec, "devices");
    for (size_t i = 0; i < tenants->n_tenants; i++) {
        json_push(devices, device_of(tools, tenants->tenants[i], false));
        if (tools_get(tools, TOOL_PRELOAD_LIST))
            json_push(devices, device_of(tools, tenants->tenants[i], true));
    }
    *out = spec;
    return 0;
}
