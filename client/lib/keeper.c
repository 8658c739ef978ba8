#include "client/lib/keeper.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "client/lib/connection.h"
#include "client/lib/fork.h"

#define FIRST_RETRY_NS (5 * NS_PER_MS)
#define LAST_RETRY_NS (500 * NS_PER_MS)

struct keeper {
    pthread_t thread;
    bool started;
    atomic_bool stopping;
    int wake_fd;

    /* The thread's own. */
    struct link events; /* its fd is -1 between connections */
    uint64_t run;       /* of those events */
    uint64_t retry_at, retry_delay;
};

static _Thread_local const gpupool *kept_by_this_thread;

int thread_start(pthread_t *out, const char *name, void *(*run)(void *), void *arg, struct error *err)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(out, NULL, run, arg);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure != 0) {
        errno = failure;
        return error_errno(err, "cannot start a thread");
    }
    pthread_setname_np(*out, name);
    return 0;
}

static void tell_lost(gpupool *pool, uint64_t run)
{
    for (int i = 0; i < PART_COUNT; i++)
        if (pool->parts[i] && parts[i]->lost)
            parts[i]->lost(pool->parts[i], run);
}

static void lose_connection(gpupool *pool)
{
    struct keeper *keeper = pool->keeper;

    pthread_mutex_lock(&pool->connection->lock);
    if (pool->connection->run == keeper->run)
        connection_drop(pool->connection);
    pthread_mutex_unlock(&pool->connection->lock);

    link_close(&keeper->events);
    keeper->retry_at = 0;
    keeper->retry_delay = FIRST_RETRY_NS;
    tell_lost(pool, keeper->run);
    context_notify(pool, (gpupool_event){.type = GPUPOOL_EVENT_DISCONNECTED,
                                         .status = GPUPOOL_E_NO_DAEMON,
                                         .message = "the daemon went away; memory stays usable, and the library will "
                                                    "reconnect when it is back"});
}

static void tell_reconnected(gpupool *pool, bool resumed)
{
    for (int i = 0; i < PART_COUNT; i++)
        if (pool->parts[i] && parts[i]->reconnected)
            parts[i]->reconnected(pool->parts[i], resumed);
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
    struct keeper *keeper = pool->keeper;
    struct wait wait = wait_begin(pool);
    struct error ignored;

    pthread_mutex_lock(&connection->lock);
    if (connection->events.fd < 0 && now_ns() >= keeper->retry_at)
        connection_ensure(pool, &wait, NEVER, &ignored);
    struct event_source source = connection->events;
    connection->events.fd = -1;
    pthread_mutex_unlock(&connection->lock);

    if (source.fd < 0) {
        if (now_ns() >= keeper->retry_at) {
            keeper->retry_at = now_ns() + keeper->retry_delay;
            keeper->retry_delay = min_u64(2 * keeper->retry_delay, LAST_RETRY_NS);
        }
        return;
    }
    if (source.run > keeper->run + 1)
        tell_lost(pool, source.run - 1);
    keeper->events.fd = source.fd;
    keeper->run = source.run;
    if (source.run > 1)
        tell_reconnected(pool, source.resumed);
}

static bool deliver(gpupool *pool, const struct frame *frame)
{
    Wire__Event *event = wire__event__unpack(NULL, frame->size, frame->data);

    link_close_fds(&pool->keeper->events, frame->group.fds, frame->group.n);
    if (!event)
        return false;
    for (int i = 0; i < PART_COUNT; i++)
        if (pool->parts[i] && parts[i]->event)
            parts[i]->event(pool->parts[i], event);
    wire__event__free_unpacked(event, NULL);
    return true;
}

static void read_events(gpupool *pool)
{
    struct link *events = &pool->keeper->events;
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
    uint64_t next = pool->keeper->events.fd < 0 ? pool->keeper->retry_at : NEVER;

    for (int i = 0; i < PART_COUNT; i++)
        if (pool->parts[i] && parts[i]->tick)
            next = min_u64(next, parts[i]->tick(pool->parts[i], now_ns()));
    return next;
}

static void *keep(void *arg)
{
    gpupool *pool = arg;
    struct keeper *keeper = pool->keeper;

    kept_by_this_thread = pool;
    while (!atomic_load(&keeper->stopping)) {
        if (keeper->events.fd < 0)
            find_connection(pool);
        rpc_discard_late_replies(pool);
        uint64_t next = run_timers(pool);
        struct pollfd watched[] = {
            {.fd = keeper->wake_fd, .events = POLLIN},
            {.fd = keeper->events.fd, .events = POLLIN},
            {.fd = flush_requests(pool->connection), .events = POLLOUT},
        };
        struct timespec timeout = timespec_from_ns(excess(next, now_ns()));
        eventfd_t wakes;

        ppoll(watched, ARRAY_SIZE(watched), next == NEVER ? NULL : &timeout, NULL);
        if (watched[0].revents)
            eventfd_read(keeper->wake_fd, &wakes);
        if (watched[1].revents)
            read_events(pool);
    }
    return NULL;
}

int keeper_new(gpupool *pool, struct error *err)
{
    struct keeper *keeper = pool->keeper = calloc(1, sizeof(*keeper));
    if (!keeper)
        return error_no_heap(err);

    keeper->events = (struct link){.fd = -1, .max_size = PROTOCOL_MAX_REPLY, .close_fd = fd_close};
    link_init(&keeper->events);
    fork_defer();
    keeper->wake_fd = fd_track(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    fork_allow();
    return keeper->wake_fd < 0 ? error_errno(err, "cannot make an eventfd") : 0;
}

int keeper_start(gpupool *pool, struct error *err)
{
    int rc = thread_start(&pool->keeper->thread, "gpupool", keep, pool, err);

    pool->keeper->started = rc == 0;
    return rc;
}

void keeper_wake(gpupool *pool)
{
    eventfd_write(pool->keeper->wake_fd, 1);
}

bool keeper_is_caller(const gpupool *pool, bool *stopping)
{
    if (kept_by_this_thread != pool)
        return false;
    *stopping = atomic_load(&pool->keeper->stopping);
    return true;
}

void keeper_stop(gpupool *pool)
{
    if (!pool->keeper || !pool->keeper->started)
        return;
    atomic_store(&pool->keeper->stopping, true);
    keeper_wake(pool);
    pthread_join(pool->keeper->thread, NULL);
    pool->keeper->started = false;
}

void keeper_free(gpupool *pool)
{
    if (!pool->keeper)
        return;
    link_close(&pool->keeper->events);
    fd_close(pool->keeper->wake_fd);
    free(pool->keeper);
}
