#include "client/ctl/models/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/ctl/models/impostor.h"

#define MAX_TEXT (256 * MIB) /* an index of a million long names */

static int cannot_open(const char *path, struct error *err)
{
    char target[PATH_MAX];

    if (errno != ENOENT)
        return error_errno(err, "%s: cannot open", path);
    ssize_t length = readlink(path, target, sizeof(target));
    if (length > 0)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "%s: is a symbolic link to %.*s, which is missing; download it again, or copy the model "
                         "with cp -rL",
                         path, (int)length, target);
    return error_set(err, GPUPOOL_E_NOT_FOUND, "%s: is missing (no such file or folder)", path);
}

int file_open(const char *path, int *fd, struct stat *status, struct error *err)
{
    int opened = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    int rc = 0;

    if (opened < 0)
        return cannot_open(path, err);
    if (fstat(opened, status) != 0)
        rc = error_errno(err, "%s: cannot examine", path);
    else if (!S_ISREG(status->st_mode))
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: is %s, not a regular file", path,
                       S_ISDIR(status->st_mode) ? "a folder" : "a pipe or a device");
    if (rc == 0)
        *fd = opened;
    else
        close(opened);
    return rc;
}

int file_read_start(int fd, const char *path, void *to, size_t size, struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)to + done, size - done, (off_t)done);
        if (got < 0)
            return error_errno(err, "%s: cannot read", path);
        if (got == 0)
            return error_set(err, GPUPOOL_E_INVALID, "%s: was truncated while being read", path);
        done += (size_t)got;
    }
    return 0;
}

static int read_text(int fd, const char *path, size_t size, char **out, size_t *length, struct error *err)
{
    static const char bom[] = "\xef\xbb\xbf";

    if (size > MAX_TEXT)
        return error_set(err, GPUPOOL_E_LIMIT, "%s: has %zu bytes, and the limit for an index is 256 MiB", path, size);
    char *text = calloc(size + 1, 1);
    if (!text)
        return error_no_heap(err);
    int rc = file_read_start(fd, path, text, size, err);
    if (rc == 0 && impostor_check(path, text, size, err) != 0)
        rc = file_blame(path, err);
    if (rc != 0) {
        free(text);
        return rc;
    }
    size_t skip = strncmp(text, bom, strlen(bom)) == 0 ? strlen(bom) : 0;
    *out = memmove(text, text + skip, size - skip + 1);
    *length = size - skip;
    return 0;
}

int file_read_text(const char *path, char **out, size_t *size, struct error *err)
{
    struct stat status;
    int fd;

    int rc = file_open(path, &fd, &status, err);
    if (rc != 0)
        return rc;
    rc = read_text(fd, path, (size_t)status.st_size, out, size, err);
    close(fd);
    return rc;
}

int file_check_unchanged(int fd, const char *path, const struct stat *before, struct error *err)
{
    struct stat now;

    if (fstat(fd, &now) != 0)
        return error_errno(err, "%s: cannot examine", path);
    if (now.st_dev != before->st_dev || now.st_ino != before->st_ino || now.st_size != before->st_size ||
        now.st_mtim.tv_sec != before->st_mtim.tv_sec || now.st_mtim.tv_nsec != before->st_mtim.tv_nsec)
        return error_set(err, GPUPOOL_E_INVALID, "%s: changed while being loaded; load it again once it is complete",
                         path);
    return 0;
}

int file_blame(const char *path, struct error *err)
{
    struct error cause = *err;

    return error_set(err, cause.status, "%s: %s", path, cause.text);
}

char *path_join(const char *folder, const char *name)
{
    char *path;

    return asprintf(&path, "%s%s%s", folder, name_ends_with(folder, "/") ? "" : "/", name) < 0 ? NULL : path;
}

bool name_ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name), n = strlen(suffix);

    return length >= n && strcasecmp(name + length - n, suffix) == 0;
}
