#include "daemon/store/message.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/send.h"

int store_message_send(int socket, int fd, const char *format, ...)
{
    char text[STORE_MESSAGE_SIZE];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    return send_with_fd(socket, text, strlen(text), fd);
}

int store_message_send_stored(int socket, const char *name, int fd)
{
    return store_message_send(socket, fd, "FDSTORE=1\nFDNAME=%s", name);
}

int store_message_receive(int socket, struct store_message *out)
{
    _Alignas(struct cmsghdr) char control[CMSG_LEN(sizeof(int))];
    struct msghdr message = {.msg_iov = &(struct iovec){out->text, sizeof(out->text) - 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof(control)};
    ssize_t size;

    /* A peer that died with something unread causes one ECONNRESET, ahead of the messages that it had sent. */
    do
        size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    while (size < 0 && errno == ECONNRESET);
    out->fd = -1;
    out->text[size < 0 ? 0 : size] = '\0';
    if (size < 0)
        return errno;
    if (message.msg_controllen > 0)
        memcpy(&out->fd, control + CMSG_LEN(0), sizeof(out->fd));
    if (size > 0 && !(message.msg_flags & (MSG_TRUNC | MSG_CTRUNC)))
        return 0;
    if (out->fd < 0)
        return size == 0 ? EPIPE : message.msg_flags & MSG_CTRUNC ? EMFILE : EMSGSIZE;
    close(out->fd);
    out->fd = -1;
    return EMSGSIZE;
}

bool store_message_find(const char *text, const char *key, char value[STORE_MESSAGE_SIZE])
{
    size_t key_size = strlen(key);

    while (*text) {
        size_t size = strcspn(text, "\n");

        if (strncmp(text, key, key_size) == 0 && text[key_size] == '=') {
            if (value)
                snprintf(value, STORE_MESSAGE_SIZE, "%.*s", (int)(size - key_size - 1), text + key_size + 1);
            return true;
        }
        text += size + (text[size] != '\0');
    }
    return false;
}

bool store_peer_is_own_user(int socket)
{
    struct ucred peer;

    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)}) == 0 && peer.uid == geteuid();
}
