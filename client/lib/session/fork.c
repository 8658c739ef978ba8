#include "client/lib/session/fork.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* A waiting fork goes before new readers, or a stream of requests could hold it up for good. */
#define GATE_INITIALIZER PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP

static struct {
    pthread_rwlock_t gate; /* written by whoever forks */
    uint64_t forks;

    pthread_mutex_t lock; /* for the rest */
    struct list contexts;
    bool *tracked; /* by descriptor */
    size_t capacity;
} process = {
    .gate = GATE_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER, .contexts = {&process.contexts, &process.contexts}};

static void before_fork(void)
{
    pthread_rwlock_wrlock(&process.gate);
    pthread_mutex_lock(&process.lock);
    process.forks++;
}

static void in_parent(void)
{
    pthread_mutex_unlock(&process.lock);
    pthread_rwlock_unlock(&process.gate);
}

static void in_child(void)
{
    for (size_t fd = 0; fd < process.capacity; fd++) {
        if (process.tracked[fd])
            close((int)fd);
        process.tracked[fd] = false;
    }
    /* They stay on the list, so that a leak checker finds the parent's state reachable. */
    list_for_each(gpupool, pool, &process.contexts, process_link)
        pool->forked = true;

    /* The gate knows its writer by a thread id that has changed, and may count readers that do not exist here. */
    in_parent();
    process.gate = (pthread_rwlock_t)GATE_INITIALIZER;
}

int fork_watch(gpupool *pool, struct error *err)
{
    static pthread_mutex_t install_lock = PTHREAD_MUTEX_INITIALIZER;
    static atomic_bool installed;

    /* Not under process.lock, which before_fork() takes while libc holds the lock that pthread_atfork() wants. */
    if (!atomic_load(&installed)) {
        pthread_mutex_lock(&install_lock);
        if (!atomic_load(&installed))
            atomic_store(&installed, pthread_atfork(before_fork, in_parent, in_child) == 0);
        pthread_mutex_unlock(&install_lock);
        if (!atomic_load(&installed))
            return error_no_heap(err);
    }
    pthread_mutex_lock(&process.lock);
    list_append(&process.contexts, &pool->process_link);
    pthread_mutex_unlock(&process.lock);
    return 0;
}

void fork_unwatch(gpupool *pool)
{
    pthread_mutex_lock(&process.lock);
    list_remove(&pool->process_link);
    pthread_mutex_unlock(&process.lock);
}

void fork_defer(void)
{
    pthread_rwlock_rdlock(&process.gate);
}

void fork_allow(void)
{
    pthread_rwlock_unlock(&process.gate);
}

static bool make_room_for(size_t fd)
{
    if (fd < process.capacity)
        return true;

    size_t capacity = round_up(2 * fd + 1, 1024);
    bool *tracked = realloc(process.tracked, capacity);
    if (!tracked)
        return false;
    memset(tracked + process.capacity, 0, capacity - process.capacity);
    process.tracked = tracked;
    process.capacity = capacity;
    return true;
}

/* A program that was started without its standard streams would otherwise print into our socket or our memory. */
static int move_above_standard_streams(int fd)
{
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    int failure = errno;

    close(fd);
    errno = failure;
    return moved;
}

int fd_track(int fd)
{
    if (fd >= 0 && fd <= STDERR_FILENO)
        fd = move_above_standard_streams(fd);
    if (fd < 0)
        return -1;
    pthread_mutex_lock(&process.lock);
    bool fits = make_room_for((size_t)fd);
    if (fits)
        process.tracked[fd] = true;
    pthread_mutex_unlock(&process.lock);
    if (fits)
        return fd;
    close(fd);
    errno = ENOMEM;
    return -1;
}

void fd_untrack(int fd)
{
    pthread_mutex_lock(&process.lock);
    if ((size_t)fd < process.capacity)
        process.tracked[fd] = false;
    pthread_mutex_unlock(&process.lock);
}

void fd_close(int fd)
{
    if (fd < 0)
        return;
    fork_defer();
    fd_untrack(fd);
    close(fd);
    fork_allow();
}

uint64_t fork_count(void)
{
    fork_defer();
    uint64_t forks = process.forks;
    fork_allow();
    return forks;
}
