/* A wait for the next daemon that is cut short must not cost the context its session. */
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "tests/system/channel.h"

enum {
    MAX_FD = 1024
};

static sem_t keeper_is_held, keeper_may_go;
static atomic_int reconnected_with = -1;

/* While the library's own thread is in here, reconnecting falls to the application's. */
static void hold_the_keeper(const gpupool_event *event, void *arg)
{
    (void)arg;
    if (event->type == GPUPOOL_EVENT_DISCONNECTED) {
        sem_post(&keeper_is_held);
        sem_wait(&keeper_may_go);
    } else if (event->type == GPUPOOL_EVENT_RECONNECTED) {
        reconnected_with = (int)event->status;
    }
}

static void *ask_until_interrupted(void *pool)
{
    gpupool_channel_info *list;
    size_t n;

    assert_status(gpupool_channel_list(pool, NULL, &list, &n), GPUPOOL_E_INTERRUPTED);
    return NULL;
}

/* The socket of this process that waits in the daemon's backlog, or -1. */
static int waiting_socket(const struct daemon *daemon)
{
    for (int fd = 0; fd < MAX_FD; fd++) {
        struct sockaddr_un peer = {0};
        socklen_t size = sizeof(peer);

        if (getpeername(fd, (struct sockaddr *)&peer, &size) == 0 && strcmp(peer.sun_path, daemon->socket.chars) == 0 &&
            !is_readable(fd, 0))
            return fd;
    }
    return -1;
}

/* Returns once the next daemon has answered a hello for which nobody waits any more. */
static void interrupt_a_hello(struct daemon *daemon, gpupool *pool, gpupool_consumer *closed_meanwhile)
{
    pthread_t asker;
    int fd;

    daemon_kill(daemon);
    sem_wait(&keeper_is_held);
    MUST(pthread_create(&asker, NULL, ask_until_interrupted, pool) == 0);
    WAIT_UNTIL((fd = waiting_socket(daemon)) >= 0);

    /* Should the library hang up, this copy makes the daemon learn of it too late. */
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    gpupool_interrupt(pool);
    pthread_join(asker, NULL);
    gpupool_consumer_close(closed_meanwhile);
    daemon_launch(daemon);
    WAIT_UNTIL(is_readable(copy, 0));
    close(copy);
    sem_post(&keeper_may_go);
}

TEST_ON(ON_HOST, an_interrupted_hello_costs_no_session_and_strands_none)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});

    sem_init(&keeper_is_held, 0, 0);
    sem_init(&keeper_may_go, 0, 0);
    gpupool *pool = test_connect(&(gpupool_options){.notify = hold_the_keeper});
    gpupool_producer *producer = open_producer(pool, 1, NULL);
    gpupool_consumer *kept = open_consumer(pool, NULL);

    interrupt_a_hello(daemon, pool, open_consumer(pool, NULL));
    WAIT_UNTIL(reconnected_with >= 0);
    assert_int_equal(reconnected_with, GPUPOOL_OK);
    assert_int_equal(channel_counts(pool).n_consumers, 1);
    send_value(producer, 1);
    consume_value(kept, 1);
}
