/* One packet with a few descriptors, as systemd, the store program and a driver process take them. */
#pragma once

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base.h"
#include "daemon/log.h"

enum {
    SEND_MAX_FDS = 2,
    SEND_PATIENCE_MS = 500,
};

/* Borrows the descriptors, of which there may be SEND_MAX_FDS. Gives 0 or an errno. */
static inline int send_with_fds(int socket, const void *bytes, size_t size, const int *fds, size_t n_fds)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(SEND_MAX_FDS * sizeof(int))] = {0};
    struct iovec part = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};

    if (n_fds > 0) {
        struct cmsghdr *rights = (struct cmsghdr *)control;

        *rights = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(n_fds * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(control + CMSG_LEN(0), fds, n_fds * sizeof(int));
        message.msg_control = control;
        message.msg_controllen = CMSG_SPACE(n_fds * sizeof(int));
    }
    while (sendmsg(socket, &message, MSG_NOSIGNAL) < 0)
        if (errno != EINTR)
            return errno;
    return 0;
}

/* The same with one descriptor, or none if that is -1. */
static inline int send_with_fd(int socket, const void *bytes, size_t size, int fd)
{
    return send_with_fds(socket, bytes, size, &fd, fd >= 0);
}

/* Any other failure means that nobody listens. */
static inline bool send_failure_is_temporary(int error)
{
    return error == EAGAIN || error == ENOMEM || error == ENOBUFS || error == ENOSPC || error == ETOOMANYREFS ||
           error == EMFILE;
}

/* After EAGAIN. It has no time limit, because a daemon that gave up would lose what it has yet to send. */
static inline void send_await_room(int socket)
{
    struct pollfd wanted = {.fd = socket, .events = POLLOUT};

    if (poll(&wanted, 1, SEND_PATIENCE_MS) != 0)
        return;
    log_warning(
        "the descriptor store is not reading, so the daemon waits; killing it now may lose bundles and channels");
    poll(&wanted, 1, -1);
}
