/* One packet with at most one descriptor, as systemd and the store program take them. */
#pragma once

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base.h"
#include "daemon/log.h"

enum {
    SEND_PATIENCE_MS = 500
};

/* Borrows `fd`, which may be -1. Gives 0 or an errno. */
static inline int send_with_fd(int socket, const void *bytes, size_t size, int fd)
{
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.space = {0}};
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, size}, .msg_iovlen = 1};

    if (fd >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&control.header), &fd, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL) < 0 ? errno : 0;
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
