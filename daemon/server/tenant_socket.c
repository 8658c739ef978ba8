#include "daemon/server/tenant_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/protocol.h"

#define GUARD ".d"
#define MOUNT "mount"
#define SOCKET_FILE MOUNT "/gpupool.sock"
#define NEW_SOCKET "s" /* in the guard. It is short, because the path of a bind() is limited. */

_Static_assert(TENANT_SOCKET_SIZE + sizeof(GUARD "/" NEW_SOCKET) - 1 <= sizeof(((struct sockaddr_un *)0)->sun_path),
               "the longest path can be bound");

struct path {
    char chars[TENANT_SOCKET_SIZE + sizeof(GUARD "/" SOCKET_FILE)];
};

static struct path joined(const char *path, const char *suffix)
{
    struct path whole;

    snprintf(whole.chars, sizeof(whole.chars), "%s%s", path, suffix);
    return whole;
}

static int cannot_write(const char *path, struct error *err)
{
    error_errno(err, "cannot write to %s", path);
    return error_append(err, "; choose a folder that the daemon's user can write to. The system unit also needs "
                             "ReadWritePaths= for any but /run/gpupool");
}

int tenant_socket_check_place(const char *path, struct error *err)
{
    struct path copy = joined(path, GUARD);

    for (char *folder = copy.chars; access(folder, W_OK | X_OK) < 0; folder = dirname(folder))
        if (errno != ENOENT)
            return cannot_write(folder, err);
    return 0;
}

static int open_guard(const char *path, int *out, struct error *err)
{
    struct path guard = joined(path, GUARD);
    struct stat folder;

    for (char *slash = guard.chars; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        if (mkdir(guard.chars, 0755) < 0 && errno != EEXIST)
            return cannot_write(guard.chars, err);
    }
    if (mkdir(guard.chars, 0700) < 0 && errno != EEXIST)
        return cannot_write(guard.chars, err);

    int fd = open(guard.chars, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC), rc = 0;
    if (fd < 0 || fstat(fd, &folder) < 0)
        rc = error_errno(err, "cannot open the folder %s", guard.chars);
    else if (folder.st_uid != geteuid())
        rc = error_set(err, GPUPOOL_E_DENIED, "%s belongs to uid %u, and not to the daemon's user; remove it",
                       guard.chars, folder.st_uid);
    else if (flock(fd, LOCK_EX | LOCK_NB) < 0)
        rc = errno == EWOULDBLOCK
                 ? error_set(err, GPUPOOL_E_EXISTS, "another tenant or daemon has %s; choose another socket", path)
                 : error_errno(err, "cannot lock %s", guard.chars);
    if (rc == 0)
        *out = fd;
    else if (fd >= 0)
        close(fd);
    return rc;
}

/* Whoever could write to a socket of this mode may pass. Nobody else may open the folder, and so take its lock. */
static int set_access(const struct tenant_socket *socket, const struct config_tenant *tenant, struct error *err)
{
    mode_t mode = S_IRWXU | (tenant->socket_mode & (S_IWGRP | S_IWOTH)) >> 1;
    gid_t group = tenant->socket_group == (gid_t)-1 ? getegid() : tenant->socket_group;

    if (fchown(socket->guard, (uid_t)-1, group) < 0) {
        error_errno(err, "cannot give %s" GUARD " the group %u", socket->path, group);
        return error_append(err, "; add the daemon's user to that group, and restart the daemon");
    }
    if (fchmod(socket->guard, mode) < 0 || (mkdirat(socket->guard, MOUNT, 0755) < 0 && errno != EEXIST) ||
        fchmodat(socket->guard, MOUNT, 0755, 0) < 0)
        return error_errno(err, "cannot make %s" GUARD "/" MOUNT, socket->path);
    return 0;
}

/* It is relative, so that it also works where the folder above is mounted somewhere else. */
static struct path link_target(const char *path)
{
    const char *slash = strrchr(path, '/');

    return joined(slash ? slash + 1 : path, GUARD "/" SOCKET_FILE);
}

static bool is_linked(const char *path)
{
    struct path found = {0};

    return readlink(path, found.chars, sizeof(found.chars) - 1) > 0 &&
           strcmp(found.chars, link_target(path).chars) == 0;
}

static int make_link(const char *path, struct error *err)
{
    if (is_linked(path) || symlink(link_target(path).chars, path) == 0)
        return 0;
    if (errno != EEXIST)
        return cannot_write(path, err);
    return error_set(err, GPUPOOL_E_EXISTS, "%s exists already; choose another socket, or remove it if nothing uses it",
                     path);
}

/* Closing is not enough: a driver process that is being started has a copy of the descriptor for a moment. */
void tenant_socket_unlock(struct tenant_socket *socket)
{
    if (socket->guard < 0)
        return;
    flock(socket->guard, LOCK_UN);
    close(socket->guard);
    socket->guard = -1;
}

int tenant_socket_prepare(struct tenant_socket *socket, const struct config_tenant *tenant, struct error *err)
{
    /* Somebody may have removed the folder since it was opened. */
    tenant_socket_unlock(socket);

    int rc = open_guard(socket->path, &socket->guard, err);
    if (rc == 0)
        rc = set_access(socket, tenant, err);
    return rc != 0 ? rc : make_link(socket->path, err);
}

bool tenant_socket_is_reachable(const struct tenant_socket *socket)
{
    struct stat file;

    return socket->fd >= 0 && lstat(joined(socket->path, GUARD "/" SOCKET_FILE).chars, &file) == 0 &&
           S_ISSOCK(file.st_mode) && file.st_ino == socket->inode;
}

/* The socket is made where no container reaches, and moved into place once it listens. */
int tenant_socket_listen(struct tenant_socket *made, struct error *err)
{
    struct sockaddr_un address;
    struct stat file;

    int rc = socket_address(joined(made->path, GUARD "/" NEW_SOCKET).chars, &address, err);
    if (rc != 0)
        return rc;
    unlinkat(made->guard, NEW_SOCKET, 0);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (const struct sockaddr *)&address, sizeof(address)) < 0 || listen(fd, SOMAXCONN) < 0 ||
        fchmodat(made->guard, NEW_SOCKET, 0666, 0) < 0 || fstatat(made->guard, NEW_SOCKET, &file, 0) < 0 ||
        renameat(made->guard, NEW_SOCKET, made->guard, SOCKET_FILE) < 0) {
        rc = error_errno(err, "cannot make %s" GUARD "/" SOCKET_FILE, made->path);
        if (fd >= 0)
            close(fd);
        return rc;
    }
    made->fd = fd;
    made->inode = file.st_ino;
    return 0;
}

void tenant_socket_unlink(const struct tenant_socket *socket)
{
    if (!tenant_socket_is_reachable(socket))
        return;
    unlink(joined(socket->path, GUARD "/" SOCKET_FILE).chars);
    if (is_linked(socket->path))
        unlink(socket->path);
}

char *tenant_socket_mount(const struct tenant_socket *socket)
{
    return realpath(joined(socket->path, GUARD "/" MOUNT).chars, NULL);
}
