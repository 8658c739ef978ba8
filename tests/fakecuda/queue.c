#include "tests/fakecuda/queue.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>

/* Real queues are finite too: a longer backlog starts to run. */
enum {
    MAX_BACKLOG = 1024,
    MAX_BACKLOG_BYTES = 64 << 20
};
enum {
    POLL_NS = 200000,
    SECOND_NS = 1000000000
};

static struct queue *busy; /* each is referenced */
static bool waits_for_value;
static pthread_cond_t work_done = PTHREAD_COND_INITIALIZER;
static pthread_cond_t work_for_thread = PTHREAD_COND_INITIALIZER;

struct queue *queue_new(struct context *context, enum queue_kind kind)
{
    struct queue *queue = zalloc(sizeof(*queue));
    *queue = (struct queue){.context = context, .kind = kind, .references = 1};
    return queue;
}

struct queue *queue_ref(struct queue *queue)
{
    queue->references++;
    return queue;
}

void queue_unref(struct queue *queue)
{
    if (queue && --queue->references == 0)
        free(queue);
}

static bool want(struct queue *queue, uint64_t count)
{
    if (queue->wanted >= count)
        return false;
    queue->wanted = count;
    return true;
}

static void retire_first(struct queue *queue)
{
    struct operation *operation = queue->first;
    queue->first = operation->next;
    queue->backlog_bytes -= operation->data_size;
    queue->done++;
    queue_unref(operation->queue);
    free(operation);
    pthread_cond_broadcast(&work_done);
}

static bool is_for_thread(const struct operation *operation)
{
    return operation->kind == OPERATION_HOST_FUNCTION || operation->kind == OPERATION_CALLBACK;
}

/* Returns whether anything changed. */
static bool advance(struct queue *queue)
{
    bool changed = false;
    while (queue->done < queue->wanted && !is_for_thread(queue->first)) {
        struct operation *operation = queue->first;
        if (operation->kind == OPERATION_WAIT_QUEUE) {
            if (operation->queue->done < operation->queue_count)
                return want(operation->queue, operation->queue_count) || changed;
        } else if (!operation_run(operation, queue->context)) {
            waits_for_value = true;
            break;
        }
        retire_first(queue);
        changed = true;
    }
    return changed;
}

static void run_wanted_work(void)
{
    for (bool changed = true; changed;) {
        changed = waits_for_value = false;
        for (struct queue **link = &busy, *queue; (queue = *link);) {
            changed |= advance(queue);
            if (queue->first) {
                link = &queue->next_busy;
                continue;
            }
            *link = queue->next_busy;
            queue->is_listed = false;
            queue_unref(queue);
        }
    }
}

static struct queue *next_for_thread(void)
{
    struct queue *oldest = NULL;
    for (struct queue *queue = busy; queue; queue = queue->next_busy) {
        if (queue->done < queue->wanted && is_for_thread(queue->first))
            oldest = queue;
    }
    return oldest;
}

static void sleep_on(pthread_cond_t *condition)
{
    if (!waits_for_value) {
        pthread_cond_wait(condition, &driver_lock);
        return;
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += (until.tv_nsec + POLL_NS) / SECOND_NS;
    until.tv_nsec = (until.tv_nsec + POLL_NS) % SECOND_NS;
    pthread_cond_timedwait(condition, &driver_lock, &until);
}

static void call_host(struct queue *queue)
{
    const struct operation *operation = queue->first;
    CUresult error = queue->context->sticky_error;
    pthread_mutex_unlock(&driver_lock);
    in_host_function = true;
    if (operation->kind == OPERATION_CALLBACK)
        operation->callback(operation->callback_stream, error, operation->argument);
    else if (error == CUDA_SUCCESS)
        operation->function(operation->argument);
    in_host_function = false;
    pthread_mutex_lock(&driver_lock);
    retire_first(queue);
}

static _Noreturn void *run_thread(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&driver_lock);
    for (;;) {
        run_wanted_work();
        struct queue *queue = next_for_thread();
        if (queue)
            call_host(queue);
        else
            sleep_on(&work_for_thread);
    }
}

static void start_thread(void)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, run_thread, NULL) != 0)
        fatal("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
}

static void progress(void)
{
    static bool has_thread;
    run_wanted_work();
    if (!waits_for_value && !next_for_thread())
        return;
    if (!has_thread)
        start_thread();
    has_thread = true;
    pthread_cond_signal(&work_for_thread);
}

static void append(struct queue *queue, struct operation *operation)
{
    if (queue->first)
        queue->last->next = operation;
    else
        queue->first = operation;
    queue->last = operation;
    queue->submitted++;
    queue->backlog_bytes += operation->data_size;
    if (!queue->is_listed) {
        queue->is_listed = true;
        queue->next_busy = busy;
        busy = queue_ref(queue);
    }
}

void queue_wait_for(struct queue *queue, struct queue *other, uint64_t count)
{
    if (other == queue || other->done >= count)
        return;
    if (queue->first && queue->last->queue == other && queue->last->queue_count >= count)
        return;
    struct operation wait = {.kind = OPERATION_WAIT_QUEUE, .queue = queue_ref(other), .queue_count = count};
    append(queue, operation_new(&wait, NULL));
}

uint64_t queue_mark(struct queue *queue)
{
    if (queue->kind == QUEUE_NON_BLOCKING)
        return queue->submitted;
    enum queue_kind rival = queue->kind == QUEUE_LEGACY ? QUEUE_BLOCKING : QUEUE_LEGACY;
    for (struct queue *other = busy; other; other = other->next_busy) {
        if (other->context == queue->context && other->kind == rival)
            queue_wait_for(queue, other, other->submitted);
    }
    return queue->submitted;
}

void queue_hurry(struct queue *queue)
{
    want(queue, queue->submitted);
    progress();
}

void queue_submit(struct queue *queue, struct operation *operation)
{
    queue_mark(queue);
    append(queue, operation);
    if (is_for_thread(operation) || operation->kind == OPERATION_WRITE_VALUE ||
        queue->submitted - queue->wanted > MAX_BACKLOG || queue->backlog_bytes > MAX_BACKLOG_BYTES)
        queue_hurry(queue);
}

bool queue_poll(struct queue *queue, uint64_t count)
{
    if (queue->done < count)
        progress();
    want(queue, count);
    return queue->done >= count;
}

static void wait_until_done(struct queue *queue, uint64_t count)
{
    want(queue, count);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the caller holds a reference
    for (progress(); queue->done < count; progress())
        sleep_on(&work_done);
}

void queue_finish(struct queue *queue, uint64_t count)
{
    wait_until_done(queue_ref(queue), count);
    queue_unref(queue);
}

struct queue *queue_after_all_of(const struct context *context)
{
    struct queue *waiter = queue_new(NULL, QUEUE_NON_BLOCKING);
    for (struct queue *other = busy; other; other = other->next_busy) {
        if (!context || other->context == context)
            queue_wait_for(waiter, other, other->submitted);
    }
    return waiter;
}

/* Through a queue of its own, so that work which other threads add meanwhile is not waited for. */
void queue_finish_all_of(const struct context *context)
{
    struct queue *waiter = queue_after_all_of(context);
    for (const struct operation *wait = waiter->first; wait; wait = wait->next)
        want(wait->queue, wait->queue_count);
    wait_until_done(waiter, waiter->submitted);
    queue_unref(waiter);
}

static bool touches(const struct queue *queue, uint64_t base, uint64_t size)
{
    for (const struct operation *operation = queue->first; operation; operation = operation->next) {
        if (operation_touches(operation, base, size))
            return true;
    }
    return false;
}

bool queue_any_touches(uint64_t base, uint64_t size)
{
    for (const struct queue *queue = busy; queue; queue = queue->next_busy) {
        if (touches(queue, base, size))
            return true;
    }
    return false;
}

void queue_hurry_all_that_touch(uint64_t base, uint64_t size)
{
    bool any = false;
    for (struct queue *queue = busy; queue; queue = queue->next_busy) {
        if (touches(queue, base, size)) {
            want(queue, queue->submitted);
            any = true;
        }
    }
    if (any)
        progress();
}
