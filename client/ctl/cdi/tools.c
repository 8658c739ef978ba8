#include "client/ctl/cdi/tools.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <link.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/ctl/models/atomic_file.h"
#include "client/ctl/output.h"
#include "common/base.h"
#include "common/container.h"

#define LAUNCHER_FILE "gpupool-launcher"

/* The link that names a library stays as it is. It will lead to the new file after an upgrade of that library. */
static int add(struct tools *tools, const char *folder, const char *file, const char *prefix, const char *name,
               struct error *err)
{
    struct path full_folder;

    if (tools->count == MAX_TOOLS)
        return error_set(err, GPUPOOL_E_LIMIT, "gpupoolctl has loaded over %d libraries; unset LD_PRELOAD", MAX_TOOLS);
    struct tool *tool = &tools->each[tools->count++];
    if (!realpath(folder, full_folder.chars) || !path_fill(&tool->source, full_folder.chars, file))
        return error_errno(err, "cannot find %s in %s", file, folder);
    snprintf(tool->name, sizeof(tool->name), "%s%s", prefix, name);
    return 0;
}

static int add_to_libraries(struct tools *tools, const char *path, const char *new_name, struct error *err)
{
    const char *file = strrchr(path, '/') + 1;
    char *folder = must(strndup(path, (size_t)(file - path)));

    int rc = add(tools, folder, file, "lib/", new_name ? new_name : file, err);
    free(folder);
    return rc;
}

static int add_libraries(struct tools *tools, struct error *err)
{
    /*
     * The parts of glibc work only with each other. So the container's libcuda must get the machine's copy of each part
     * that it needs, and so must a look-up of a user's name.
     */
    static const char *const parts[] = {LIBDL_SO, LIBM_SO, LIBPTHREAD_SO, LIBRT_SO, "libnss_files.so.2"};
    int rc = 0;

    for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
        if (!dlopen(parts[i], RTLD_LAZY))
            return error_set(err, GPUPOOL_E_SYSTEM, "cannot load a part of the C library: %s", dlerror());
    for (const struct link_map *library = _r_debug.r_map; rc == 0 && library; library = library->l_next) {
        const char *slash = strrchr(library->l_name, '/');
        if (slash && strcmp(slash + 1, PRELOAD_LIBRARY) != 0)
            rc = add_to_libraries(tools, library->l_name,
                                  library->l_addr == _r_debug.r_ldbase ? CONTAINER_LOADER : NULL, err);
    }
    return rc;
}

static int add_own_files(struct tools *tools, struct error *err)
{
    static const char *const of_jobs[] = {PRELOAD_LIBRARY, TOOL_PRELOAD_LIST};
    struct path program, folder, file;

    int rc = own_folder_find(LAUNCHER_FILE, &folder, err);
    if (rc == 0)
        rc = add(tools, folder.chars, LAUNCHER_FILE, "", TOOL_LAUNCHER, err);
    /* A host-only build has neither. */
    for (size_t i = 0; rc == 0 && i < ARRAY_SIZE(of_jobs); i++)
        if (path_fill(&file, folder.chars, of_jobs[i]) && access(file.chars, F_OK) == 0)
            rc = add(tools, folder.chars, of_jobs[i], "", of_jobs[i], err);
    if (rc == 0)
        rc = own_program_find(&program, err);
    return rc != 0 ? rc : add_to_libraries(tools, program.chars, "gpupoolctl", err);
}

int tools_find(struct tools **out, struct error *err)
{
    /* The kernel reports no loader if the loader itself is what was started, as by the launcher. */
    if (getauxval(AT_BASE) == 0)
        return error_set(err, GPUPOOL_E_INVALID,
                         "this gpupoolctl is itself one of a container's tools; run the installed one");

    struct tools *tools = must(calloc(1, sizeof(*tools)));
    int rc = add_own_files(tools, err);
    if (rc == 0)
        rc = add_libraries(tools, err);
    if (rc == 0)
        *out = tools;
    else
        free(tools);
    return rc;
}

const struct tool *tools_get(const struct tools *tools, const char *name)
{
    for (size_t i = 0; i < tools->count; i++)
        if (strcmp(tools->each[i].name, name) == 0)
            return &tools->each[i];
    return NULL;
}

int folder_make(const char *path, struct error *err)
{
    mode_t mask = umask(0);
    int rc = mkdir(path, 0755) == 0 || errno == EEXIST ? 0 : error_errno(err, "cannot create the folder %s", path);

    umask(mask);
    return rc;
}

static int copy_from(int source, const char *path, struct error *err)
{
    struct stat original;
    FILE *copy;
    ssize_t n_copied;

    int rc = atomic_file_begin(path, &copy, err);
    if (rc != 0)
        return rc;
    while ((n_copied = sendfile(fileno(copy), source, NULL, INT_MAX)) > 0)
        continue;
    if (n_copied == 0 && fstat(source, &original) == 0 &&
        fchmod(fileno(copy), original.st_mode & S_IXUSR ? 0755 : 0644) == 0)
        return atomic_file_commit(copy, path, err);
    rc = error_errno(err, "cannot write to %s", path);
    atomic_file_abandon(copy);
    return rc;
}

static int copy_tool(const struct tool *tool, const char *folder, struct error *err)
{
    struct path path;

    if (!path_fill(&path, folder, tool->name))
        return error_set(err, GPUPOOL_E_INVALID, "the folder's path is too long");
    int source = open(tool->source.chars, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return error_errno(err, "cannot read %s", tool->source.chars);
    int rc = copy_from(source, path.chars, err);
    close(source);
    return rc;
}

int tools_copy(const struct tools *tools, const char *folder, struct error *err)
{
    struct path libraries;

    int rc = folder_make(folder, err);
    if (rc == 0 && path_fill(&libraries, folder, "lib"))
        rc = folder_make(libraries.chars, err);
    for (size_t i = 0; rc == 0 && i < tools->count; i++)
        rc = copy_tool(&tools->each[i], folder, err);
    return rc;
}
