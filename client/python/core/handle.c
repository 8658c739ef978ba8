#include "client/python/core/core.h"

#include <structmember.h>

PyTypeObject *handle_type;

struct handle *handle_new(enum handle_kind kind, struct handle *parent, void (*end)(struct handle *))
{
    /* Not from Python's heap, since a deferred handle is freed without the GIL. */
    struct handle *handle = malloc(sizeof(*handle));
    if (!handle)
        return (struct handle *)PyErr_NoMemory();

    *handle = (struct handle){.kind = kind,
                              .parent = (struct handle *)Py_XNewRef((PyObject *)parent),
                              .pool = parent ? parent->pool : NULL,
                              .end = end,
                              .device = GPUPOOL_HOST,
                              .channel = parent ? parent->channel : NO_CHANNEL,
                              .turnstile = PTHREAD_MUTEX_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .release_lock = PTHREAD_MUTEX_INITIALIZER};
    PyObject_Init(&handle->base, handle_type);
    return handle;
}

PyObject *handle_result(struct handle *handle, int failed)
{
    if (!failed)
        return &handle->base;
    Py_DECREF(&handle->base);
    return NULL;
}

void handle_uses_gpu(struct handle *handle)
{
    for (; handle && !handle->uses_gpu; handle = handle->parent)
        if (!atomic_exchange(&handle->uses_gpu, true) && handle->kind == HANDLE_CONTEXT &&
            !gpupool_is_forked(handle->pool))
            deferred_watch_context(handle);
}

void handle_locate(struct handle *handle, int device, size_t bytes)
{
    handle->device = device;
    handle->bytes = bytes;
    if (device != GPUPOOL_HOST)
        handle_uses_gpu(handle);
}

/* Never waits for a GPU. Says whether the object is gone. */
static bool try_to_end(struct handle *handle)
{
    /* A forked child has its own copy of a private mapping. All else is the parent's to end. */
    if (!handle->object || (gpupool_is_forked(handle->pool) && handle->kind != HANDLE_MAPPING))
        return true;
    if (handle->end_at_once && !handle->uses_gpu && handle->end_at_once(handle))
        return true;

    PyThreadState *thread = PyEval_SaveThread();
    if (handle->end_without_waiting)
        handle->end_without_waiting(handle);
    bool must_wait = handle->object && handle->uses_gpu;
    if (handle->object && !must_wait)
        handle->end(handle);
    PyEval_RestoreThread(thread);
    return !must_wait;
}

static void handle_dealloc(PyObject *self)
{
    struct handle *handle = (struct handle *)self;
    PyObject *parent = (PyObject *)handle->parent, *stream_owner = handle->stream_owner;

    if (handle->weak_references)
        PyObject_ClearWeakRefs(self);
    if (try_to_end(handle))
        free(handle);
    else
        deferred_add(handle);
    Py_XDECREF(stream_owner);
    Py_XDECREF(parent);
    Py_DECREF((PyObject *)handle_type);
}

/* A wait gives the lock up between its slices. The turnstile keeps it from taking it back ahead of another thread. */
void handle_lock(struct handle *handle)
{
    if (gpupool_is_forked(handle->pool))
        return;
    pthread_mutex_lock(&handle->turnstile);
    pthread_mutex_lock(&handle->lock);
    pthread_mutex_unlock(&handle->turnstile);
}

bool handle_try_lock(struct handle *handle)
{
    return !gpupool_is_forked(handle->pool) && pthread_mutex_trylock(&handle->lock) == 0;
}

void handle_unlock(struct handle *handle)
{
    if (!gpupool_is_forked(handle->pool))
        pthread_mutex_unlock(&handle->lock);
}

static int as_handle(PyObject *object, enum handle_kind kind, struct handle **out)
{
    if (!Py_IS_TYPE(object, handle_type) || ((struct handle *)object)->kind != kind) {
        PyErr_SetString(PyExc_TypeError, "not a handle of the right kind");
        return 0;
    }
    *out = (struct handle *)object;
    return 1;
}

int as_context(PyObject *object, struct handle **out)
{
    return as_handle(object, HANDLE_CONTEXT, out);
}

int as_bundle(PyObject *object, struct handle **out)
{
    return as_handle(object, HANDLE_BUNDLE, out);
}

int as_producer(PyObject *object, struct handle **out)
{
    return as_handle(object, HANDLE_PRODUCER, out);
}

int as_consumer(PyObject *object, struct handle **out)
{
    return as_handle(object, HANDLE_CONSUMER, out);
}

int as_cell(PyObject *object, struct handle **out)
{
    return as_handle(object, HANDLE_CELL, out);
}

int as_pointer(PyObject *object, void **out)
{
    *out = PyLong_AsVoidPtr(object);
    return !PyErr_Occurred();
}

int as_size(PyObject *object, size_t *out)
{
    *out = PyLong_AsSize_t(object);
    return !PyErr_Occurred();
}

static PyObject *get_forked(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(gpupool_is_forked(((struct handle *)self)->pool));
}

static PyObject *get_pointer(PyObject *self, void *unused)
{
    (void)unused;
    return PyLong_FromVoidPtr(((struct handle *)self)->object);
}

static PyObject *get_parent(PyObject *self, void *unused)
{
    struct handle *parent = ((struct handle *)self)->parent;

    (void)unused;
    return Py_NewRef(parent ? &parent->base : Py_None);
}

static PyObject *get_uses_gpu(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(((struct handle *)self)->uses_gpu);
}

static PyObject *get_has_slept(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(((struct handle *)self)->has_slept);
}

static PyGetSetDef properties[] = {{"forked", get_forked},   {"uses_gpu", get_uses_gpu}, {"has_slept", get_has_slept},
                                   {"pointer", get_pointer}, {"parent", get_parent},     {0}};

static PyMemberDef members[] = {{"__weaklistoffset__", T_PYSSIZET, offsetof(struct handle, weak_references), READONLY},
                                {"device", T_INT, offsetof(struct handle, device), READONLY},
                                {"n_receiving", T_INT, offsetof(struct handle, n_receiving), READONLY},
                                {"channel", T_PYSSIZET, offsetof(struct handle, channel), READONLY},
                                {0}};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, handle_dealloc}, {Py_tp_getset, properties}, {Py_tp_members, members}, {0}};

PyType_Spec handle_spec = {.name = "gpupool._core.Handle",
                           .basicsize = sizeof(struct handle),
                           .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                           .slots = slots};
