#include "daemon/store/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/core/core.h"
#include "daemon/core/ledger.h"
#include "daemon/log.h"
#include "daemon/send.h"
#include "daemon/store/contents.h"
#include "daemon/store/message.h"
#include "proto/protocol.h"

enum {
    RETRY_MS = 50,
    REFUSED_RETRY_MS = 5000, /* the store logs each refusal */
};

struct store_connection {
    const char *path;
    struct sockaddr_un address;
    int socket; /* -1 while the store is away */
    bool whole;
    unsigned capacity;
    struct contents contents;
    struct list *unsent; /* during a fill the next to send, where the list's head stands for the end; else NULL */

    struct event *readable, *writable, *retry, *wake; /* NULL without a loop */
};

/* Gives 0 or an errno. */
static int dial(struct store_connection *store)
{
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    if (fd < 0)
        return errno;
    int error = connect(fd, (struct sockaddr *)&store->address, sizeof(store->address)) < 0 ? errno
                : store_peer_is_own_user(fd)                                                ? 0
                                                                                            : EACCES;
    if (error)
        close(fd);
    else
        store->socket = fd;
    return error;
}

static void hang_up(struct store_connection *store)
{
    if (store->retry) {
        event_del(store->readable);
        event_del(store->writable);
        timer_set(store->retry, deadline_after(RETRY_MS));
    }
    if (store->whole)
        log_error("the store at %s has gone, so bundles and channels will not survive a restart until it is back",
                  store->path);
    close(store->socket);
    store->socket = -1;
    store->unsent = NULL;
    store->whole = false;
}

/* ---- Taking the contents, at the start ---- */

static bool is_told_to_end(long wait_ms)
{
    sigset_t ending;

    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    sigaddset(&ending, SIGINT);
    return sigtimedwait(&ending, NULL, &(struct timespec){.tv_nsec = wait_ms * (long)NS_PER_MS}) > 0;
}

/* Returns when the contents are whole, when the store has gone, or after a while. */
static int receive_contents(struct store_connection *store, struct error *err)
{
    char value[STORE_MESSAGE_SIZE];
    struct store_message message;

    while (!store->whole && poll(&(struct pollfd){.fd = store->socket, .events = POLLIN}, 1, RETRY_MS) > 0) {
        int error = store_message_receive(store->socket, &message);

        if (error == EPIPE) {
            hang_up(store);
            contents_clear(&store->contents);
            return 0;
        }
        if (error || (error = contents_apply(&store->contents, message.text, message.fd)) != 0) {
            errno = error;
            return error_errno(err, "cannot take the descriptors of the store at %s, which keeps them", store->path);
        }
        if (store_message_find(message.text, "X_REFUSED", value))
            return error_set(err, GPUPOOL_E_EXISTS, "the store at %s refuses this daemon: %s", store->path, value);
        if ((store->whole = store_message_find(message.text, "X_END", value)))
            store->capacity = (unsigned)strtoul(value, NULL, 10);
    }
    return 0;
}

static int take_contents(struct store_connection *store, struct error *err)
{
    for (bool first = true;; first = false) {
        int error = 0;

        /* If the store has refused us already, the send fails and the reason can still be read. */
        if (store->socket < 0 && (error = dial(store)) == 0)
            store_message_send(store->socket, -1, "X_TAKE=1");
        if (error && error != ENOENT && error != ECONNREFUSED && error != EAGAIN) {
            errno = error;
            error_errno(err, "cannot use the store at %s", store->path);
            return error_append(err, "; it has to be a `gpupoold --serve-store` of the daemon's own user");
        }
        int rc = error ? 0 : receive_contents(store, err);
        if (rc != 0 || store->whole)
            return rc;
        if (first)
            log_info("waiting for the store at %s", store->path);
        if (is_told_to_end(RETRY_MS))
            return error_set(err, GPUPOOL_E_INTERRUPTED, "told to end while waiting for the store");
    }
}

static int pass_copies(const struct contents *contents, struct passed_fds *passed, struct error *err)
{
    passed->fds = calloc(contents->count + 1, sizeof(*passed->fds));
    passed->names = (char **)calloc(contents->count + 1, sizeof(*passed->names));
    if (!passed->fds || !passed->names)
        return error_no_heap(err);
    list_for_each(struct stored, stored, &contents->all, link) {
        int i = passed->n++;

        if ((passed->fds[i] = fcntl(stored->fd, F_DUPFD_CLOEXEC, 0)) < 0 || !(passed->names[i] = strdup(stored->name)))
            return error_errno(err, "cannot copy the store's descriptors");
    }
    return 0;
}

int store_connection_open(const char *path, struct passed_fds *passed, struct store_connection **out, struct error *err)
{
    struct store_connection *store = malloc(sizeof(*store));

    if (!store)
        return error_no_heap(err);
    *store = (struct store_connection){.path = path, .socket = -1};
    contents_init(&store->contents);

    int rc = socket_address(path, &store->address, err);
    if (rc == 0)
        rc = take_contents(store, err);
    if (rc == 0)
        rc = pass_copies(&store->contents, passed, err);
    if (rc != 0) {
        store_connection_free(store);
        return rc;
    }
    *out = store;
    return 0;
}

/* ---- Filling a new store ---- */

/* Gives 0 or an errno. */
static int continue_fill(struct store_connection *store)
{
    while (store->unsent) {
        bool at_end = store->unsent == &store->contents.all;
        const struct stored *stored = at_end ? NULL : container_of(store->unsent, struct stored, link);
        int error = stored ? store_message_send_stored(store->socket, stored->name, stored->fd)
                           : store_message_send(store->socket, -1, "X_END=1");

        if (error)
            return error;
        store->unsent = at_end ? NULL : store->unsent->next;
    }
    return 0;
}

static void begin_fill(struct store_connection *store)
{
    if (dial(store) != 0)
        return;
    store->unsent = store->contents.all.next;
    int error = store_message_send(store->socket, -1, "X_FILL=%u", store->capacity);
    if (error && error != EPIPE)
        hang_up(store);
}

/* Reads what the store has said, and hangs up if that is the end of it. */
static void on_readable(evutil_socket_t fd, short what, void *arg)
{
    struct store_connection *store = arg;
    char reason[STORE_MESSAGE_SIZE];
    struct store_message message;
    bool refused = false;
    int error;

    (void)fd, (void)what;
    while ((error = store_message_receive(store->socket, &message)) == 0) {
        if (message.fd >= 0)
            close(message.fd);
        refused |= store_message_find(message.text, "X_REFUSED", reason);
        if (store_message_find(message.text, "X_END", NULL)) {
            store->whole = true;
            log_info("the store at %s is back, and has all %u descriptors again", store->path, store->contents.count);
        }
    }
    if (error == EAGAIN && !refused)
        return;
    hang_up(store);
    event_active(store->wake, EV_TIMEOUT, 0);
    if (refused) {
        log_error("the store at %s refuses this daemon: %s", store->path, reason);
        timer_set(store->retry, deadline_after(REFUSED_RETRY_MS));
    }
}

static void on_writable(evutil_socket_t fd, short what, void *arg)
{
    struct store_connection *store = arg;
    int error = continue_fill(store);

    (void)fd, (void)what;
    if (error == EAGAIN && event_add(store->writable, NULL) == 0)
        return;
    if (send_failure_is_temporary(error))
        timer_set(store->retry, deadline_after(RETRY_MS));
    event_active(store->wake, EV_TIMEOUT, 0);
}

/* Returns false if it cannot. */
static bool watch_socket(struct store_connection *store)
{
    struct event_base *loop = event_get_base(store->retry);

    event_assign(store->readable, loop, store->socket, EV_READ | EV_PERSIST, on_readable, store);
    event_assign(store->writable, loop, store->socket, EV_WRITE, on_writable, store);
    return event_add(store->readable, NULL) == 0;
}

static void on_retry(evutil_socket_t fd, short what, void *arg)
{
    struct store_connection *store = arg;

    if (store->socket < 0) {
        begin_fill(store);
        if (store->socket >= 0 && !watch_socket(store))
            hang_up(store);
    }
    if (store->socket < 0)
        timer_set(store->retry, deadline_after(RETRY_MS));
    else
        on_writable(fd, what, store);
}

int store_connection_run_on(struct store_connection *store, struct event_base *loop, struct event *wake,
                            struct error *err)
{
    store->wake = wake;
    store->readable = evtimer_new(loop, on_readable, store);
    store->writable = store->readable ? evtimer_new(loop, on_writable, store) : NULL;
    store->retry = store->writable ? evtimer_new(loop, on_retry, store) : NULL;
    return store->retry && watch_socket(store) ? 0 : error_no_heap(err);
}

/* ---- The daemon's messages ---- */

/* A store that has gone is no failure, as the copy has the change for the next one. The loop sees it go. */
static int temporary_failure(struct store_connection *store, int error)
{
    if (error == EAGAIN && store->retry)
        event_add(store->writable, NULL);
    if (send_failure_is_temporary(error))
        return error;
    if (error) {
        store->unsent = NULL;
        shutdown(store->socket, SHUT_RDWR);
    }
    return 0;
}

int store_connection_send(struct store_connection *store, const void *text, size_t size, int fd)
{
    char line[STORE_MESSAGE_SIZE];
    unsigned before = store->contents.count;

    snprintf(line, sizeof(line), "%.*s", (int)size, (const char *)text);
    int error = temporary_failure(store, continue_fill(store));
    if (error)
        return error;
    /* What can fail in the copy comes before the send, and what cannot be undone comes after it. */
    if (fd >= 0) {
        int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        if ((error = copy < 0 ? errno : contents_apply(&store->contents, line, copy)) != 0)
            return error;
    }
    if (store->socket >= 0)
        error = temporary_failure(store, send_with_fd(store->socket, text, size, fd));
    if (error && store->contents.count > before)
        contents_remove_last(&store->contents);
    return error || fd >= 0 ? error : contents_apply(&store->contents, line, -1);
}

int store_connection_socket(const struct store_connection *store)
{
    return store->socket;
}

unsigned store_connection_capacity(const struct store_connection *store)
{
    return store->capacity;
}

bool store_connection_is_whole(const struct store_connection *store)
{
    return store->whole;
}

/* The store may have gone, and another come, since the loop last ran. */
static void fill_before_leaving(struct store_connection *store)
{
    if (store->socket >= 0 && poll(&(struct pollfd){.fd = store->socket}, 1, 0) > 0)
        hang_up(store);
    if (store->socket < 0)
        begin_fill(store);
    while (continue_fill(store) == EAGAIN)
        send_await_room(store->socket);
    if (store->socket < 0 || store->unsent)
        log_error("no store at %s takes the bundles and channels, so they end with this daemon", store->path);
}

void store_connection_free(struct store_connection *store)
{
    if (!store)
        return;
    if (store->retry)
        fill_before_leaving(store);
    timer_free(store->readable);
    timer_free(store->writable);
    timer_free(store->retry);
    if (store->socket >= 0)
        close(store->socket);
    contents_clear(&store->contents);
    free(store);
}
