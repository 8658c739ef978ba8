/*
 * A context's events, on their way from the library's thread to one of Python's. The library's must not wait for the
 * GIL: its holder may be waiting for that very thread, or Python may have ended. So it only copies them into a queue.
 */
#include "client/python/core/core.h"

#include <unistd.h>

enum {
    MAX_EVENTS = 1024,
    MESSAGE_SIZE = 1024,
};

static const char capsule_name[] = "gpupool.events";

struct event {
    struct list link;
    gpupool_event_type type;
    gpupool_status status;
    uint64_t version;
    bool has_name;
    char name[GPUPOOL_MAX_NAME + 1], message[MESSAGE_SIZE];
};

struct event_queue {
    atomic_uint references; /* the capsule's, and each context's until it has disconnected */
    pid_t pid;              /* a forked child leaves the queue alone, since it cannot trust the lock */

    pthread_mutex_t lock; /* for the rest; nobody waits for anything while holding it */
    pthread_cond_t changed;
    struct list events;
    size_t count;
    uint64_t missed; /* since the last event was taken */
    bool closed;
};

/* With the lock held. */
static struct event *take_oldest(struct event_queue *queue)
{
    queue->count--;
    return list_pop(&queue->events, struct event, link);
}

/* A full queue loses its oldest event, since the newest tell how things stand now. */
static void add_event(const gpupool_event *told, void *arg)
{
    struct event *event = malloc(sizeof(*event)), *lost = NULL;
    struct event_queue *queue = arg;

    if (event) {
        *event = (struct event){
            .type = told->type, .status = told->status, .version = told->version, .has_name = told->name != NULL};
        snprintf(event->name, sizeof(event->name), "%s", told->name ? told->name : "");
        snprintf(event->message, sizeof(event->message), "%s", told->message);
    }
    pthread_mutex_lock(&queue->lock);
    if (!event || queue->closed) {
        lost = event;
    } else {
        list_append(&queue->events, &event->link);
        lost = ++queue->count > MAX_EVENTS ? take_oldest(queue) : NULL;
    }
    queue->missed += !event || lost;
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    free(lost);
}

void events_subscribe(struct event_queue *queue, gpupool_options *options)
{
    options->notify = add_event;
    options->notify_arg = queue;
    queue->references++;
}

void events_release(struct event_queue *queue)
{
    if (!queue || queue->pid != getpid() || --queue->references > 0)
        return;
    while (queue->count > 0)
        free(take_oldest(queue));
    free(queue);
}

int as_events(PyObject *object, struct event_queue **out)
{
    *out = PyCapsule_GetPointer(object, capsule_name);
    return *out != NULL;
}

static void delete_capsule(PyObject *capsule)
{
    events_release(PyCapsule_GetPointer(capsule, capsule_name));
}

static PyObject *core_events_new(PyObject *module, PyObject *unused)
{
    struct event_queue *queue = malloc(sizeof(*queue));

    (void)module, (void)unused;
    if (!queue)
        return PyErr_NoMemory();
    *queue = (struct event_queue){
        .references = 1, .pid = getpid(), .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    list_init(&queue->events);

    PyObject *capsule = PyCapsule_New(queue, capsule_name, delete_capsule);
    if (!capsule)
        free(queue);
    return capsule;
}

/* NULL once the queue is closed. */
static struct event *await_event(struct event_queue *queue, uint64_t *missed)
{
    pthread_mutex_lock(&queue->lock);
    while (!queue->closed && queue->count == 0)
        pthread_cond_wait(&queue->changed, &queue->lock);
    struct event *event = queue->closed ? NULL : take_oldest(queue);
    *missed = queue->missed;
    queue->missed = 0;
    pthread_mutex_unlock(&queue->lock);
    return event;
}

static PyObject *core_events_next(PyObject *module, PyObject *object)
{
    struct event_queue *queue;
    uint64_t missed = 0;

    (void)module;
    if (!as_events(object, &queue))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    struct event *event = queue->pid == getpid() ? await_event(queue, &missed) : NULL;
    PyEval_RestoreThread(thread);
    if (!event)
        return Py_NewRef(Py_None);

    PyObject *fields = Py_BuildValue("iiO&O&KK", (int)event->type, (int)event->status, text_from, event->message,
                                     text_from, event->has_name ? event->name : NULL,
                                     (unsigned long long)event->version, (unsigned long long)missed);
    free(event);
    return fields;
}

static PyObject *core_events_close(PyObject *module, PyObject *object)
{
    struct event_queue *queue;

    (void)module;
    if (!as_events(object, &queue))
        return NULL;
    if (queue->pid == getpid()) {
        pthread_mutex_lock(&queue->lock);
        queue->closed = true;
        pthread_cond_broadcast(&queue->changed);
        pthread_mutex_unlock(&queue->lock);
    }
    return Py_NewRef(Py_None);
}

PyMethodDef event_functions[] = {{"events_new", core_events_new, METH_NOARGS},
                                 {"events_next", core_events_next, METH_O},
                                 {"events_close", core_events_close, METH_O},
                                 {0}};
