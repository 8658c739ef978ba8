#include "client/ctl/cdi/hooks.h"

#include <fcntl.h>
#include <gnu/lib-names.h>
#include <linux/magic.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "client/ctl/command.h"
#include "client/ctl/output.h"
#include "client/ctl/own_files.h"

#ifdef __x86_64__
#define GLIBC_LOADER "/lib64/" LD_SO
#define MUSL_LOADER "/lib/ld-musl-x86_64.so.1"
#else
#define GLIBC_LOADER "/lib/" LD_SO
#define MUSL_LOADER "/lib/ld-musl-aarch64.so.1"
#endif

#define START_NS (10 * NS_PER_S)

static bool is_tenant_check(const char *check)
{
    return strncmp(check, HOOK_TENANT, strlen(HOOK_TENANT)) == 0;
}

/* Both tenants' sockets would have the same place, and the runtime would just keep one of them. */
static int refuse_second_tenant(const char *own_check, const char *bundle, struct error *err)
{
    struct path path;
    json_error_t why;
    json_t *hook;
    size_t i;
    int rc = 0;

    path_fill(&path, bundle, "config.json");
    json_t *config = json_load_file(path.chars, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &why);
    if (!config)
        return error_set(err, GPUPOOL_E_INVALID, "cannot read %s: %s", path.chars, why.text);
    json_array_foreach(json_object_get(json_object_get(config, "hooks"), "createRuntime"), i, hook)
    {
        const char *program, *command, *option, *check;
        if (json_unpack(hook, "{s:[ssss]}", "args", &program, &command, &option, &check) == 0 &&
            strcmp(program, "gpupoolctl") == 0 && is_tenant_check(check) && strcmp(check, own_check) != 0)
            rc = error_set(err, GPUPOOL_E_INVALID, "a container can be only one tenant, and this was given %s and %s",
                           own_check, check);
    }
    json_decref(config);
    return rc;
}

static bool container_has(int pid, const char *file)
{
    struct path path;
    struct stat found;

    snprintf(path.chars, sizeof(path.chars), "/proc/%d/root%s", pid, file);
    return lstat(path.chars, &found) == 0;
}

/*
 * The container may have replaced its standard error by now, and the hook has more rights than it. So only a pipe or a
 * pseudo-terminal is opened, and anything else gives -1.
 */
static int open_standard_error(int pid)
{
    struct path path;
    struct statfs system;
    int stream = -1;

    snprintf(path.chars, sizeof(path.chars), "/proc/%d/fd/%d", pid, STDERR_FILENO);
    int place = open(path.chars, O_PATH | O_CLOEXEC);
    if (place < 0)
        return -1;
    snprintf(path.chars, sizeof(path.chars), "/proc/self/fd/%d", place);
    if (fstatfs(place, &system) == 0 && (system.f_type == PIPEFS_MAGIC || system.f_type == DEVPTS_SUPER_MAGIC))
        stream = open(path.chars, O_WRONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    close(place);
    return stream;
}

/* 0 once the process has ended. */
static ino_t program_of(int pid)
{
    struct path path;
    struct stat program;

    snprintf(path.chars, sizeof(path.chars), "/proc/%d/exe", pid);
    return stat(path.chars, &program) == 0 ? program.st_ino : 0;
}

/*
 * Nobody sees what a hook prints unless it fails, so this writes to the container's own standard error. Some versions
 * of runc call the hook before the start, when Podman is not yet showing that stream. A child then waits for the start.
 */
static void warn_container(int pid, bool has_started, const char *reason)
{
    ino_t runtime = program_of(pid);
    int stream = open_standard_error(pid);

    if (stream < 0)
        return;
    signal(SIGPIPE, SIG_IGN);
    if (!has_started && daemon(false, false) == 0)
        for (uint64_t end = now_ns() + START_NS; program_of(pid) == runtime && now_ns() < end;)
            nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
    dprintf(stream, "gpupool: %s, so their own GPU memory is not under the tenant's limit\n", reason);
    close(stream);
}

/* NULL if they will be counted. */
static const char *why_programs_are_uncounted(int pid)
{
    if (container_has(pid, MUSL_LOADER))
        return "this image has musl, whose programs cannot load gpupool's library";
    if (!container_has(pid, GLIBC_LOADER))
        return "this image has no " GLIBC_LOADER " to load gpupool's library into its programs";
    return NULL;
}

int hook_run(const char *check, struct error *err)
{
    const char *bundle, *status, *reason;
    json_error_t why;
    int pid, rc = 0;

    if (!is_tenant_check(check) && strcmp(check, HOOK_LIMITED) != 0)
        return usage_error(err, "--hook is for container runtimes, and has no check \"%s\"", check);
    json_t *state = json_loadf(stdin, 0, &why);
    if (!state ||
        json_unpack_ex(state, &why, 0, "{s:s, s:s, s:i}", "bundle", &bundle, "status", &status, "pid", &pid) != 0)
        rc = error_set(err, GPUPOOL_E_INVALID, "standard input is not the state of a container: %s", why.text);
    else if (is_tenant_check(check))
        rc = refuse_second_tenant(check, bundle, err);
    else if ((reason = why_programs_are_uncounted(pid)))
        warn_container(pid, strcmp(status, "running") == 0, reason);
    json_decref(state);
    return rc;
}
