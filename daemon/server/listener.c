#include "daemon/server/listener.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/server/client.h"

enum {
    ACCEPTS_PER_TURN = 8,
    REST_MS = 100,
};

struct listener {
    struct server *server;
    const struct tenant *named;
    int fd;
    int spare; /* given up for a moment to answer a connection at the open-file limit */
    struct event *readable, *rest;
    bool warned;
};

static int accept_one(const struct listener *listener)
{
    return accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
}

static void take_spare(struct listener *listener)
{
    if (listener->spare < 0)
        listener->spare = fcntl(listener->fd, F_DUPFD_CLOEXEC, 0);
}

/* The connection stays in the queue and the socket readable, so without a rest the loop would spin. */
static void after_failure(struct listener *listener)
{
    bool out_of_files = errno == EMFILE || errno == ENFILE;
    struct error err;
    int fd = -1;

    error_errno(&err, "the daemon cannot accept a connection");
    if (!listener->warned)
        log_warning("%s", err.text);
    listener->warned = true;

    if (out_of_files && listener->spare >= 0) {
        close(listener->spare);
        listener->spare = -1;
        fd = accept_one(listener);
    }
    if (fd >= 0) {
        client_turn_away(fd, &err);
    } else {
        event_del(listener->readable);
        timer_set(listener->rest, deadline_after(REST_MS));
    }
    take_spare(listener);
}

static void on_readable(evutil_socket_t socket, short what, void *arg)
{
    struct listener *listener = arg;

    (void)socket, (void)what;
    for (int i = 0; i < ACCEPTS_PER_TURN; i++) {
        int fd = accept_one(listener);
        if (fd < 0) {
            /* At the limit accept() fails even if nobody is waiting, which only the first call can rule out. */
            if (i == 0 && errno != EAGAIN && errno != EINTR && errno != ECONNABORTED)
                after_failure(listener);
            return;
        }
        listener->warned = false;
        client_accept(listener->server, listener->named, fd);
    }
}

static void on_rested(evutil_socket_t fd, short what, void *arg)
{
    struct listener *listener = arg;

    (void)fd, (void)what;
    take_spare(listener);
    if (event_add(listener->readable, NULL) < 0)
        timer_set(listener->rest, deadline_after(REST_MS));
}

int listener_new(struct server *server, int fd, const struct tenant *named, struct listener **out, struct error *err)
{
    struct listener *listener = malloc(sizeof(*listener));

    if (!listener)
        return error_no_heap(err);
    *listener = (struct listener){
        .server = server,
        .named = named,
        .fd = fd,
        .spare = -1,
        .readable = event_new(server->core->loop, fd, EV_READ | EV_PERSIST, on_readable, listener),
        .rest = evtimer_new(server->core->loop, on_rested, listener),
    };
    take_spare(listener);
    if (!listener->readable || !listener->rest || evutil_make_socket_nonblocking(fd) < 0 ||
        event_add(listener->readable, NULL) < 0) {
        int rc = error_errno(err, "cannot watch the socket");
        listener_free(listener);
        return rc;
    }
    *out = listener;
    return 0;
}

int listener_fd(const struct listener *listener)
{
    return listener->fd;
}

void listener_free(struct listener *listener)
{
    if (!listener)
        return;
    if (listener->readable)
        event_free(listener->readable);
    timer_free(listener->rest);
    if (listener->spare >= 0)
        close(listener->spare);
    free(listener);
}
