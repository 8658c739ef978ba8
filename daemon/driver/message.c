#include "daemon/driver/message.h"

#include <errno.h>
#include <sys/socket.h>

#include "daemon/send.h"

_Static_assert((int)DRIVER_MAX_FDS <= (int)SEND_MAX_FDS, "a message's descriptors fit in one packet");

bool driver_message_send(int socket, const void *message, size_t size, const int fds[DRIVER_MAX_FDS])
{
    size_t n_fds = 0;

    while (fds && n_fds < DRIVER_MAX_FDS && fds[n_fds] >= 0)
        n_fds++;
    return send_with_fds(socket, message, size, fds, n_fds) == 0;
}

bool driver_message_receive(int socket, void *message, size_t size, int fds[DRIVER_MAX_FDS])
{
    _Alignas(struct cmsghdr) char control[CMSG_LEN(DRIVER_MAX_FDS * sizeof(int))];
    struct iovec part = {message, size};
    struct msghdr header = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof(control)};
    ssize_t received;

    for (size_t i = 0; i < DRIVER_MAX_FDS; i++)
        fds[i] = -1;
    while ((received = recvmsg(socket, &header, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR)
        continue;
    if (received != (ssize_t)size) {
        errno = received >= 0 || errno == ECONNRESET ? EPIPE : errno;
        return false;
    }
    const struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    if (rights)
        memcpy(fds, control + CMSG_LEN(0), rights->cmsg_len - CMSG_LEN(0));
    return true;
}
