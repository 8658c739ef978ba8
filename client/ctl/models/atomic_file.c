#include "client/ctl/models/atomic_file.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base.h"

static char temporary[PATH_MAX];

static void remove_and_die(int number)
{
    unlink(temporary);
    signal(number, SIG_DFL);
    raise(number);
}

static void remove_on_signals(void)
{
    static const int fatal[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    struct sigaction before;

    for (size_t i = 0; i < ARRAY_SIZE(fatal); i++)
        if (sigaction(fatal[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(fatal[i], &(struct sigaction){.sa_handler = remove_and_die}, NULL);
    signal(SIGXFSZ, SIG_IGN); /* so that a write reports the file-size limit */
}

static mode_t mode_of_new_file(void)
{
    mode_t mask = umask(0);

    umask(mask);
    return 0666 & ~mask;
}

int atomic_file_begin(const char *path, FILE **out, struct error *err)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;

    if (exists && !S_ISREG(old.st_mode))
        return error_set(err, GPUPOOL_E_INVALID, "%s is %s; give a file's name, or - for standard output", path,
                         S_ISDIR(old.st_mode) ? "a folder" : "a pipe or a device");
    if (exists && access(path, W_OK) != 0)
        return error_errno(err, "cannot write to %s", path);
    snprintf(temporary, sizeof(temporary), "%.*s.gpupool-XXXXXX", (int)(basename(path) - path), path);
    remove_on_signals();
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "cannot create %s", path);
    /* Where the file system has no modes, it stays as private as it was made. */
    (void)fchmod(fd, exists ? old.st_mode & 0777 : mode_of_new_file());
    *out = fdopen(fd, "w");
    if (*out)
        return 0;
    close(fd);
    unlink(temporary);
    return error_no_heap(err);
}

int atomic_file_commit(FILE *stream, const char *path, struct error *err)
{
    int rc = fflush(stream) == 0 && fsync(fileno(stream)) == 0 ? 0 : error_errno(err, "cannot write to %s", path);

    if (fclose(stream) != 0 && rc == 0)
        rc = error_errno(err, "cannot write to %s", path);
    if (rc == 0 && rename(temporary, path) != 0)
        rc = error_errno(err, "cannot create %s", path);
    if (rc != 0)
        unlink(temporary);
    return rc;
}

void atomic_file_abandon(FILE *stream)
{
    fclose(stream);
    unlink(temporary);
}
