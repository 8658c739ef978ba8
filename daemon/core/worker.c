#include "daemon/core/worker.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base.h"
#include "common/thread.h"

struct worker {
    pthread_t thread;
    bool has_thread;
    int wake_fd; /* readable while `finished` may have tasks */
    struct event *wake;
    size_t n_tasks; /* submitted and not yet done; the event loop's */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct list foreground, background, finished;
    bool stopping;
};

static void run_one_step(struct worker *worker, struct list *line)
{
    struct task *task = list_first(line, struct task, link);

    pthread_mutex_unlock(&worker->lock);
    bool was_last = task->step(task);
    pthread_mutex_lock(&worker->lock);

    /* A background task keeps its place, so that those finish in order. */
    if (!was_last && task->background)
        return;
    list_remove(&task->link);
    list_append(was_last ? &worker->finished : line, &task->link);
    if (was_last) {
        pthread_cond_broadcast(&worker->changed);
        pthread_mutex_unlock(&worker->lock);
        eventfd_write(worker->wake_fd, 1);
        pthread_mutex_lock(&worker->lock);
    }
}

static void *work(void *arg)
{
    struct worker *worker = arg;
    uint64_t background_until = 0;

    pthread_mutex_lock(&worker->lock);
    while (!worker->stopping) {
        struct task *next =
            list_is_empty(&worker->foreground) ? NULL : list_first(&worker->foreground, struct task, link);
        bool is_lengthy = next && next->lengthy;
        uint64_t now = is_lengthy ? now_ns() : 0;

        if (!list_is_empty(&worker->background) && (!next || (is_lengthy && now < background_until))) {
            run_one_step(worker, &worker->background);
        } else if (next) {
            run_one_step(worker, &worker->foreground);
            if (is_lengthy)
                background_until = 2 * now_ns() - now;
        } else {
            pthread_cond_wait(&worker->changed, &worker->lock);
        }
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

static bool finish_one(struct worker *worker, bool wait)
{
    pthread_mutex_lock(&worker->lock);
    while (wait && list_is_empty(&worker->finished))
        pthread_cond_wait(&worker->changed, &worker->lock);
    struct task *task = list_is_empty(&worker->finished) ? NULL : list_pop(&worker->finished, struct task, link);
    pthread_mutex_unlock(&worker->lock);

    if (!task)
        return false;
    worker->n_tasks--;
    task->done(task);
    return true;
}

static void on_wake(evutil_socket_t fd, short what, void *arg)
{
    eventfd_t count;

    (void)what;
    eventfd_read(fd, &count);
    while (finish_one(arg, false))
        continue;
}

static int start_thread(struct worker *worker, const char *name, struct error *err)
{
    worker->has_thread = thread_start(&worker->thread, name, work, worker, err) == 0;
    return worker->has_thread ? 0 : error_errno(err, "cannot start the thread for %s", name);
}

int worker_new(struct event_base *loop, const char *name, struct worker **out, struct error *err)
{
    struct worker *worker = calloc(1, sizeof(*worker));
    int rc;

    if (!worker)
        return error_no_heap(err);
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->changed, NULL);
    list_init(&worker->foreground);
    list_init(&worker->background);
    list_init(&worker->finished);

    worker->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (worker->wake_fd < 0)
        rc = error_errno(err, "cannot make an eventfd");
    else if (!(worker->wake = event_new(loop, worker->wake_fd, EV_READ | EV_PERSIST, on_wake, worker)) ||
             event_add(worker->wake, NULL) < 0)
        rc = error_no_heap(err);
    else
        rc = start_thread(worker, name, err);
    if (rc != 0) {
        worker_free(worker);
        return rc;
    }
    *out = worker;
    return 0;
}

void worker_submit(struct worker *worker, struct task *task)
{
    worker->n_tasks++;
    pthread_mutex_lock(&worker->lock);
    list_append(task->background ? &worker->background : &worker->foreground, &task->link);
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_broadcast(&worker->changed);
}

bool worker_drain(struct worker *worker)
{
    bool had_tasks = worker->n_tasks > 0;

    while (worker->n_tasks > 0)
        finish_one(worker, true);
    return had_tasks;
}

void worker_free(struct worker *worker)
{
    if (!worker)
        return;
    if (worker->has_thread) {
        pthread_mutex_lock(&worker->lock);
        worker->stopping = true;
        pthread_cond_broadcast(&worker->changed);
        pthread_mutex_unlock(&worker->lock);
        pthread_join(worker->thread, NULL);
    }
    if (worker->wake)
        event_free(worker->wake);
    if (worker->wake_fd >= 0)
        close(worker->wake_fd);
    pthread_cond_destroy(&worker->changed);
    pthread_mutex_destroy(&worker->lock);
    free(worker);
}
