#include "client/lib/session/background.h"

#include <assert.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "client/lib/session/fork.h"
#include "client/lib/session/hello.h"
#include "client/lib/session/rpc.h"
#include "common/thread.h"

#define FIRST_RETRY_NS (5 * NS_PER_MS)
#define LAST_RETRY_NS (500 * NS_PER_MS)

enum {
    MAX_LISTENERS = 3
};

struct background {
    pthread_t thread;
    bool started;
    pthread_mutex_t listeners_lock; /* held while the thread calls one, and so whenever it is in the driver */
    const struct listener *listeners[MAX_LISTENERS + 2]; /* the layers', the context's own, and NULL */

    /* The thread's own. */
    struct link events;  /* its fd is -1 between connections */
    uint64_t generation; /* of those events */
    uint64_t retry_at, retry_delay;
};

#define for_each_listener(name, pool)                                                                                  \
    for (const struct listener *const *name = (pool)->background->listeners; *name; name++)

void background_pause(gpupool *pool)
{
    pthread_mutex_lock(&pool->background->listeners_lock);
}

void background_resume(gpupool *pool)
{
    pthread_mutex_unlock(&pool->background->listeners_lock);
}

static void tell_lost(gpupool *pool, uint64_t generation)
{
    pthread_mutex_lock(&pool->background->listeners_lock);
    for_each_listener(listener, pool)
        if ((*listener)->lost)
            (*listener)->lost(pool, generation);
    pthread_mutex_unlock(&pool->background->listeners_lock);
}

static void lose_connection(gpupool *pool)
{
    struct background *background = pool->background;

    pthread_mutex_lock(&pool->connection->lock);
    if (pool->connection->generation == background->generation)
        connection_drop(pool->connection);
    pthread_mutex_unlock(&pool->connection->lock);

    link_close(&background->events);
    background->retry_at = 0;
    background->retry_delay = FIRST_RETRY_NS;
    tell_lost(pool, background->generation);
    context_notify(pool, (gpupool_event){.type = GPUPOOL_EVENT_DISCONNECTED,
                                         .status = GPUPOOL_E_NO_DAEMON,
                                         .message = "the daemon went away; memory stays usable, and the library will "
                                                    "reconnect when it is back"});
}

static void tell_reconnected(gpupool *pool, bool resumed)
{
    pthread_mutex_lock(&pool->background->listeners_lock);
    for_each_listener(listener, pool)
        if ((*listener)->reconnected)
            (*listener)->reconnected(pool, resumed);
    pthread_mutex_unlock(&pool->background->listeners_lock);
    context_notify(pool, (gpupool_event){.type = GPUPOOL_EVENT_RECONNECTED,
                                         .status = resumed ? GPUPOOL_OK : GPUPOOL_E_NOT_FOUND,
                                         .message = resumed ? "the daemon is back; earlier tickets no longer work"
                                                            : "the daemon is back without its earlier state: its "
                                                              "tickets, bundles and channels are gone"});
}

/* Takes up the event socket of a new connection, which it makes itself if no other thread has and it is time to try. */
static void find_connection(gpupool *pool)
{
    struct connection *connection = pool->connection;
    struct background *background = pool->background;
    struct error ignored;

    pthread_mutex_lock(&connection->lock);
    if (connection->events.fd < 0 && now_ns() >= background->retry_at)
        connection_ensure(pool, NEVER, &ignored);
    struct event_source source = connection->events;
    connection->events.fd = -1;
    pthread_mutex_unlock(&connection->lock);

    if (source.fd < 0) {
        if (now_ns() >= background->retry_at) {
            background->retry_at = now_ns() + background->retry_delay;
            background->retry_delay = min_u64(2 * background->retry_delay, LAST_RETRY_NS);
        }
        return;
    }
    if (source.generation > background->generation + 1)
        tell_lost(pool, source.generation - 1);
    background->events.fd = source.fd;
    background->generation = source.generation;
    if (source.generation > 1)
        tell_reconnected(pool, source.resumed);
}

/* A restarted daemon learns the job's limit from its sessions, so each keeps the latest. */
static void note_job_terms(gpupool *pool, const Wire__JobTerms *terms)
{
    pthread_mutex_lock(&pool->connection->lock);
    pool->job.max_size = size_spec_from_wire(terms->max_size);
    pool->job.revision = terms->revision;
    pthread_mutex_unlock(&pool->connection->lock);
}

static bool deliver(gpupool *pool, const struct frame *frame)
{
    Wire__Event *event = wire__event__unpack(NULL, frame->size, frame->data);

    link_close_fds(&pool->background->events, frame->group.fds, frame->group.n);
    if (!event)
        return false;
    if (event->body_case == WIRE__EVENT__BODY_JOB && event->job->body_case == WIRE__JOB_EVENT__BODY_TERMS)
        note_job_terms(pool, event->job->terms);
    pthread_mutex_lock(&pool->background->listeners_lock);
    for_each_listener(listener, pool)
        if ((*listener)->event)
            (*listener)->event(pool, event);
    pthread_mutex_unlock(&pool->background->listeners_lock);
    wire__event__free_unpacked(event, NULL);
    return true;
}

static void read_events(gpupool *pool)
{
    struct link *events = &pool->background->events;
    struct error ignored;
    struct frame frame;

    enum link_result result = link_receive(events, MSG_DONTWAIT, &ignored);
    while (result == LINK_OK && (result = link_next(events, &frame, &ignored)) == LINK_OK)
        if (!deliver(pool, &frame))
            result = LINK_FAILED;
    if (result != LINK_AGAIN)
        lose_connection(pool);
}

/* The socket, if requests are still queued for it; else -1. */
static int flush_requests(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    connection_flush(connection);
    int fd = connection->up && link_has_backlog(&connection->link) ? connection->link.fd : -1;
    pthread_mutex_unlock(&connection->lock);
    return fd;
}

static uint64_t run_timers(gpupool *pool)
{
    uint64_t next = pool->background->events.fd < 0 ? pool->background->retry_at : NEVER;

    pthread_mutex_lock(&pool->background->listeners_lock);
    for_each_listener(listener, pool)
        if ((*listener)->tick)
            next = min_u64(next, (*listener)->tick(pool, now_ns()));
    pthread_mutex_unlock(&pool->background->listeners_lock);
    return next;
}

static void *serve(void *arg)
{
    gpupool *pool = arg;
    struct background *background = pool->background;

    waits_ignore_interrupts(pool);
    gpu_guard_thread_at_exit();
    while (!atomic_load(&pool->stopping)) {
        if (background->events.fd < 0)
            find_connection(pool);
        rpc_discard_late_replies(pool);
        uint64_t next = run_timers(pool);
        struct pollfd watched[] = {
            {.fd = pool->wake_fd, .events = POLLIN},
            {.fd = background->events.fd, .events = POLLIN},
            {.fd = flush_requests(pool->connection), .events = POLLOUT},
        };
        struct timespec timeout = timespec_from_ns(excess(next, now_ns()));
        eventfd_t wakes;

        ppoll(watched, ARRAY_SIZE(watched), next == NEVER ? NULL : &timeout, NULL);
        if (watched[0].revents)
            eventfd_read(pool->wake_fd, &wakes);
        if (watched[1].revents)
            read_events(pool);
    }
    return NULL;
}

int background_new(gpupool *pool, const struct listener *const *listeners, struct error *err)
{
    struct background *background = pool->background = calloc(1, sizeof(*background));
    if (!background)
        return error_no_heap(err);

    pthread_mutex_init(&background->listeners_lock, NULL);
    size_t count = 0;
    for (; listeners[count]; count++) {
        assert(count < MAX_LISTENERS);
        background->listeners[count] = listeners[count];
    }
    background->listeners[count] = pool->listener;
    background->events = (struct link){.fd = -1, .max_size = PROTOCOL_MAX_REPLY, .close_fd = fd_close};
    link_init(&background->events);
    fork_defer();
    pool->wake_fd = fd_track(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    fork_allow();
    return pool->wake_fd < 0 ? error_errno(err, "cannot make an eventfd") : 0;
}

int background_start(gpupool *pool, struct error *err)
{
    int rc = thread_start(&pool->background->thread, "gpupool", serve, pool, err);

    pool->background->started = rc == 0;
    return rc;
}

void background_stop(gpupool *pool)
{
    if (!pool->background || !pool->background->started)
        return;
    atomic_store(&pool->stopping, true);
    session_wake(pool);
    pthread_join(pool->background->thread, NULL);
    pool->background->started = false;
}

void background_free(gpupool *pool)
{
    if (!pool->background)
        return;
    link_close(&pool->background->events);
    fd_close(pool->wake_fd);
    free(pool->background);
}
