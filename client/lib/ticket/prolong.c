#include "client/lib/ticket/prolong.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/lib/session/fork.h"
#include "client/lib/session/rpc.h"

/* A send with a bad descriptor would cost the connection, and a ticket is of no use to another user or machine. */
static int check_descriptor(int fd, struct error *err)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);

    if (fcntl(fd, F_GETPIPE_SZ) >= 0)
        return 0;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
        return error_set(err, GPUPOOL_E_INVALID,
                         "descriptor %d is neither a pipe, nor a Unix socket to a process of this user", fd);
    return 0;
}

/*
 * The daemon must not keep a pipe open behind its writers' backs, or a reader would never see the end of the file. So
 * it gets an open file of its own, and ours gets a lock, which it can test and which ends with our last descriptor.
 * Gives -1 for a socket or without /proc. The daemon then gets the caller's descriptor, and lets go of it sooner.
 */
static int open_pipe_again(int fd)
{
    char path[sizeof("/proc/self/fd/-2147483648")];

    if (fcntl(fd, F_GETPIPE_SZ) < 0 || (fcntl(fd, F_GETFL) & O_ACCMODE) != O_WRONLY)
        return -1;
    snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
    fork_defer();
    int again = fd_track(open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC));
    fork_allow();
    if (again >= 0)
        flock(fd, LOCK_SH | LOCK_NB);
    return again;
}

int prolong(gpupool *pool, const gpupool_hold_options *options, uint64_t *id, struct error *err)
{
    struct call call = {CALL_INIT, .once = true};
    Wire__Prolong body = WIRE__PROLONG__INIT;
    int own_fd = -1;

    if (options->flags & GPUPOOL_HOLD_WATCH) {
        if (check_descriptor(options->fd, err) != 0)
            return GPUPOOL_E_INVALID;
        own_fd = open_pipe_again(options->fd);
        call.fds[call.n_fds++] = own_fd >= 0 ? own_fd : options->fd;
    }
    if (options->ticket)
        body.ticket = (ProtobufCBinaryData){.len = sizeof(gpupool_ticket), .data = (uint8_t *)options->ticket->bytes};
    body.bundle = options->bundle;
    body.hold_ms = options->hold_ms;
    body.named = id != NULL;
    body.renewed = (options->flags & GPUPOOL_HOLD_RENEW) != 0;
    call.request.body_case = WIRE__REQUEST__BODY_PROLONG;
    call.request.prolong = &body;

    int rc = rpc_call(pool, &call, err);
    fd_close(own_fd);
    if (rc != 0)
        return rc;
    call_end(&call);
    if (id)
        *id = call.request.id;
    return 0;
}
