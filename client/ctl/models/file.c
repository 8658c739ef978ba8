#include "client/ctl/models/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/ctl/models/impostor.h"
#include "common/model_index.h"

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

static int read_at(int fd, const char *path, uint64_t offset, void *to, size_t size, struct error *err)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)to + done, size - done, (off_t)(offset + done));
        if (got < 0)
            return error_errno(err, "%s: cannot read", path);
        if (got == 0)
            return error_set(err, GPUPOOL_E_INVALID, "%s: was truncated while being read", path);
        done += (size_t)got;
    }
    return 0;
}

int file_read_start(int fd, const char *path, void *to, size_t size, struct error *err)
{
    return read_at(fd, path, 0, to, size, err);
}

int file_compare(const char *a, uint64_t a_offset, const char *b, uint64_t b_offset, uint64_t size, bool *equal,
                 struct error *err)
{
    char a_bytes[64 * KIB], b_bytes[sizeof(a_bytes)];
    int a_fd = -1, b_fd = -1;
    struct stat status;

    int rc = file_open(a, &a_fd, &status, err);
    if (rc == 0)
        rc = file_open(b, &b_fd, &status, err);
    *equal = true;
    for (uint64_t done = 0; rc == 0 && *equal && done < size; done += sizeof(a_bytes)) {
        size_t n = min_u64(size - done, sizeof(a_bytes));

        rc = read_at(a_fd, a, a_offset + done, a_bytes, n, err);
        if (rc == 0)
            rc = read_at(b_fd, b, b_offset + done, b_bytes, n, err);
        *equal = rc == 0 && memcmp(a_bytes, b_bytes, n) == 0;
    }
    if (a_fd >= 0)
        close(a_fd);
    if (b_fd >= 0)
        close(b_fd);
    return rc;
}

static int read_text(int fd, const char *path, size_t size, char **out, size_t *length, struct error *err)
{
    static const char bom[] = "\xef\xbb\xbf";

    if (size > MAX_INDEX_SIZE)
        return error_set(err, GPUPOOL_E_LIMIT, "%s: has %zu bytes, and the limit for JSON is 256 MiB", path, size);
    char *text = calloc(size + 1, 1);
    if (!text)
        return error_no_heap(err);
    int rc = file_read_start(fd, path, text, size, err);
    if (rc == 0 && impostor_check(path, text, size, err) != 0)
        rc = file_blame(path, err);
    /* Windows PowerShell writes UTF-16 by default. Its first characters then have zero bytes, which JSON cannot. */
    if (rc == 0 && memchr(text, 0, min_u64(size, 4)))
        rc = error_set(err, GPUPOOL_E_INVALID, "%s: is UTF-16 or binary, not UTF-8 text; save it as UTF-8", path);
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

bool path_has_entry(const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat status;

    return snprintf(path, sizeof(path), "%s/%s", folder, name) < PATH_MAX && lstat(path, &status) == 0;
}

/* By its spelling alone: symbolic links are followed, since the Hugging Face cache is made of them. */
bool path_leaves_folder(const char *path)
{
    return path[0] == '/' || strcmp(path, "..") == 0 || strncmp(path, "../", 3) == 0 || strstr(path, "/../") ||
           name_ends_with(path, "/..");
}

bool name_ends_with(const char *name, const char *suffix)
{
    size_t length = strlen(name), n = strlen(suffix);

    return length >= n && strcasecmp(name + length - n, suffix) == 0;
}
