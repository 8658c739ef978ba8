/*
 * Preloaded into the daemon, this hides what gVisor does not tell: SO_PEERGROUPS, and the NSpid line of a process's
 * status. With GVISOR_BARE_FDINFO set, a pidfd's fdinfo also lacks its Pid and NSpid lines.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define EXPORTED __attribute__((visibility("default")))
#define REAL(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

enum {
    MAX_FILE_SIZE = 16384
};

EXPORTED int getsockopt(int fd, int level, int option, void *value, socklen_t *size)
{
    if (level != SOL_SOCKET || option != SO_PEERGROUPS)
        return REAL(getsockopt)(fd, level, option, value, size);
    errno = ENOPROTOOPT;
    return -1;
}

static bool starts_with(const char *line, const char *prefix)
{
    return strncmp(line, prefix, strlen(prefix)) == 0;
}

static FILE *censor(const char *path, FILE *file)
{
    bool bare_fdinfo = getenv("GVISOR_BARE_FDINFO") && fnmatch("/proc/*/fdinfo/*", path, 0) == 0;

    if (!file || (!bare_fdinfo && fnmatch("/proc/*/status", path, 0) != 0))
        return file;
    FILE *copy = fmemopen(NULL, MAX_FILE_SIZE, "w+");
    if (!copy)
        abort();
    for (char line[512]; fgets(line, sizeof(line), file);)
        if (!starts_with(line, "NSpid:") && !(bare_fdinfo && starts_with(line, "Pid:")))
            fputs(line, copy);
    fclose(file);
    rewind(copy);
    return copy;
}

EXPORTED FILE *fopen(const char *path, const char *mode)
{
    return censor(path, REAL(fopen)(path, mode));
}
