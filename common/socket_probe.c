#include "common/socket_probe.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

/* These need the C library's socket types first. */
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>

int socket_probe_open(void)
{
    return socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
}

bool socket_probe_is_one(int fd)
{
    int domain = 0, protocol = 0;
    socklen_t size = sizeof(int);

    return getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_NETLINK &&
           getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 && protocol == NETLINK_SOCK_DIAG;
}

static void read_attributes(const char *bytes, size_t size, struct socket_state *out)
{
    struct nlattr attribute;

    *out = (struct socket_state){0};
    for (size_t at = 0; at + sizeof(attribute) + sizeof(uint32_t) <= size; at += NLA_ALIGN(attribute.nla_len)) {
        memcpy(&attribute, bytes + at, sizeof(attribute));
        if (attribute.nla_len < sizeof(attribute))
            return;
        if (attribute.nla_type == UNIX_DIAG_PEER)
            memcpy(&out->peer, bytes + at + sizeof(attribute), sizeof(out->peer));
        if (attribute.nla_type == UNIX_DIAG_RQLEN)
            memcpy(&out->unread, bytes + at + sizeof(attribute), sizeof(out->unread));
    }
}

int socket_probe_ask(int probe, uint32_t inode, struct socket_state *out)
{
    const struct sockaddr_nl kernel = {.nl_family = AF_NETLINK};
    const struct {
        struct nlmsghdr header;
        struct unix_diag_req body;
    } question = {
        .header = {.nlmsg_len = sizeof(question), .nlmsg_type = SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
        .body = {.sdiag_family = AF_UNIX,
                 .udiag_ino = inode,
                 .udiag_show = UDIAG_SHOW_PEER | UDIAG_SHOW_RQLEN,
                 .udiag_cookie = {UINT32_MAX, UINT32_MAX}},
    };
    struct {
        struct nlmsghdr header;
        union {
            int error;
            struct unix_diag_msg socket;
        };
        char attributes[128];
    } answer;

    /* The kernel has answered by the time that it has taken the question. */
    if (sendto(probe, &question, sizeof(question), MSG_DONTWAIT, (const struct sockaddr *)&kernel, sizeof(kernel)) < 0)
        return EIO;
    ssize_t size =
        recv(probe, &answer, sizeof(answer), MSG_DONTWAIT) - (ssize_t)(sizeof(answer) - sizeof(answer.attributes));
    if (size < 0)
        return EIO;
    if (answer.header.nlmsg_type == NLMSG_ERROR)
        return answer.error < 0 ? -answer.error : EIO;
    read_attributes(answer.attributes, (size_t)size, out);
    return 0;
}
