/*
 * gpupool._core: the client library's calls, one for one, on handles that Python counts. Shapes, types and all that a
 * user sees are in the Python package. _core.pyi lists the functions.
 */
#pragma once

#define Py_LIMITED_API 0x030B0000 /* the first to have the buffer protocol */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <gpupool/binding.h>
#include <gpupool/gpupool.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/list.h"

/* ---- Handles ---- */

enum handle_kind {
    HANDLE_CONTEXT,
    HANDLE_ALLOCATION,
    HANDLE_BUNDLE,
    HANDLE_MAPPING, /* a private one, of the host bundle that is its parent */
    HANDLE_COPY,    /* keeps the bytes of the bundle that is its parent in place */
    HANDLE_PRODUCER,
    HANDLE_CONSUMER,
    HANDLE_CELL,
};

/*
 * Owns one object of the library, and ends it when the last reference goes: there is no other way to end it. Views hold
 * the handle of their memory, and a handle holds its parent, so nothing is unmapped under a view or during a call.
 * If it has used a GPU, the end is put off to a later call: see deferred.c.
 */
struct handle {
    PyObject base;
    PyObject *weak_references;
    enum handle_kind kind;
    struct handle *parent;
    gpupool *pool;
    void *object;                   /* NULL until made, and once a cell is sent */
    void (*end)(struct handle *it); /* runs without the GIL, and not in a forked child */

    /* Optional. The finaliser runs it first, in the same way, to do what needs no wait. It may end and clear `object`.
     */
    void (*end_without_waiting)(struct handle *it);

    /* Optional, for one that has used no GPU: ends it with the GIL and returns true, unless that would have to wait. */
    bool (*end_at_once)(struct handle *it);

    atomic_bool uses_gpu; /* this or one of its children ever has; see handle_uses_gpu() */
    int device;           /* of its memory; a consumer's is that of its latest cell */
    size_t bytes;         /* of that memory */
    Py_hash_t channel;    /* the hash of the name, for a producer, a consumer or a cell; else NO_CHANNEL */

    atomic_bool has_slept; /* a bundle's: its sleeps need no request to the daemon any more */

    /* For deferred.c. */
    struct list deferred_link, context_link;
    pthread_t dropped_by;
    uint64_t moment;       /* when it was dropped; before that, when a copy began */
    atomic_bool has_freed; /* a context's: it may have deferred frees of GPU memory */

    struct event_queue *events; /* a context's; may be NULL */

    pthread_mutex_t turnstile, lock; /* see handle_lock() */
    pthread_mutex_t release_lock;    /* a consumer's: no release may run during a stop */
    atomic_bool closed;              /* a producer's or consumer's: ends the waits of other threads */
    int n_receiving;                 /* a consumer's: the calls that are in progress; under the GIL */
    PyObject *stream_owner;          /* a consumer's: keeps `stream` alive; NULL to wait for every stream */
    gpupool_stream stream;
};

enum {
    NO_CHANNEL = -1, /* Python gives no object this hash */
    ANY_DEVICE = -2,
};

extern PyTypeObject *handle_type;
extern PyType_Spec handle_spec;

/* `parent` is NULL for a context. */
struct handle *handle_new(enum handle_kind kind, struct handle *parent, void (*end)(struct handle *));

/* Passes the handle on if the call that made its object returned 0; else drops it, and gives NULL. */
PyObject *handle_result(struct handle *handle, int failed);

/* Marks the handle and its parents. */
void handle_uses_gpu(struct handle *handle);

/* Notes where the handle's memory is, and marks it if that is a GPU. */
void handle_locate(struct handle *handle, int device, size_t bytes);

/* For calls that need the object to themselves. Not with the GIL. Does nothing in a forked child. */
void handle_lock(struct handle *handle);
void handle_unlock(struct handle *handle);

/* May be called with the GIL. False in a forked child. */
bool handle_try_lock(struct handle *handle);

/* Converters for "O&". */
int as_context(PyObject *object, struct handle **out);
int as_bundle(PyObject *object, struct handle **out);
int as_producer(PyObject *object, struct handle **out);
int as_consumer(PyObject *object, struct handle **out);
int as_cell(PyObject *object, struct handle **out);
int as_pointer(PyObject *object, void **out);
int as_size(PyObject *object, size_t *out);

/* ---- Ends that are put off ---- */

/* Once, when the module is loaded. Returns 0, or -1 with an exception. */
int deferred_start(void);

/* Takes a finalised handle, and frees it once it has been ended. */
void deferred_add(struct handle *handle);

/* Once for each context, when it first uses a GPU. */
void deferred_watch_context(struct handle *context);

/* Ends every deferred handle. Not with the GIL, and not during a capture. Fails only if a slice ends: see BLOCKING. */
int deferred_end_all(void);

/* The same, and has every context complete its deferred frees if they are due. One may hold what another needs. */
int deferred_make_room(void);

/* The rest need the GIL, and return -1 with an exception. They put the work off again if they know of a capture. */

/* For a call on a channel. */
int deferred_before_using(const struct handle *handle);

/* For a call that asks for memory on `device`, or on ANY_DEVICE if it cannot tell yet. Returns 1 if it met a capture.
 */
int deferred_before_request(struct handle *context, int device);

/*
 * The same, for a call that asks for a bundle's room on a GPU. Unlike an allocation, it does not complete the deferred
 * frees when it finds no room, and would wait for them for good. So this completes them, due or not.
 */
int deferred_before_load(struct handle *context, int device);

/* ---- Calls that wait ---- */

/* Raises the exception for a status, with this thread's sentence. Returns NULL. */
PyObject *raise_status(int status);

/* What is left of a timeout, for the next attempt. */
int remaining_ms(uint64_t deadline);

/* Lets go of the GIL. On the main thread, SIGINT and SIGTERM also interrupt the context until blocking_end(). */
PyThreadState *blocking_begin(gpupool *pool);

/* Takes the GIL. Returns whether to try again, after an interrupt that raised nothing; else *status is 0 or raised. */
bool blocking_end(PyThreadState *thread, int *status);

bool is_main_thread(void);

/* A call of the library that may wait for the GPU, and is repeated after a long wait. See gpu_wait.c. */
struct gpu_wait {
    gpupool *pool;       /* to interrupt, as in blocking_begin(); NULL if the call waits for no daemon */
    bool only_if_brief;  /* if the work outlasts a slice, the call is left undone, and that is no error */
    bool cannot_restart; /* any other interrupt is an error, even if no handler raises */
    gpupool_mark *mark;
    PyThreadState *thread;
};

/* As blocking_begin() and blocking_end(). */
void gpu_wait_begin(struct gpu_wait *wait);
bool gpu_wait_end(struct gpu_wait *wait, int *status);

/* Whether a signal has ended a wait for the GPU after `moment`. */
bool gpu_wait_given_up_since(uint64_t moment);

/* Whether one has ended this thread's last wait for the GPU. */
bool gpu_wait_was_given_up(void);

/* Evaluates a call of the library without the GIL. Afterwards `failed` is 0, or an exception is set. */
#define BLOCKING(failed, context, call) BLOCKING_WITH(failed, call, .pool = (context))
#define BLOCKING_WITH(failed, call, ...)                                                                               \
    for (struct gpu_wait wait_ = {__VA_ARGS__};                                                                        \
         gpu_wait_begin(&wait_), (failed) = (int)(call), gpu_wait_end(&wait_, &(failed));)                             \
    continue

static inline PyObject *none_unless(int failed)
{
    return failed ? NULL : Py_NewRef(Py_None);
}

/* Text from the daemon or from other programs need not be UTF-8. NULL gives None. A converter for Py_BuildValue. */
PyObject *text_from(const char *text);

/* A list of what `convert` makes of each item of a C array. */
PyObject *list_of(const void *items, size_t count, size_t item_size, PyObject *(*convert)(const void *));

/*
 * For memory on a GPU, waits for all of this process's GPU work. Call it with the GIL, which it lets go of meanwhile.
 * Returns 0, or -1 with an exception, which may be a signal handler's.
 */
int device_await(gpupool *pool, int device);

/* Not with the GIL. A stream that the driver does not know is not being captured. */
bool stream_is_capturing(int device, gpupool_stream stream);

/* Makes a call that takes a context and a name, for Python's arguments. Dropped handles are ended first. */
PyObject *call_by_name(PyObject *args, gpupool_status (*call)(gpupool *, const char *));

/* ---- Events ---- */

int as_events(PyObject *object, struct event_queue **out);

/* Has a context with these options fill the queue. Release that once it has disconnected; NULL is accepted. */
void events_subscribe(struct event_queue *queue, gpupool_options *options);
void events_release(struct event_queue *queue);

extern PyMethodDef event_functions[], channel_list_functions[];

/* ---- The module's parts ---- */

extern PyMethodDef blocking_functions[], context_functions[], memory_functions[], bundle_functions[],
    mapping_functions[], channel_functions[], export_functions[], hook_functions[], deferred_functions[],
    residence_functions[], modules_functions[];
