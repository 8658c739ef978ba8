#include "client/lib/channel/watcher.h"

#include <semaphore.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "client/lib/session/fork.h"
#include "common/thread.h"

struct watcher {
    const struct party *party;
    const struct board *board;
    int fd;
    pthread_t thread;
    sem_t turns;          /* one for each time that `is_armed` has been set */
    atomic_bool is_armed; /* the thread clears it before it raises the descriptor */
    atomic_bool is_stopping;
};

/* A failure of the party's own, and a peer that is killed as it wakes us, show only at the end of a slice. */
static void await_news(struct watcher *watcher)
{
    _Atomic uint32_t *sleeper = &watcher->board->head->sleeper;
    uint32_t flags;

    while (((flags = atomic_load(sleeper)) & SLEEPER_WATCHES) && !atomic_load(&watcher->is_stopping)) {
        futex_sleep(sleeper, flags, WAIT_SLICE_NS);
        int failure = atomic_load(&watcher->party->failure);
        if (failure && failure != GPUPOOL_E_CLOSED)
            return;
    }
}

static void *watch(void *arg)
{
    struct watcher *watcher = arg;

    while (!atomic_load(&watcher->is_stopping)) {
        if (sem_wait(&watcher->turns) != 0)
            continue;
        await_news(watcher);
        atomic_store(&watcher->is_armed, false);
        eventfd_write(watcher->fd, 1);
    }
    return NULL;
}

static void watcher_free(struct watcher *watcher)
{
    fd_close(watcher->fd);
    sem_destroy(&watcher->turns);
    free(watcher);
}

int watcher_start(struct watcher **out, const struct party *party, const struct board *board, struct error *err)
{
    struct watcher *watcher = calloc(1, sizeof(*watcher));
    if (!watcher)
        return error_no_heap(err);

    watcher->party = party;
    watcher->board = board;
    sem_init(&watcher->turns, 0, 0);
    /* It begins readable, for the calls that timed out before there was a descriptor. */
    fork_defer();
    watcher->fd = fd_track(eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK));
    fork_allow();
    int rc = watcher->fd < 0 ? error_errno(err, "cannot make a descriptor for channel '%s'", party->name)
                             : thread_start(&watcher->thread, "gpupool-watch", watch, watcher, err);
    if (rc != 0)
        watcher_free(watcher);
    else
        *out = watcher;
    return rc;
}

int watcher_fd(const struct watcher *watcher)
{
    return watcher->fd;
}

void watcher_arm(struct watcher *watcher)
{
    bool had_news = !(atomic_fetch_or(&watcher->board->head->sleeper, SLEEPER_WATCHES) & SLEEPER_WATCHES);

    /* With the flag up again the thread may miss that news, for which another of the user's calls may be waiting. */
    if (!atomic_exchange(&watcher->is_armed, true))
        sem_post(&watcher->turns);
    else if (had_news)
        eventfd_write(watcher->fd, 1);
}

void watcher_stop(struct watcher *watcher)
{
    if (!watcher)
        return;
    atomic_store(&watcher->is_stopping, true);
    sem_post(&watcher->turns);
    board_wake_producer(watcher->board);
    pthread_join(watcher->thread, NULL);
    watcher_free(watcher);
}
