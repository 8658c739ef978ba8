/* Runs a recording's script on the library, against a thread that answers with the recording's replies and events. */
#include <assert.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/compat/ids.h"
#include "tests/compat/scripts.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/process.h"
#include "tests/support/raw.h"

struct connection {
    struct link link;
    int events;
    size_t next; /* of the recording's messages */
};

struct impostor {
    const Recording__Recording *recording;
    struct ids ids;
    int listener;
    struct connection connections[MAX_CONNECTIONS];
    unsigned n_connections;
};

static bool expects_reply(const Wire__Request *request)
{
    return request->body_case != WIRE__REQUEST__BODY_RELEASE && request->body_case != WIRE__REQUEST__BODY_RECALLED &&
           (request->body_case != WIRE__REQUEST__BODY_SHARE || request->share->confirm);
}

/* The library rightly waits for good for the rest of a message, or for its own id. Then the caller has to hang up. */
static bool send_reply(struct impostor *impostor, int socket, const Recording__Message *message, uint64_t id)
{
    struct frame_header header = {(uint32_t)message->body.len, (uint16_t)message->n_files, FRAME_MAGIC};
    Wire__Reply *reply = body_unpack(message);
    bool will_do = reply && ids_learn(&impostor->ids, reply->id, id) && message->header.len == sizeof(header) &&
                   memcmp(message->header.data, &header, sizeof(header)) == 0;

    raw_free(reply);
    return ids_send(&impostor->ids, socket, message, NULL) && will_do;
}

/* Sends the connection's next reply, and the events before it. */
static bool answer(struct impostor *impostor, unsigned index, uint64_t id)
{
    struct connection *connection = &impostor->connections[index];

    while (connection->next < impostor->recording->n_messages) {
        const Recording__Message *message = impostor->recording->messages[connection->next++];
        if (message->connection == index && message->kind == RECORDING__MESSAGE__KIND__EVENT)
            ids_send(&impostor->ids, connection->events, message, NULL);
        if (message->connection == index && message->kind == RECORDING__MESSAGE__KIND__REPLY)
            return send_reply(impostor, connection->link.fd, message, id);
    }
    return false;
}

static bool serve(struct impostor *impostor, unsigned index)
{
    struct connection *connection = &impostor->connections[index];
    struct frame frame;
    struct error err;
    bool goes_on = link_receive(&connection->link, MSG_DONTWAIT, &err) != LINK_CLOSED;

    while (goes_on && link_next(&connection->link, &frame, &err) == LINK_OK) {
        Wire__Request *request = wire__request__unpack(NULL, frame.size, frame.data);
        assert(request);
        if (request->body_case == WIRE__REQUEST__BODY_HELLO)
            connection->events = frame.group.fds[--frame.group.n];
        link_close_fds(&connection->link, frame.group.fds, frame.group.n);
        goes_on = !expects_reply(request) || answer(impostor, index, request->id);
        wire__request__free_unpacked(request, NULL);
    }
    return goes_on;
}

static void hang_up(struct connection *connection)
{
    link_close(&connection->link);
    if (connection->events >= 0)
        close(connection->events);
    connection->events = -1;
}

static bool accept_client(struct impostor *impostor)
{
    int fd = accept4(impostor->listener, NULL, NULL, SOCK_CLOEXEC);

    if (fd >= 0 && impostor->n_connections == MAX_CONNECTIONS) {
        close(fd);
    } else if (fd >= 0) {
        struct connection *connection = &impostor->connections[impostor->n_connections++];
        *connection = (struct connection){.link = {.fd = fd, .max_size = PROTOCOL_MAX_REQUEST}, .events = -1};
        link_init(&connection->link);
    }
    return fd >= 0;
}

/* Until the listener is shut down. */
static void *impersonate(void *arg)
{
    struct impostor *impostor = arg;

    for (;;) {
        struct pollfd watched[1 + MAX_CONNECTIONS] = {{.fd = impostor->listener, .events = POLLIN}};
        for (unsigned i = 0; i < impostor->n_connections; i++)
            watched[1 + i] = (struct pollfd){.fd = impostor->connections[i].link.fd, .events = POLLIN};
        poll(watched, 1 + impostor->n_connections, -1);
        if (watched[0].revents && !accept_client(impostor))
            return NULL;
        for (unsigned i = 0; i < MAX_CONNECTIONS; i++)
            if (watched[1 + i].revents && !serve(impostor, i))
                hang_up(&impostor->connections[i]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Recording__Recording *recording = recording__recording__unpack(NULL, size, data);
    struct path path = scratch_path("impostor.sock");
    pthread_t thread;

    if (!recording)
        return 0;
    unsigned files = process_files(getpid(), "");
    struct impostor impostor = {.recording = recording, .listener = listen_at(path.chars)};
    MUST(pthread_create(&thread, NULL, impersonate, &impostor) == 0);
    script_run(scripts[recording->script % SCRIPTS].run, &(struct stage){.socket_path = path.chars});
    MUST(shutdown(impostor.listener, SHUT_RDWR) == 0 && pthread_join(thread, NULL) == 0);
    for (unsigned i = 0; i < impostor.n_connections; i++)
        hang_up(&impostor.connections[i]);
    close(impostor.listener);
    recording_free(recording);
    assert(process_files(getpid(), "") == files);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return recording_mutate(AIM_AT_LIBRARY, data, size, max_size, seed);
}
