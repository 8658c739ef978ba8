#include "tests/compat/recorder.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/raw.h"

enum {
    MAX_WATCHED = 64,
    PAUSE_MS = 5,
};

/* A message that is read from one end is written to the end beside it. */
enum end {
    CLIENT,
    DAEMON,
    CLIENT_EVENTS,
    DAEMON_EVENTS,
    ENDS
};

/* Memory that a reply has brought. */
struct watched {
    uint64_t reply;
    unsigned index;
    int fd;
    size_t size;
    uint64_t *known;
};

static struct {
    pthread_t thread;
    atomic_bool stopping;
    int listener;
    const char *daemon_socket;
    Recording__Recording *recording;
    struct link connections[MAX_CONNECTIONS][ENDS];
    atomic_uint n_connections, n_closed;
    struct watched watched[MAX_WATCHED];
    size_t n_watched;
} self;

static void open_link(struct link *link, int fd)
{
    *link = (struct link){.fd = fd, .max_size = PROTOCOL_MAX_REQUEST};
    link_init(link);
}

static Recording__Message *note(unsigned connection, Recording__Message__Kind kind)
{
    Recording__Message *message = APPEND(self.recording, messages, recording__message);

    message->connection = connection;
    message->kind = kind;
    return message;
}

/* What has changed by the time of a request is the client's doing; by the time of a reply, the daemon's. */
static void look_for_writes(bool by_client)
{
    for (struct watched *file = self.watched; file < self.watched + self.n_watched; file++) {
        Recording__File *changes = message_new(&recording__file__descriptor);
        file_capture_changes(changes, file->fd, file->known, file->size);
        if (!by_client || changes->n_runs == 0) {
            protobuf_c_message_free_unpacked(&changes->base, NULL);
            continue;
        }
        Recording__Message *write = note(0, RECORDING__MESSAGE__KIND__WRITE);
        write->reply = file->reply;
        write->fd_index = file->index;
        MUST(write->files = malloc(sizeof(*write->files)));
        write->files[write->n_files++] = changes;
    }
}

static void watch_files(const Recording__Message *message, const struct fd_group *group)
{
    Wire__Reply *reply = body_unpack(message);

    MUST(reply);
    for (unsigned i = 0; i < group->n; i++) {
        size_t size = message->files[i]->size;
        if (size == 0 || (fcntl(group->fds[i], F_GETFL) & O_ACCMODE) != O_RDWR)
            continue;
        MUST(self.n_watched < MAX_WATCHED);
        self.watched[self.n_watched++] =
            (struct watched){reply->id, i, fcntl(group->fds[i], F_DUPFD_CLOEXEC, 0), size, file_blank(size)};
    }
    raw_free(reply);
}

/* The daemon gets an event socket of ours instead of the client's. */
static void divert_events(struct link *ends, struct fd_group *hello)
{
    int pair[2];

    MUST(hello->n == 2 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) == 0);
    open_link(&ends[CLIENT_EVENTS], hello->fds[1]);
    open_link(&ends[DAEMON_EVENTS], pair[0]);
    hello->fds[1] = pair[1];
}

static void relay(unsigned connection, enum end from, struct frame *frame)
{
    static const Recording__Message__Kind kinds[ENDS] = {[CLIENT] = RECORDING__MESSAGE__KIND__REQUEST,
                                                         [DAEMON] = RECORDING__MESSAGE__KIND__REPLY,
                                                         [DAEMON_EVENTS] = RECORDING__MESSAGE__KIND__EVENT};
    struct frame_header header = {(uint32_t)frame->size, (uint16_t)frame->group.n, FRAME_MAGIC};
    struct link *ends = self.connections[connection];
    struct raw to = {.socket = ends[from ^ 1].fd};

    if (from == CLIENT)
        look_for_writes(true);
    Recording__Message *message = note(connection, kinds[from]);
    message->header = bytes_copy(&header, sizeof(header));
    message->body = bytes_copy(frame->data, frame->size);
    for (unsigned i = 0; i < frame->group.n; i++)
        file_capture(APPEND(message, files, recording__file), frame->group.fds[i]);
    if (from == DAEMON) {
        watch_files(message, &frame->group);
        look_for_writes(false);
    }
    if (from == CLIENT && ends[CLIENT_EVENTS].fd < 0)
        divert_events(ends, &frame->group);
    raw_write(&to, &header, sizeof(header), frame->group.fds, frame->group.n);
    raw_write(&to, frame->data, frame->size, NULL, 0);
    link_close_fds(&ends[from], frame->group.fds, frame->group.n);
}

static void close_connection(unsigned connection)
{
    for (enum end end = CLIENT; end < ENDS; end++)
        link_close(&self.connections[connection][end]);
}

static void serve(unsigned connection, enum end from)
{
    struct link *link = &self.connections[connection][from];
    struct frame frame;
    struct error err;

    if (link->fd < 0)
        return;
    if (link_receive(link, MSG_DONTWAIT, &err) == LINK_CLOSED && from == CLIENT) {
        note(connection, RECORDING__MESSAGE__KIND__HANG_UP);
        close_connection(connection);
        self.n_closed++;
        return;
    }
    while (link_next(link, &frame, &err) == LINK_OK)
        relay(connection, from, &frame);
}

static void accept_client(void)
{
    MUST(self.n_connections < MAX_CONNECTIONS);
    struct link *ends = self.connections[self.n_connections++];

    open_link(&ends[CLIENT], accept4(self.listener, NULL, NULL, SOCK_CLOEXEC));
    open_link(&ends[DAEMON], raw_dial(self.daemon_socket));
    open_link(&ends[CLIENT_EVENTS], -1);
    open_link(&ends[DAEMON_EVENTS], -1);
}

/* The pause gives the daemon time to finish what it is doing, so that the order noted is the order in effect. */
static void hear_daemon(void)
{
    sleep_ms(PAUSE_MS);
    for (unsigned connection = 0; connection < self.n_connections; connection++) {
        serve(connection, DAEMON);
        serve(connection, DAEMON_EVENTS);
    }
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) > 0;
}

static void *run(void *arg)
{
    while (!self.stopping) {
        if (is_readable(self.listener))
            accept_client();
        hear_daemon();
        for (unsigned connection = 0; connection < self.n_connections; connection++) {
            if (is_readable(self.connections[connection][CLIENT].fd)) {
                hear_daemon();
                serve(connection, CLIENT);
            }
        }
    }
    return arg;
}

static void begin(Recording__Recording *recording)
{
    self.recording = recording;
    self.stopping = false;
    MUST(pthread_create(&self.thread, NULL, run, NULL) == 0);
}

static void stop(void)
{
    self.stopping = true;
    MUST(pthread_join(self.thread, NULL) == 0);
}

static void forget_clients(void)
{
    while (self.n_connections > 0)
        close_connection(--self.n_connections);
    self.n_closed = 0;
    while (self.n_watched > 0) {
        close(self.watched[--self.n_watched].fd);
        free(self.watched[self.n_watched].known);
    }
}

void recorder_start(const char *own_socket, const char *daemon_socket)
{
    self.listener = listen_at(own_socket);
    self.daemon_socket = daemon_socket;
    begin(message_new(&recording__recording__descriptor));
}

void recorder_cut(Recording__Recording *(*interlude)(void))
{
    stop();
    recording_free(self.recording);
    Recording__Recording *next = interlude();
    forget_clients();
    begin(next);
}

Recording__Recording *recorder_finish(void)
{
    WAIT_UNTIL(self.n_closed == self.n_connections);
    stop();
    forget_clients();
    close(self.listener);
    return self.recording;
}
