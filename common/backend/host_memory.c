/* How much host memory there is. A failing fallocate() wakes the OOM killer, so the pool has to know beforehand. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/backend/host.h"

struct cgroup_files {
    const char *controller; /* as a line of /proc/self/cgroup has it */
    const char *mount, *limit, *usage;
    const char *cache[2]; /* keys in memory.stat: pages that the kernel can take back */
};

static const struct cgroup_files cgroup_versions[] = {
    {"::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

struct bounds {
    uint64_t size, available;
};

/* The number after `key` at the start of a line. False if there is none, as for a limit of "max". */
static bool read_number(const char *folder, const char *name, const char *key, uint64_t *out)
{
    char line[PATH_MAX + 64];
    bool found = false;

    snprintf(line, sizeof(line), "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return false;
    while (!found && fgets(line, sizeof(line), file)) {
        if (strncmp(line, key, strlen(key)) != 0)
            continue;
        char *end;
        *out = strtoull(line + strlen(key), &end, 10);
        found = end != line + strlen(key);
    }
    fclose(file);
    return found;
}

static void apply_cgroup(const struct cgroup_files *files, const char *folder, struct bounds *bounds)
{
    uint64_t limit, usage, cache;

    if (!read_number(folder, files->limit, "", &limit) || limit >= INT64_MAX / 2)
        return;
    bounds->size = min_u64(bounds->size, limit);
    if (!read_number(folder, files->usage, "", &usage))
        return;
    for (size_t i = 0; i < ARRAY_SIZE(files->cache); i++)
        if (read_number(folder, "memory.stat", files->cache[i], &cache))
            usage = excess(usage, cache);
    bounds->available = min_u64(bounds->available, excess(limit, usage));
}

/* Every ancestor's limit binds too. */
static void apply_ancestors(const struct cgroup_files *files, const char *path, struct bounds *bounds)
{
    char folder[PATH_MAX];

    snprintf(folder, sizeof(folder), "%s%.*s", files->mount, (int)strcspn(path, "\n"), path);
    for (char *slash = folder; slash; slash = strrchr(folder + strlen(files->mount), '/')) {
        if (slash != folder)
            *slash = '\0';
        apply_cgroup(files, folder, bounds);
    }
}

static struct bounds bounded_by_cgroups(uint64_t available)
{
    struct bounds bounds = {(uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE), available};
    char lines[2 * PATH_MAX] = "";
    FILE *file = fopen("/proc/self/cgroup", "re");

    if (file) {
        lines[fread(lines, 1, sizeof(lines) - 1, file)] = '\0';
        fclose(file);
    }
    for (size_t i = 0; i < ARRAY_SIZE(cgroup_versions); i++) {
        const char *at = strstr(lines, cgroup_versions[i].controller);
        if (at)
            apply_ancestors(&cgroup_versions[i], at + strlen(cgroup_versions[i].controller), &bounds);
    }
    return bounds;
}

uint64_t host_memory_size(void)
{
    return bounded_by_cgroups(0).size;
}

int host_memory_available(uint64_t *out, struct error *err)
{
    uint64_t kib;

    if (!read_number("/proc", "meminfo", "MemAvailable:", &kib))
        return error_errno(err, "cannot read /proc/meminfo");

    /* The margin is for page tables, for the daemon itself, and for whoever else allocates meanwhile. */
    struct bounds bounds = bounded_by_cgroups(kib * KIB);
    *out = excess(bounds.available, min_u64(512 * MIB, max_u64(bounds.size / 16, 16 * MIB)));
    return 0;
}
