#include "daemon/store/program.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/core/files.h"
#include "daemon/core/ledger.h"
#include "daemon/log.h"
#include "daemon/store/contents.h"
#include "daemon/store/message.h"
#include "proto/protocol.h"

enum {
    OWN_FILES = 16,      /* the part of the open-file limit that is not for the contents */
    SEND_TIMEOUT_S = 10, /* a daemon that stops reading is dropped, and asks again when it goes on */
};

struct store {
    int signals, lock, listener;
    int daemon; /* -1 while there is none */
    bool filling;
    unsigned capacity;
    struct contents contents;
};

static void refuse(int socket, const char *reason)
{
    log_warning("refused a daemon: %s", reason);
    store_message_send(socket, -1, "X_REFUSED=%s", reason);
}

static void hang_up(struct store *store)
{
    if (store->filling)
        contents_clear(&store->contents);
    store->filling = false;
    close(store->daemon);
    store->daemon = -1;
    log_info("the daemon has gone; keeping %u descriptors for the next", store->contents.count);
}

static int confirm(const struct store *store)
{
    log_info("a daemon has joined, and the store has %u descriptors", store->contents.count);
    return store_message_send(store->daemon, -1, "X_END=%u", store->capacity);
}

static int hand_over(const struct store *store)
{
    list_for_each(struct stored, stored, &store->contents.all, link) {
        int error = store_message_send_stored(store->daemon, stored->name, stored->fd);
        if (error)
            return error;
    }
    return confirm(store);
}

/* Gives an errno if the connection has to end. */
static int handle(struct store *store, const struct store_message *message)
{
    char wanted[STORE_MESSAGE_SIZE];
    int error = contents_apply(&store->contents, message->text, message->fd);

    if (error)
        return error;
    /* The daemon counts for itself, so this is only a safeguard. */
    if (store->contents.count > store->capacity) {
        contents_remove_last(&store->contents);
        return ENOSPC;
    }
    if (store_message_find(message->text, "X_TAKE", NULL))
        return hand_over(store);
    if (store_message_find(message->text, "X_FILL", wanted)) {
        if (strtoul(wanted, NULL, 10) > store->capacity)
            return EMFILE;
        contents_clear(&store->contents);
        store->filling = true;
    } else if (store->filling && store_message_find(message->text, "X_END", NULL)) {
        store->filling = false;
        /* Even if the daemon has died since, more of its messages may follow. */
        confirm(store);
    }
    return 0;
}

static void catch_up(struct store *store)
{
    struct store_message message;

    while (store->daemon >= 0) {
        int error = store_message_receive(store->daemon, &message);

        if (error == EAGAIN)
            return;
        if (error == 0 && (error = handle(store, &message)) == 0)
            continue;
        if (error != EPIPE && error != EAGAIN)
            refuse(store->daemon, error == EMFILE ? "the store's open-file limit is too low" : strerror(error));
        hang_up(store);
    }
}

static void admit(struct store *store)
{
    const struct timeval timeout = {.tv_sec = SEND_TIMEOUT_S};
    int socket = accept4(store->listener, NULL, NULL, SOCK_CLOEXEC);

    if (socket < 0)
        return;
    /* All that the last daemon sent before it died counts for this one. */
    catch_up(store);
    if (!store_peer_is_own_user(socket)) {
        refuse(socket, "it runs as another user than the store");
    } else if (store->daemon >= 0) {
        refuse(socket, "another daemon is using the store");
    } else if (setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) == 0) {
        store->daemon = socket;
        return;
    }
    close(socket);
}

static int serve(struct store *store, struct error *err)
{
    for (;;) {
        struct pollfd watched[] = {{.fd = store->signals, .events = POLLIN},
                                   {.fd = store->listener, .events = POLLIN},
                                   {.fd = store->daemon, .events = POLLIN}};

        if (poll(watched, ARRAY_SIZE(watched), -1) < 0 && errno != EINTR)
            return error_errno(err, "cannot wait for the daemon");
        if (watched[0].revents)
            return 0;
        catch_up(store);
        if (watched[1].revents)
            admit(store);
    }
}

/* The lock keeps two stores that start together from both taking the socket for a stale one. Its file stays. */
static int listen_at(struct store *store, const char *path, struct error *err)
{
    struct sockaddr_un address;
    char lock_path[sizeof(address.sun_path) + sizeof(".lock")];
    struct stat file;

    int rc = socket_address(path, &address, err);
    if (rc != 0)
        return rc;
    snprintf(lock_path, sizeof(lock_path), "%s.lock", address.sun_path);
    umask(0177);
    store->lock = open(lock_path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
    if (store->lock < 0)
        return error_errno(err, "cannot make %s", lock_path);
    if (flock(store->lock, LOCK_EX | LOCK_NB) < 0)
        return errno == EWOULDBLOCK ? error_set(err, GPUPOOL_E_EXISTS, "another program already serves %s", path)
                                    : error_errno(err, "cannot lock %s", lock_path);

    store->listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (store->listener >= 0 && lstat(path, &file) == 0 && S_ISSOCK(file.st_mode) &&
        connect(store->listener, (struct sockaddr *)&address, sizeof(address)) < 0 && errno == ECONNREFUSED)
        unlink(path);
    if (store->listener < 0 || bind(store->listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(store->listener, SOMAXCONN) < 0)
        return error_errno(err, "cannot make the socket %s", path);
    return 0;
}

int store_program_run(const char *path, struct error *err)
{
    struct store store = {.lock = -1, .listener = -1, .daemon = -1};
    sigset_t ending;

    contents_init(&store.contents);
    store.capacity = (unsigned)min_u64(excess(files_raise_limit(), OWN_FILES), LEDGER_MAX_CAPACITY);
    /* `pkill -HUP gpupoold` is meant for the daemon. */
    signal(SIGHUP, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    sigaddset(&ending, SIGINT);
    pthread_sigmask(SIG_BLOCK, &ending, NULL);
    store.signals = signalfd(-1, &ending, SFD_CLOEXEC);

    int rc = store.signals < 0 ? error_errno(err, "cannot watch for signals") : listen_at(&store, path, err);
    if (rc == 0) {
        log_info("the store is ready on %s, with room for %u descriptors", path, store.capacity);
        rc = serve(&store, err);
        unlink(path);
    }
    /* The exit closes the other descriptors. */
    contents_clear(&store.contents);
    return rc;
}
