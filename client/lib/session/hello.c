#include "client/lib/session/hello.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/lib/session/fork.h"

enum {
    HELLO_TIMEOUT_MS = 30000, /* a daemon that systemd has just started may spend many seconds in cuInit */
    MAX_HANG_UPS = 3,         /* one that dies during the hello has a successor on the same socket */
};

struct greeting {
    uint64_t id;
    Wire__Hello hello;
    char command[PROTOCOL_MAX_TEXT + 1];
    struct described_terms job;

    Wire__Reply *reply; /* on success these two go to the connection */
    int events_fd;
};

/* Lists the resumable holds. They must not be freed until the exchange is over. */
static int greeting_prepare(gpupool *pool, struct greeting *greeting, struct error *err)
{
    struct connection *connection = pool->connection;
    Wire__Held **entries = (Wire__Held **)repeated_new(connection->held.count, &wire__held__descriptor);

    if (!entries)
        return error_no_heap(err);
    *greeting = (struct greeting){.id = ++connection->last_id, .hello = WIRE__HELLO__INIT, .events_fd = -1};
    greeting->hello.held = entries;
    map_for_each(struct held, held, &connection->held, link) {
        Wire__Held *entry = entries[greeting->hello.n_held++];
        entry->id = held->link.key;
        entry->node = held->node.id ? &held->node : NULL;
    }
    greeting->hello.protocol = PROTOCOL_VERSION;
    greeting->hello.label = (char *)pool->options.label;
    greeting->hello.command = pool->command ? (char *)pool->command : greeting->command;
    greeting->hello.job = job_terms_to_wire(&pool->job, &greeting->job);
    greeting->hello.sharing = (Wire__Sharing)pool->options.sharing;
    greeting->hello.wants_mark = true;
    greeting->hello.for_control = pool->for_control;
    greeting->hello.resume = connection->welcome ? connection->welcome->welcome->session : 0;
    return 0;
}

/* The client tells, because reading another process's cmdline can block for as long as that process likes. */
static void read_command(char out[PROTOCOL_MAX_TEXT + 1])
{
    fork_defer();
    int fd = fd_track(open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC));
    fork_allow();
    if (fd < 0)
        return;

    ssize_t length = read(fd, out, PROTOCOL_MAX_TEXT);
    for (ssize_t i = 0; i + 1 < length; i++)
        if (out[i] == '\0')
            out[i] = ' ';
    fd_close(fd);
}

static int connect_failure(const char *path, struct error *err)
{
    if (errno == EACCES || errno == EPERM)
        return error_set(err, GPUPOOL_E_DENIED,
                         "this user may not connect to %s: %m; add it to the socket's group (usually gpupool) and log "
                         "in again, or give a container its tenant's folder gpupool.sock.d/mount",
                         path);
    if (errno == ENOENT || errno == ECONNREFUSED || errno == ENOTDIR || errno == EPROTOTYPE)
        return error_set(err, GPUPOOL_E_NO_DAEMON,
                         "no daemon listens at %s: %m; run `systemctl start gpupoold`, or set GPUPOOL_SOCKET; a "
                         "container needs a tenant that the daemon serves, with its socket mounted",
                         path);
    return error_errno(err, "cannot connect to %s", path);
}

static int keep_waiting(gpupool *pool, uint64_t deadline, struct error *err)
{
    if (wait_is_interrupted(pool, err))
        return GPUPOOL_E_INTERRUPTED;
    if (now_ns() >= deadline)
        return error_set(err, GPUPOOL_E_NO_DAEMON, "the daemon at %s does not answer; is it stopped?",
                         pool->options.socket_path);
    return 0;
}

static int open_socket(gpupool *pool, uint64_t deadline, struct error *err)
{
    const struct timeval slice = {.tv_usec = WAIT_SLICE_NS / 1000};
    const char *path = pool->options.socket_path;
    struct sockaddr_un address;

    int rc = socket_address(path, &address, err);
    if (rc != 0)
        return rc;
    fork_defer();
    int fd = pool->connection->link.fd = fd_track(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    fork_allow();
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &slice, sizeof(slice)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &slice, sizeof(slice)) < 0)
        return error_errno(err, "cannot make a socket");

    while (rc == 0 && connect(fd, (const struct sockaddr *)&address, sizeof(address)) < 0)
        rc = errno == EAGAIN || errno == EINTR ? keep_waiting(pool, deadline, err) : connect_failure(path, err);
    return rc;
}

/* gVisor tells the daemon who has connected only by the credentials that come with the first message. */
static enum link_result send_with_credentials(struct link *link, const Wire__Request *request, const int *fds,
                                              unsigned n_fds, struct error *err)
{
    setsockopt(link->fd, SOL_SOCKET, SO_PASSCRED, &(int){true}, sizeof(int));
    enum link_result result = link_send(link, &request->base, fds, n_fds, err);
    if (setsockopt(link->fd, SOL_SOCKET, SO_PASSCRED, &(int){false}, sizeof(int)) == 0)
        return result;
    error_errno(err, "cannot set up the socket");
    return LINK_FAILED;
}

static int send_hello(struct connection *connection, struct greeting *greeting, struct error *err)
{
    struct link *link = &connection->link;
    Wire__Request request = WIRE__REQUEST__INIT;
    int pair[2] = {-1, -1};
    int rc = 0;

    fork_defer();
    /* Our own pidfd, as a pid means nothing in another namespace. If the kernel has none, the daemon goes by the pid.
     */
    int pidfd = fd_track((int)syscall(SYS_pidfd_open, getpid(), 0));
    if (pidfd < 0 && errno != ENOSYS && errno != EPERM)
        rc = error_errno(err, "cannot open this process's pidfd");
    else if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        rc = error_errno(err, "cannot make a socket for events");
    connection->hello_events_fd = fd_track(pair[0]);
    int fds[2] = {pidfd, fd_track(pair[1])};
    fork_allow();
    if (rc == 0 && (connection->hello_events_fd < 0 || fds[1] < 0))
        rc = error_no_heap(err);

    request.id = greeting->id;
    request.body_case = WIRE__REQUEST__BODY_HELLO;
    request.hello = &greeting->hello;
    /* A daemon that turns us away hangs up at once, and its reason is waiting to be read. */
    unsigned n_fds = pidfd < 0 ? 1 : 2;
    if (rc == 0 && send_with_credentials(link, &request, fds + 2 - n_fds, n_fds, err) == LINK_FAILED)
        rc = (int)err->status;
    link_close_fds(link, fds, ARRAY_SIZE(fds));
    return rc;
}

/* LINK_AGAIN if the wait was cut short. Anything but LINK_OK sets *err. */
static enum link_result await_reply(gpupool *pool, struct frame *frame, uint64_t deadline, struct error *err)
{
    struct link *link = &pool->connection->link;
    enum link_result result;

    while ((result = link_next(link, frame, err)) == LINK_AGAIN) {
        result = link_flush(link, err);
        if (result != LINK_FAILED)
            result = link_await(link, false, result == LINK_AGAIN, err);
        if (result == LINK_CLOSED)
            error_set(err, GPUPOOL_E_NO_DAEMON, "the daemon at %s hung up without a word; see its log",
                      pool->options.socket_path);
        if (result == LINK_CLOSED || result == LINK_FAILED ||
            (result == LINK_AGAIN && keep_waiting(pool, deadline, err) != 0))
            break;
    }
    return result;
}

/* The daemon takes the end of this mapping for the end of the program, so no child may inherit it. */
static int map_mark(struct connection *connection, const struct frame *frame, struct error *err)
{
    if (frame->group.truncated) {
        errno = EMFILE;
        return error_errno(err, "cannot receive the daemon's mark");
    }
    if (frame->group.n == 0)
        return 0;
    fork_defer();
    void *mark = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE, frame->group.fds[0], 0);
    int rc = mark == MAP_FAILED || madvise(mark, 1, MADV_DONTFORK) < 0
                 ? error_errno(err, "cannot map the daemon's mark")
                 : 0;
    fork_allow();
    if (rc == 0)
        rc = connection_keep_mapping(connection, mark, err);
    if (rc != 0 && mark != MAP_FAILED)
        munmap(mark, 1);
    return rc;
}

static int read_welcome(struct connection *connection, const struct frame *frame, struct greeting *greeting,
                        struct error *err)
{
    const struct link *link = &connection->link;
    Wire__Reply *reply = greeting->reply = reply_unpack(link, frame, err);
    if (!reply)
        return (int)err->status;

    int rc = reply_status(reply, err);
    if (rc == 0 && (reply->body_case != WIRE__REPLY__BODY_WELCOME || reply->welcome->protocol != PROTOCOL_VERSION))
        rc = error_set(err, GPUPOOL_E_PROTOCOL,
                       "the daemon did not answer the hello with a welcome in version %d; if it is older than this "
                       "library, upgrade gpupoold and restart it",
                       PROTOCOL_VERSION);
    if (rc == 0)
        rc = map_mark(connection, frame, err);
    link_close_fds(link, frame->group.fds, frame->group.n);
    return rc;
}

static void hang_up(struct connection *connection)
{
    link_close(&connection->link);
    fd_close(connection->hello_events_fd);
    connection->hello_events_fd = -1;
}

static enum link_result try_once(gpupool *pool, struct greeting *greeting, uint64_t deadline, struct error *err)
{
    struct connection *connection = pool->connection;
    struct frame frame;

    if (connection->hello_events_fd < 0) {
        link_close(&connection->link);
        if (open_socket(pool, deadline, err) != 0 || send_hello(connection, greeting, err) != 0)
            return LINK_FAILED;
    }
    enum link_result result = await_reply(pool, &frame, deadline, err);
    return result == LINK_OK && read_welcome(connection, &frame, greeting, err) != 0 ? LINK_FAILED : result;
}

/* Without the lock. Frees what greeting_prepare() made. */
static int greeting_exchange(gpupool *pool, struct greeting *greeting, uint64_t deadline, struct error *err)
{
    struct connection *connection = pool->connection;
    enum link_result result = LINK_CLOSED;

    deadline = min_u64(deadline, deadline_after(HELLO_TIMEOUT_MS));
    read_command(greeting->command);
    for (int attempt = 0; attempt < MAX_HANG_UPS && result == LINK_CLOSED; attempt++) {
        result = try_once(pool, greeting, deadline, err);
        if (result == LINK_CLOSED || result == LINK_FAILED)
            hang_up(connection);
    }
    free(greeting->hello.held);
    if (result != LINK_OK) {
        wire__reply__free_unpacked(greeting->reply, NULL);
        return error_with_status(err, err->status);
    }
    greeting->events_fd = connection->hello_events_fd;
    connection->hello_events_fd = -1;
    return 0;
}

/* Sends what was released during the hello, which the daemon has just been told that we hold. */
static void release_late(gpupool *pool)
{
    map_for_each(struct held, held, &pool->connection->held, link) {
        if (held->released) {
            connection_send_release(pool, held->link.key, RELEASE_TAINTED);
            map_remove(&pool->connection->held, &held->link);
            free(held);
        }
    }
}

static void adopt(gpupool *pool, const struct greeting *greeting)
{
    struct connection *connection = pool->connection;
    const Wire__Welcome *welcome = greeting->reply->welcome;
    bool none_missed = connection->events.fd < 0 || connection->events.resumed;

    fd_close(connection->events.fd);
    connection->events = (struct event_source){
        .fd = greeting->events_fd, .generation = ++connection->generation, .resumed = welcome->resumed && none_missed};
    wire__reply__free_unpacked(connection->welcome, NULL);
    connection->welcome = greeting->reply;
    connection->up = true;
    atomic_store(&pool->idle_timeout_ns, min_u64(welcome->idle_timeout_ms, INT64_MAX / NS_PER_MS) * NS_PER_MS);
    session_wake(pool);
}

int connection_ensure(gpupool *pool, uint64_t deadline, struct error *err)
{
    struct connection *connection = pool->connection;
    struct greeting greeting;

    while (!connection->up && (connection->connecting || connection->reading)) {
        if (connection_sleep(connection))
            continue;
        if (wait_is_interrupted(pool, err))
            return GPUPOOL_E_INTERRUPTED;
        if (now_ns() >= deadline)
            return error_set(err, GPUPOOL_E_NO_DAEMON, "the daemon at %s does not answer", pool->options.socket_path);
    }
    if (connection->up)
        return 0;

    int rc = greeting_prepare(pool, &greeting, err);
    if (rc != 0)
        return rc;
    connection->connecting = true;
    pthread_mutex_unlock(&connection->lock);
    rc = greeting_exchange(pool, &greeting, deadline, err);
    pthread_mutex_lock(&connection->lock);

    connection->connecting = false;
    if (rc == 0)
        adopt(pool, &greeting);
    if (!connection_is_declaring(connection))
        release_late(pool);
    pthread_cond_broadcast(&connection->changed);
    return rc;
}
