#include "client/ctl/own_files.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base.h"

bool path_fill(struct path *out, const char *folder, const char *name)
{
    return (size_t)snprintf(out->chars, sizeof(out->chars), "%s/%s", folder, name) < sizeof(out->chars);
}

int own_program_find(struct path *out, struct error *err)
{
    if (!realpath("/proc/self/exe", out->chars))
        return error_errno(err, "cannot find this program's own file through /proc/self/exe");
    return 0;
}

int own_folder_find(const char *file, struct path *out, struct error *err)
{
    /* That of an installation, and that of the build tree and the wheel. */
    static const char *const places[] = {INSTALLED_FOLDER, "../lib"};
    struct path own, place, found;

    int rc = own_program_find(&own, err);
    if (rc != 0)
        return rc;
    *strrchr(own.chars, '/') = '\0';
    for (size_t i = 0; i < ARRAY_SIZE(places); i++)
        if (path_fill(&place, *places[i] == '/' ? "" : own.chars, places[i]) && realpath(place.chars, out->chars) &&
            path_fill(&found, out->chars, file) && access(found.chars, R_OK) == 0)
            return 0;
    return error_set(err, GPUPOOL_E_NOT_FOUND,
                     "cannot read %s in " INSTALLED_FOLDER " or ../lib, as seen from %s; install gpupool again", file,
                     own.chars);
}
