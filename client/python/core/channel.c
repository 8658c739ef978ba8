/* Producers and consumers: all but what they do for each cell. */
#include "client/python/core/channel.h"

/* Borrows the tuple's string. */
static int as_options(PyObject *tuple, gpupool_channel_options *out)
{
    int delivery = 0;

    *out = (gpupool_channel_options){.struct_size = sizeof(*out)};
    int parsed =
        PyArg_ParseTuple(tuple, "zIipiIIpII", &out->group, &out->mode, &delivery, &out->pinned, &out->spin_us,
                         &out->min_consumers, &out->keep_consumers, &out->latest, &out->max_held, &out->min_producers);
    out->delivery = (gpupool_delivery)delivery;
    return parsed;
}

/* Returns NULL with an exception. Page-locking host cells counts as using a GPU, since undoing it waits for one. */
static struct handle *party_new(enum handle_kind kind, struct handle *context, const char *name, bool pinned,
                                void (*end)(struct handle *))
{
    PyObject *text = PyBytes_FromString(name);
    struct handle *party = text ? handle_new(kind, context, end) : NULL;

    if (party)
        party->channel = PyObject_Hash(text);
    if (party && pinned)
        handle_uses_gpu(party);
    Py_XDECREF(text);
    return party;
}

/* ---- Producers ---- */

static void end_producer(struct handle *handle)
{
    gpupool_producer_close(handle->object);
}

static PyObject *core_producer_open(PyObject *module, PyObject *args)
{
    gpupool_channel_options options;
    struct handle *context;
    int device, cells, failed;
    const char *name;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&siO&iO&", as_context, &context, &name, &device, as_size, &size, &cells, as_options,
                          &options))
        return NULL;
    if (deferred_before_request(context, options.pinned && device == GPUPOOL_HOST ? ANY_DEVICE : device) < 0)
        return NULL;
    struct handle *producer = party_new(HANDLE_PRODUCER, context, name, options.pinned, end_producer);
    if (!producer)
        return NULL;
    handle_locate(producer, device, size * (size_t)cells);
    BLOCKING(failed, context->pool,
             gpupool_producer_open(context->pool, name, device, size, (unsigned)cells, &options,
                                   (gpupool_producer **)&producer->object));
    return handle_result(producer, failed);
}

static int attempt_finish(struct handle *producer, int timeout_ms, uint32_t flags, void *unused)
{
    (void)unused;
    gpupool_producer_set_waits(producer->object, flags);
    return gpupool_producer_finish(producer->object, timeout_ms);
}

static PyObject *core_producer_finish(PyObject *module, PyObject *args)
{
    struct handle *producer;
    int timeout_ms;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&i", as_producer, &producer, &timeout_ms))
        return NULL;
    return none_unless(wait_in_slices(producer, attempt_finish, timeout_ms, NULL));
}

static int abort_locked(struct handle *producer, const char *reason)
{
    handle_lock(producer);
    int rc = gpupool_producer_abort(producer->object, reason);
    handle_unlock(producer);
    return rc;
}

static PyObject *core_producer_abort(PyObject *module, PyObject *args)
{
    struct handle *producer;
    const char *reason;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&y", as_producer, &producer, &reason))
        return NULL;
    BLOCKING(failed, producer->pool, abort_locked(producer, reason));
    return none_unless(failed);
}

static int attempt_drain(struct handle *producer, int timeout_ms, uint32_t flags, void *unused)
{
    (void)unused;
    gpupool_producer_set_waits(producer->object, flags);
    return gpupool_producer_drain(producer->object, timeout_ms);
}

static PyObject *core_producer_drain(PyObject *module, PyObject *args)
{
    struct handle *producer;
    int timeout_ms;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&i", as_producer, &producer, &timeout_ms))
        return NULL;
    return none_unless(wait_in_slices(producer, attempt_drain, timeout_ms, NULL));
}

/* The numbers are copied under the lock, since another thread's acquire may move them. */
static PyObject *core_producer_dropped(PyObject *module, PyObject *object)
{
    const uint64_t *sequences;
    struct handle *producer;
    size_t count = 0;

    (void)module;
    if (!as_producer(object, &producer))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    handle_lock(producer);
    int rc = gpupool_producer_dropped(producer->object, &sequences, &count);
    size_t size = count * sizeof(*sequences);
    char *copy = malloc(size + 1);
    if (copy && size > 0)
        memcpy(copy, sequences, size);
    handle_unlock(producer);
    PyEval_RestoreThread(thread);

    PyObject *result = rc != 0 ? raise_status(rc)
                       : copy  ? PyBytes_FromStringAndSize(copy, (Py_ssize_t)size)
                               : PyErr_NoMemory();
    free(copy);
    return result;
}

static PyObject *core_producer_stop(PyObject *module, PyObject *object)
{
    struct handle *producer;

    (void)module;
    if (!as_producer(object, &producer))
        return NULL;
    producer->closed = true;
    return Py_NewRef(Py_None);
}

/* ---- Consumers ---- */

static void end_consumer(struct handle *handle)
{
    gpupool_consumer_close(handle->object);
}

/* A consumer that waits to be closed must not hold its producers back. It may have mapped GPU cells without a receive.
 */
static void abandon_consumer(struct handle *handle)
{
    pthread_mutex_lock(&handle->release_lock);
    bool has_used_gpu = gpupool_consumer_abandon(handle->object);
    pthread_mutex_unlock(&handle->release_lock);
    if (has_used_gpu)
        handle_uses_gpu(handle);
}

static PyObject *core_consumer_open(PyObject *module, PyObject *args)
{
    gpupool_channel_options options;
    struct handle *context;
    PyObject *stream_owner;
    gpupool_stream stream;
    const char *name;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&sO&OO&", as_context, &context, &name, as_options, &options, &stream_owner,
                          as_pointer, &stream))
        return NULL;
    if (deferred_before_request(context, ANY_DEVICE) < 0)
        return NULL;
    struct handle *consumer = party_new(HANDLE_CONSUMER, context, name, options.pinned, end_consumer);
    if (!consumer)
        return NULL;
    consumer->end_without_waiting = abandon_consumer;
    consumer->stream_owner = Py_IsNone(stream_owner) ? NULL : Py_NewRef(stream_owner);
    consumer->stream = stream;
    BLOCKING(failed, context->pool,
             gpupool_consumer_open(context->pool, name, &options, (gpupool_consumer **)&consumer->object));
    return handle_result(consumer, failed);
}

static PyObject *core_consumer_done(PyObject *module, PyObject *object)
{
    struct handle *consumer;

    (void)module;
    if (!as_consumer(object, &consumer))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    handle_lock(consumer);
    gpupool_consumer_done(consumer->object); /* it fails only in a forked child, which has nothing to say */
    handle_unlock(consumer);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

/* The part that matters, letting the producers go on, cannot fail; the daemon may be away. */
static PyObject *core_consumer_stop(PyObject *module, PyObject *object)
{
    struct handle *consumer;

    (void)module;
    if (!as_consumer(object, &consumer))
        return NULL;
    if (gpupool_is_forked(consumer->pool) || atomic_exchange(&consumer->closed, true))
        return Py_NewRef(Py_None);

    PyThreadState *thread = blocking_begin(consumer->pool);
    handle_lock(consumer);
    pthread_mutex_lock(&consumer->release_lock);
    gpupool_consumer_stop(consumer->object);
    pthread_mutex_unlock(&consumer->release_lock);
    handle_unlock(consumer);
    blocking_end(thread, &(int){GPUPOOL_OK});
    return Py_NewRef(Py_None);
}

/* ---- Both ---- */

static PyObject *core_party_fd(PyObject *module, PyObject *object)
{
    bool is_producer = Py_IS_TYPE(object, handle_type) && ((struct handle *)object)->kind == HANDLE_PRODUCER;
    struct handle *party;
    int fd;

    (void)module;
    if (!(is_producer ? as_producer : as_consumer)(object, &party))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    handle_lock(party);
    int rc = is_producer ? gpupool_producer_fd(party->object, &fd) : gpupool_consumer_fd(party->object, &fd);
    handle_unlock(party);
    PyEval_RestoreThread(thread);
    return rc != 0 ? raise_status(rc) : PyLong_FromLong(fd);
}

PyMethodDef channel_functions[] = {{"producer_open", core_producer_open, METH_VARARGS},
                                   {"producer_finish", core_producer_finish, METH_VARARGS},
                                   {"producer_abort", core_producer_abort, METH_VARARGS},
                                   {"producer_drain", core_producer_drain, METH_VARARGS},
                                   {"producer_dropped", core_producer_dropped, METH_O},
                                   {"producer_stop", core_producer_stop, METH_O},
                                   {"consumer_open", core_consumer_open, METH_VARARGS},
                                   {"consumer_done", core_consumer_done, METH_O},
                                   {"consumer_stop", core_consumer_stop, METH_O},
                                   {"party_fd", core_party_fd, METH_O},
                                   {0}};
