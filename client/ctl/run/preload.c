#include "client/ctl/run/preload.h"

#ifndef HAVE_CUDA

int preload_add_to_environment(struct error *err)
{
    return error_set(err, GPUPOOL_E_NO_DEVICE,
                     "this build of gpupool is host-only, so it cannot run jobs; install cuda.h and build again");
}

#else

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/ctl/output.h"
#include "client/ctl/own_files.h"
#include "common/base.h"
#include "common/container.h"

#define SEPARATORS " :"
#define SPECIAL SEPARATORS "$" /* to the loader, which knows no way to quote them */

/* A container may load its tools' library into every program, and a second copy would count everything twice. */
static int find_folder(struct path *out, struct error *err)
{
    if (access(CONTAINER_PRELOAD, R_OK) != 0)
        return own_folder_find(PRELOAD_LIBRARY, out, err);
    *out = (struct path){CONTAINER_TOOLS};
    return 0;
}

/* Whoever can write to the folder of links decides what the job's processes load, so it has to be the user's own. */
static bool link_from(const char *parent, const char *folder, struct path *out)
{
    struct path links, target;
    struct stat found;
    struct text name;

    if (!parent || *parent != '/' || strpbrk(parent, SPECIAL))
        return false;
    snprintf(name.chars, sizeof(name.chars), "gpupool-%u", geteuid());
    if (!path_fill(&links, parent, name.chars) || (mkdir(links.chars, 0755) != 0 && errno != EEXIST) ||
        lstat(links.chars, &found) != 0 || !S_ISDIR(found.st_mode) || found.st_uid != geteuid() ||
        (found.st_mode & (S_IWGRP | S_IWOTH)))
        return false;
    snprintf(name.chars, sizeof(name.chars), "%016" PRIx64, text_hash(folder));
    return path_fill(out, links.chars, name.chars) && (symlink(folder, out->chars) == 0 || errno == EEXIST) &&
           realpath(out->chars, target.chars) && strcmp(target.chars, folder) == 0;
}

/*
 * Gives the folder a name that LD_PRELOAD can hold. The link is to the folder, so that the library finds those beside
 * it. It is never removed, as the job's processes may outlive the runner. Nothing cleans the cache, so that is first.
 */
static int link_folder(struct path *folder, struct error *err)
{
    const char *home = getenv("HOME");
    struct path cache, link;

    const char *const parents[] = {getenv("XDG_CACHE_HOME"),
                                   home && path_fill(&cache, home, ".cache") ? cache.chars : NULL, getenv("TMPDIR"),
                                   "/tmp"};
    for (size_t i = 0; i < ARRAY_SIZE(parents); i++) {
        if (link_from(parents[i], folder->chars, &link)) {
            *folder = link;
            return 0;
        }
    }
    return error_set(err, GPUPOOL_E_SYSTEM,
                     "LD_PRELOAD cannot name %s, and there is no place for a link to it; set XDG_CACHE_HOME to a "
                     "folder of yours without a space, colon or dollar sign in its path",
                     folder->chars);
}

/* Another installation's copy is left out of the user's list, since two would count everything twice. */
static char *list_with(const char *folder, const char *others)
{
    char *list = NULL, *copy = must(strdup(others ? others : "")), *rest;
    size_t size;
    FILE *out = must(open_memstream(&list, &size));

    fprintf(out, "%s/" PRELOAD_LIBRARY, folder);
    for (char *entry = strtok_r(copy, SEPARATORS, &rest); entry; entry = strtok_r(NULL, SEPARATORS, &rest))
        if (strcmp(basename(entry), PRELOAD_LIBRARY) != 0)
            fprintf(out, ":%s", entry);
    fclose(out);
    free(copy);
    return must(list);
}

/* AddressSanitizer ends a program whose first library is another, in case that replaces malloc. Ours does not. */
static int let_sanitized_programs_start(struct error *err)
{
    const char *given = getenv("ASAN_OPTIONS");
    char *options;

    if (asprintf(&options, "verify_asan_link_order=0:%s", given ? given : "") < 0)
        return error_no_heap(err);
    int rc = setenv("ASAN_OPTIONS", options, true) == 0 ? 0 : error_no_heap(err);
    free(options);
    return rc;
}

int preload_add_to_environment(struct error *err)
{
    struct path folder;

    int rc = find_folder(&folder, err);
    if (rc == 0 && strpbrk(folder.chars, SPECIAL))
        rc = link_folder(&folder, err);
    if (rc != 0)
        return rc;
    const char *hidden = getenv(HIDING_PREFIX "LD_PRELOAD");
    char *list = list_with(folder.chars, hidden ? hidden : getenv("LD_PRELOAD"));
    unsetenv(HIDING_PREFIX "LD_PRELOAD");
    rc = setenv("LD_PRELOAD", list, true) == 0 ? 0 : error_no_heap(err);
    free(list);
    return rc != 0 ? rc : let_sanitized_programs_start(err);
}

#endif
