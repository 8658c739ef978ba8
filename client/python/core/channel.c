/*
 * Producers, consumers and their cells. A wait for a peer goes in slices, which costs a busy channel nothing. Between
 * slices, signal handlers run, and other threads may use or close the party.
 */
#include "client/python/core/core.h"

enum {
    SLICE_MS = 50
};

typedef int attempt_fn(struct handle *party, int timeout_ms, gpupool_cell *out);

/* The library's sentence speaks of the last slice. */
static void restate_timeout(int slice_ms, int timeout_ms)
{
    const char *said = gpupool_last_error();
    char slice[32], restated[1024];

    int length = snprintf(slice, sizeof(slice), " %d ms", slice_ms);
    const char *at = strstr(said, slice);
    if (!at)
        return;
    snprintf(restated, sizeof(restated), "%.*s %d ms%s", (int)(at - said), said, timeout_ms, at + length);
    gpupool_set_last_error(restated);
}

static int refuse_closed(void)
{
    gpupool_set_last_error("this end of the channel has been closed");
    return GPUPOOL_E_CLOSED;
}

static int attempt_locked(struct handle *party, attempt_fn *attempt, int timeout_ms, gpupool_cell *out)
{
    /* A receive asks the daemon about each new producer, and that has no timeout. */
    bool may_ask_daemon = party->kind == HANDLE_CONSUMER;
    PyThreadState *thread = may_ask_daemon ? blocking_begin(party->pool) : PyEval_SaveThread();

    handle_lock(party);
    int rc = party->closed ? refuse_closed() : attempt(party, timeout_ms, out);
    handle_unlock(party);
    if (may_ask_daemon)
        blocking_end(thread, &(int){GPUPOOL_OK});
    else
        PyEval_RestoreThread(thread);
    return rc;
}

/* Returns 0, or raises. */
static int wait_in_slices(struct handle *party, attempt_fn *attempt, int timeout_ms, gpupool_cell *out)
{
    uint64_t deadline = deadline_after(timeout_ms);

    for (int left_ms = timeout_ms;;) {
        bool is_last = left_ms >= 0 && left_ms <= SLICE_MS;
        int rc = attempt_locked(party, attempt, is_last ? left_ms : SLICE_MS, out);
        if (rc == 0)
            return 0;
        if (rc == GPUPOOL_E_TIMEOUT && is_last) {
            restate_timeout(left_ms, timeout_ms);
            raise_status(rc);
            return rc;
        }
        if (rc != GPUPOOL_E_TIMEOUT && rc != GPUPOOL_E_INTERRUPTED) {
            raise_status(rc);
            return rc;
        }
        if (PyErr_CheckSignals() < 0)
            return rc;
        left_ms = remaining_ms(deadline);
        left_ms += left_ms == 0; /* a poll would not say why it found nothing */
    }
}

static PyObject *take_cell(struct handle *party, attempt_fn *attempt, int timeout_ms, void (*end)(struct handle *))
{
    struct handle *handle = handle_new(HANDLE_CELL, party, end);
    if (!handle)
        return NULL;

    gpupool_cell *cell = malloc(sizeof(*cell));
    if (!cell || wait_in_slices(party, attempt, timeout_ms, cell) != 0) {
        Py_DECREF(&handle->base);
        free(cell);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    handle->object = cell;
    return Py_BuildValue("NNKiKKKy#", handle, PyLong_FromVoidPtr(cell->data), (unsigned long long)cell->size,
                         cell->device, (unsigned long long)cell->producer_id, (unsigned long long)cell->sequence,
                         (unsigned long long)cell->missed, cell->meta, (Py_ssize_t)sizeof(cell->meta));
}

/* Borrows the tuple's string. */
static int as_options(PyObject *tuple, gpupool_channel_options *out)
{
    int delivery = 0;

    *out = (gpupool_channel_options){.struct_size = sizeof(*out)};
    int parsed =
        PyArg_ParseTuple(tuple, "zIipIIpII", &out->group, &out->mode, &delivery, &out->pinned, &out->min_consumers,
                         &out->keep_consumers, &out->latest, &out->max_held, &out->min_producers);
    out->delivery = (gpupool_delivery)delivery;
    return parsed;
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
    struct handle *producer = handle_new(HANDLE_PRODUCER, context, end_producer);
    if (!producer)
        return NULL;
    BLOCKING(failed, context->pool,
             gpupool_producer_open(context->pool, name, device, size, (unsigned)cells, &options,
                                   (gpupool_producer **)&producer->object));
    return handle_result(producer, failed);
}

static int attempt_acquire(struct handle *producer, int timeout_ms, gpupool_cell *out)
{
    return gpupool_acquire(producer->object, timeout_ms, out);
}

/* Work that was queued on the cell must not write into its next use. */
static void end_unsent_cell(struct handle *handle)
{
    gpupool_cell *cell = handle->object;

    device_finish(handle->pool, cell->device);
    handle_lock(handle->parent);
    gpupool_discard(handle->parent->object, cell);
    handle_unlock(handle->parent);
    free(cell);
}

static PyObject *core_acquire(PyObject *module, PyObject *args)
{
    struct handle *producer;
    int timeout_ms;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&i", as_producer, &producer, &timeout_ms))
        return NULL;
    return take_cell(producer, attempt_acquire, timeout_ms, end_unsent_cell);
}

static int send_cell(struct handle *handle, gpupool_cell *cell, bool has_stream, gpupool_stream stream)
{
    struct handle *producer = handle->parent;

    int rc = has_stream ? 0 : device_finish(handle->pool, cell->device);
    if (rc != 0)
        return rc;
    handle_lock(producer);
    rc = has_stream ? gpupool_send_async(producer->object, cell, stream) : gpupool_send(producer->object, cell);
    handle_unlock(producer);
    return rc;
}

static PyObject *core_send(PyObject *module, PyObject *args)
{
    gpupool_stream stream;
    struct handle *handle;
    Py_ssize_t meta_size;
    const char *meta;
    int has_stream;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&y#pO&", as_cell, &handle, as_size, &size, &meta, &meta_size, &has_stream,
                          as_pointer, &stream))
        return NULL;
    gpupool_cell *cell = handle->object;
    if (!cell || handle->parent->kind != HANDLE_PRODUCER || meta_size > GPUPOOL_CELL_META_SIZE)
        return PyErr_Format(PyExc_ValueError, "this cell cannot be sent");
    cell->size = size;
    memcpy(cell->meta, meta, (size_t)meta_size);

    handle->object = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = send_cell(handle, cell, has_stream, stream);
    PyEval_RestoreThread(thread);
    if (rc != 0) {
        handle->object = cell;
        return raise_status(rc);
    }
    PyObject *sequence = PyLong_FromUnsignedLongLong(cell->sequence);
    free(cell);
    return sequence;
}

static int attempt_finish(struct handle *producer, int timeout_ms, gpupool_cell *unused)
{
    (void)unused;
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
    struct handle *consumer = handle_new(HANDLE_CONSUMER, context, end_consumer);
    if (!consumer)
        return NULL;
    consumer->stream_owner = Py_IsNone(stream_owner) ? NULL : Py_NewRef(stream_owner);
    consumer->stream = stream;
    BLOCKING(failed, context->pool,
             gpupool_consumer_open(context->pool, name, &options, (gpupool_consumer **)&consumer->object));
    return handle_result(consumer, failed);
}

static int attempt_receive(struct handle *consumer, int timeout_ms, gpupool_cell *out)
{
    return gpupool_receive(consumer->object, timeout_ms, out);
}

/* Nobody can be told of a failure here, so a stream that refuses falls back on waiting. */
static void end_received_cell(struct handle *handle)
{
    struct handle *consumer = handle->parent;
    gpupool_cell *cell = handle->object;

    pthread_mutex_lock(&consumer->release_lock);
    if (!consumer->stream_owner || gpupool_release_async(consumer->object, cell, consumer->stream) != GPUPOOL_OK) {
        device_finish(handle->pool, cell->device);
        gpupool_release(consumer->object, cell);
    }
    pthread_mutex_unlock(&consumer->release_lock);
    free(cell);
}

static PyObject *core_receive(PyObject *module, PyObject *args)
{
    struct handle *consumer;
    int timeout_ms;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&i", as_consumer, &consumer, &timeout_ms))
        return NULL;
    return take_cell(consumer, attempt_receive, timeout_ms, end_received_cell);
}

static PyObject *core_consumer_fd(PyObject *module, PyObject *object)
{
    struct handle *consumer;
    int fd;

    (void)module;
    if (!as_consumer(object, &consumer))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    handle_lock(consumer);
    int rc = gpupool_consumer_fd(consumer->object, &fd);
    handle_unlock(consumer);
    PyEval_RestoreThread(thread);
    return rc != 0 ? raise_status(rc) : PyLong_FromLong(fd);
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

PyMethodDef channel_functions[] = {{"producer_open", core_producer_open, METH_VARARGS},
                                   {"acquire", core_acquire, METH_VARARGS},
                                   {"send", core_send, METH_VARARGS},
                                   {"producer_finish", core_producer_finish, METH_VARARGS},
                                   {"producer_stop", core_producer_stop, METH_O},
                                   {"consumer_open", core_consumer_open, METH_VARARGS},
                                   {"receive", core_receive, METH_VARARGS},
                                   {"consumer_fd", core_consumer_fd, METH_O},
                                   {"consumer_stop", core_consumer_stop, METH_O},
                                   {0}};
