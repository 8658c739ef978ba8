#include "daemon/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "daemon/core/closer.h"
#include "proto/protocol.h"

static int already_served(const char *path, struct error *err)
{
    return error_set(err, GPUPOOL_E_EXISTS, "another daemon already serves %s; stop it, or choose another --socket",
                     path);
}

/* Keeps two daemons that start together from both taking the socket for a stale one. */
static int take_lock(struct listening_socket *made, const struct sockaddr_un *address, struct error *err)
{
    struct sockaddr_un folder = *address;
    struct stat held, named;

    mkdir(dirname(folder.sun_path), 0755);
    if (asprintf(&made->lock_path, "%s.lock", address->sun_path) < 0) {
        made->lock_path = NULL;
        return error_no_heap(err);
    }
    for (;;) {
        int fd = open(made->lock_path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
        if (fd < 0) {
            error_errno(err, "cannot make %s", made->lock_path);
            return error_append(err, "; choose a --socket in a folder that you can write to");
        }
        if (flock(fd, LOCK_EX | LOCK_NB) < 0 || fstat(fd, &held) < 0) {
            int rc = errno == EWOULDBLOCK ? already_served(address->sun_path, err)
                                          : error_errno(err, "cannot lock %s", made->lock_path);
            close(fd);
            return rc;
        }
        /* A daemon that was leaving may have removed the file in between. */
        if (lstat(made->lock_path, &named) == 0 && named.st_ino == held.st_ino) {
            made->lock = fd;
            return 0;
        }
        close(fd);
    }
}

/* systemd holds no lock for the socket that it listens on, so only connecting can tell. */
static int check_not_served(const struct sockaddr_un *address, struct error *err)
{
    const char *path = address->sun_path;
    struct stat file;

    if (lstat(path, &file) < 0)
        return 0;
    if (!S_ISSOCK(file.st_mode))
        return error_set(err, GPUPOOL_E_EXISTS, "%s exists and is not a socket; choose another --socket", path);

    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    int rc = 0;
    if (probe >= 0 && (connect(probe, (const struct sockaddr *)address, sizeof(*address)) == 0 || errno == EAGAIN))
        rc = already_served(path, err);
    else if (errno != ECONNREFUSED && errno != ENOENT)
        rc = error_errno(err, "cannot tell whether another daemon serves %s", path);
    if (probe >= 0)
        close(probe);
    return rc;
}

static int set_access(const struct config *config, struct error *err)
{
    if (chown(config->socket, (uid_t)-1, config->socket_group) < 0 || chmod(config->socket, config->socket_mode) < 0)
        return error_errno(err, "cannot set the group and mode of %s", config->socket);
    return 0;
}

static int bind_own(struct listening_socket *made, const struct config *config, struct error *err)
{
    const char *path = config->socket;
    struct sockaddr_un address;

    int rc = socket_address(path, &address, err);
    /* Also before the lock, as a user who cannot make that beside the service's socket deserves the real reason. */
    if (rc == 0)
        rc = check_not_served(&address, err);
    if (rc == 0)
        rc = take_lock(made, &address, err);
    if (rc != 0)
        return rc;
    if (!(made->path = strdup(path)))
        return error_no_heap(err);

    /* Nobody can connect before listen(), so the mode is in place in time. */
    unlink(path);
    made->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (made->fd < 0 || bind(made->fd, (const struct sockaddr *)&address, sizeof(address)) < 0)
        return error_errno(err, "cannot make the socket %s", path);
    if ((rc = set_access(config, err)) != 0)
        return rc;
    return listen(made->fd, SOMAXCONN) < 0 ? error_errno(err, "cannot listen on %s", path) : 0;
}

int socket_open(struct listening_socket *socket, struct passed_fds *passed, const struct config *config,
                struct error *err)
{
    for (int i = 0; i < passed->n; i++) {
        /* Those of the named tenants come back from the store. */
        if (!ledger_is_own_name(passed->names[i]) && sd_is_socket_unix(passed->fds[i], SOCK_STREAM, 1, NULL, 0) > 0) {
            socket->fd = passed->fds[i];
            passed->fds[i] = -1;
            return 0;
        }
    }
    return bind_own(socket, config, err);
}

/* The config may have moved the socket, or somebody may have removed its file. */
static bool still_listens(int fd, const char *path, struct sockaddr_un *address)
{
    struct error ignored;

    return sd_is_socket_unix(fd, SOCK_STREAM, 1, path, 0) > 0 && socket_address(path, address, &ignored) == 0 &&
           check_not_served(address, &ignored) == GPUPOOL_E_EXISTS;
}

int socket_open_stored(struct listening_socket *socket, struct ledger *ledger, const struct config *config,
                       struct error *err)
{
    struct sockaddr_un address;
    int rc;

    socket->fd = ledger_take_fd(ledger, ledger_socket_key(0));
    if (socket->fd >= 0 && still_listens(socket->fd, config->socket, &address)) {
        socket->is_stored = true;
        if (!(socket->path = strdup(config->socket)))
            return error_no_heap(err);
        rc = take_lock(socket, &address, err);
        return rc != 0 ? rc : set_access(config, err);
    }
    closer_close(geteuid(), socket->fd);
    socket->fd = -1;
    ledger_drop_fd(ledger, ledger_socket_key(0));
    rc = bind_own(socket, config, err);
    if (rc == 0)
        rc = ledger_store_fd(ledger, ledger_socket_key(0), socket->fd, err);
    socket->is_stored = rc == 0;
    return rc;
}

void socket_close(struct listening_socket *socket)
{
    if (socket->path && !socket->is_stored)
        unlink(socket->path);
    /* Connections that were never accepted may hold descriptors too. */
    closer_close(geteuid(), socket->fd);
    if (socket->lock >= 0) {
        unlink(socket->lock_path);
        close(socket->lock);
    }
    free(socket->path);
    free(socket->lock_path);
}
