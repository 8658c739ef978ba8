/* The path that every cell takes: acquiring, sending and receiving, and the part of gpupool.Cell that those need. */
#include "client/python/core/channel.h"

#include <structmember.h>

PyTypeObject *cell_type;

gpupool_cell *cell_check_open(const struct handle *handle)
{
    if (handle && handle->object)
        return handle->object;
    gpupool_set_last_error("this cell is closed");
    raise_status(GPUPOOL_E_CLOSED);
    return NULL;
}

/* A job refers to its task, whose frame may refer to the cell. */
static int cell_traverse(PyObject *self, visitproc visit, void *arg)
{
    struct cell *cell = (struct cell *)self;

    Py_VISIT(Py_TYPE(self));
    Py_VISIT(cell->meta);
    Py_VISIT(cell->job);
    return 0;
}

static void cell_dealloc(PyObject *self)
{
    struct cell *cell = (struct cell *)self;

    PyObject_GC_UnTrack(self);
    /* The handle goes first: its job is to learn of that. */
    Py_CLEAR(cell->array.held);
    Py_CLEAR(cell->array.kept);
    Py_XDECREF(cell->meta);
    Py_XDECREF(cell->entries);
    Py_XDECREF(cell->job);
    array_dealloc(self);
}

/* ---- Taking a cell from the library ---- */

/* All that can fail for want of memory comes before the wait, where it also adds nothing to the cell's latency. */
static struct cell *take_cell(PyTypeObject *type, struct handle *party, attempt_fn *attempt, int timeout_ms,
                              int *status)
{
    struct cell *cell = (struct cell *)PyType_GenericAlloc(type, 0);
    struct handle *handle = cell ? handle_new(HANDLE_CELL, party, NULL) : NULL;
    gpupool_cell *taken = handle ? malloc(sizeof(*taken)) : NULL;

    if (!taken || (*status = wait_after_glance(party, attempt, timeout_ms, taken)) != 0) {
        Py_XDECREF((PyObject *)handle);
        Py_XDECREF((PyObject *)cell);
        free(taken);
        return PyErr_Occurred() ? NULL : (struct cell *)PyErr_NoMemory();
    }
    handle->object = taken;
    handle_locate(handle, taken->device, taken->capacity);
    party->device = taken->device;

    cell->array.held = &handle->base;
    cell->array.address = (uintptr_t)taken->data;
    cell->array.device = taken->device;
    cell->producer_id = taken->producer_id;
    cell->sequence = taken->sequence;
    cell->missed = taken->missed;
    cell->deliveries = taken->deliveries;
    return cell;
}

static PyObject *cell_result(struct cell *cell, int failed)
{
    if (!failed)
        return &cell->array.base;
    Py_DECREF(&cell->array.base);
    return NULL;
}

static int set_absent(struct cell *cell)
{
    cell->array.is_absent = true;
    cell->array.dtype = Py_XNewRef(dtype_by_code(GPUPOOL_DTYPE_U8));
    cell->array.shape = shape_new((uint64_t[]){0}, 1);
    return cell->array.dtype && cell->array.shape ? 0 : -1;
}

/* ---- Acquiring ---- */

static int attempt_acquire(struct handle *producer, int timeout_ms, uint32_t flags, void *out)
{
    gpupool_producer_set_waits(producer->object, flags);
    return gpupool_acquire(producer->object, timeout_ms, out);
}

PyObject *cell_acquire(PyTypeObject *type, struct handle *producer, int timeout_ms, PyObject *dtype, PyObject *shape)
{
    uint64_t extents[GPUPOOL_MAX_DIMS];

    int ndim = Py_IsNone(shape) ? 0 : shape_read(shape, extents);
    long code = ndim < 0 ? -1 : dtype_number(dtype, DTYPE_CODE);
    struct cell *cell = code < 0 ? NULL : take_cell(type, producer, attempt_acquire, timeout_ms, &(int){0});
    if (!cell)
        return NULL;

    struct handle *handle = array_handle(&cell->array);
    gpupool_cell *taken = handle->object;
    cell_discard_at_end(handle);
    if (Py_IsNone(shape)) {
        taken->size = 0;
        return cell_result(cell, set_absent(cell));
    }
    cell->array.dtype = Py_NewRef(dtype);
    cell->array.shape = Py_NewRef(shape);
    int rc = gpupool_cell_set_array(taken, (gpupool_dtype)code, (unsigned)ndim, extents);
    if (rc != 0)
        raise_status(rc);
    return cell_result(cell, rc);
}

/* ---- Receiving ---- */

static int attempt_receive(struct handle *consumer, int timeout_ms, uint32_t flags, void *out)
{
    gpupool_consumer_set_waits(consumer->object, flags);
    return gpupool_receive(consumer->object, timeout_ms, out);
}

/* Most streams keep one shape, so the last tuple is used again. */
static PyObject *shape_of(const gpupool_field *own)
{
    static uint64_t last_extents[GPUPOOL_MAX_DIMS];
    static unsigned last_ndim;
    static PyObject *last;

    if (last && own->ndim == last_ndim && memcmp(own->shape, last_extents, last_ndim * sizeof(uint64_t)) == 0)
        return Py_NewRef(last);
    PyObject *shape = shape_new(own->shape, own->ndim), *old = last;
    last = Py_XNewRef(shape);
    last_ndim = own->ndim;
    memcpy(last_extents, own->shape, sizeof(last_extents));
    Py_XDECREF(old);
    return shape;
}

/* Returns 0, or -1 with an exception. */
static int read_description(struct cell *cell, const gpupool_cell *taken)
{
    gpupool_field own;
    const void *meta;
    size_t meta_size;

    int rc = gpupool_cell_get_meta(taken, &meta, &meta_size);
    if (rc != 0) {
        raise_status(rc);
        return -1;
    }
    if (meta_size > 0 && !(cell->meta = PyBytes_FromStringAndSize(meta, (Py_ssize_t)meta_size)))
        return -1;
    if (record_read(taken, &own, &cell->entries) < 0)
        return -1;
    if (!own.name)
        return set_absent(cell);
    cell->array.dtype = Py_XNewRef(dtype_by_code(own.dtype));
    cell->array.shape = cell->array.dtype ? shape_of(&own) : NULL;
    return cell->array.shape ? 0 : -1;
}

PyObject *cell_receive(PyTypeObject *type, struct handle *consumer, int timeout_ms, int *status)
{
    struct cell *cell = take_cell(type, consumer, attempt_receive, timeout_ms, status);
    if (!cell)
        return NULL;

    struct handle *handle = array_handle(&cell->array);
    cell_set_failed(handle, cell->deliveries > 0);
    cell->array.readonly = true;
    return cell_result(cell, read_description(cell, handle->object));
}

/* ---- Sending and discarding ---- */

/* The length of an array counts its elements, not its bytes. */
static PyObject *bytes_of_meta(PyObject *meta)
{
    if (!PyObject_CheckBuffer(meta)) {
        PyObject *name = PyType_GetName(Py_TYPE(meta));
        if (name)
            PyErr_Format(PyExc_TypeError, "a cell's meta must be bytes, not %U", name);
        Py_XDECREF(name);
        return NULL;
    }
    return PyBytes_FromObject(meta);
}

/* A cell with no array of its own still needs the header that says how long its meta is. */
static int write_meta(struct cell *cell, struct handle *handle)
{
    if (!cell->meta && !cell->array.is_absent)
        return 0;
    PyObject *bytes = cell->meta ? bytes_of_meta(cell->meta) : PyBytes_FromString("");
    gpupool_cell *open = bytes ? cell_check_open(handle) : NULL;
    int rc = open ? 0 : -1;
    if (rc == 0 && (rc = gpupool_cell_set_meta(open, PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes))) != 0)
        raise_status(rc);
    Py_XDECREF(bytes);
    return rc;
}

/* How a producer's cell leaves the program's hands. */
struct parting {
    enum {
        SEND,
        SEND_BEHIND_STREAM,
        DISCARD
    } how;
    gpupool_stream stream;
};

static int call_library(gpupool_producer *producer, gpupool_cell *open, struct parting parting)
{
    if (parting.how == SEND_BEHIND_STREAM)
        return gpupool_send_async(producer, open, parting.stream);
    return parting.how == SEND ? gpupool_send(producer, open) : gpupool_discard(producer, open);
}

static int call_locked(struct handle *producer, gpupool_cell *open, struct parting parting)
{
    if (parting.stream)
        handle_uses_gpu(producer);
    PyThreadState *thread = !producer->uses_gpu && handle_try_lock(producer) ? NULL : PyEval_SaveThread();
    if (thread)
        handle_lock(producer);
    int rc = call_library(producer->object, open, parting);
    handle_unlock(producer);
    if (thread)
        PyEval_RestoreThread(thread);
    return rc;
}

/* Views may outlive this, and then keep the producer's memory mapped, but not the cell. */
static int part_with(struct cell *cell, struct handle *handle, struct parting parting)
{
    if ((parting.how != DISCARD && write_meta(cell, handle) != 0) || deferred_before_using(handle->parent) < 0)
        return -1;
    if (parting.how != SEND_BEHIND_STREAM && handle->uses_gpu && device_await(handle->pool, handle->device) < 0)
        return -1;
    gpupool_cell *open = cell_check_open(handle);
    if (!open)
        return -1;

    handle->object = NULL;
    int rc = call_locked(handle->parent, open, parting);
    if (rc != 0) {
        handle->object = open;
        raise_status(rc);
        return -1;
    }
    cell->sequence = open->sequence;
    free(open);
    Py_CLEAR(cell->array.held);
    return 0;
}

static PyObject *cell_part(struct cell *cell, struct parting parting)
{
    struct handle *handle = array_handle(&cell->array);

    if (!cell_check_open(handle))
        return NULL;
    if (handle->parent->kind != HANDLE_PRODUCER)
        return PyErr_Format(PyExc_ValueError, "this cell was not acquired");
    Py_INCREF(&handle->base);
    int failed = part_with(cell, handle, parting);
    Py_DECREF(&handle->base);
    return none_unless(failed);
}

static PyObject *cell_send(PyObject *self, PyObject *stream)
{
    struct parting parting = {.how = Py_IsNone(stream) ? SEND : SEND_BEHIND_STREAM};

    if (parting.how == SEND_BEHIND_STREAM && !as_pointer(stream, &parting.stream))
        return NULL;
    return cell_part((struct cell *)self, parting);
}

static PyObject *cell_discard(PyObject *self, PyObject *unused)
{
    (void)unused;
    return cell_part((struct cell *)self, (struct parting){.how = DISCARD});
}

/* ---- The `with` block ---- */

static PyObject *cell_enter(PyObject *self, PyObject *unused)
{
    (void)unused;
    return Py_NewRef(self);
}

/* The exception of the send stays, unless closing raises one of its own. */
static PyObject *close_after_failure(PyObject *self)
{
    PyObject *kind, *value, *traceback;

    PyErr_Fetch(&kind, &value, &traceback);
    PyObject *result = PyObject_CallMethod(self, "close", NULL);
    Py_XDECREF(result);
    restore_exception_if(result != NULL, kind, value, traceback);
    return NULL;
}

static PyObject *cell_exit(PyObject *self, PyObject *const *args, Py_ssize_t n_args)
{
    struct cell *cell = (struct cell *)self;
    struct handle *handle = array_handle(&cell->array);
    bool has_raised = n_args > 0 && !Py_IsNone(args[0]);

    if (handle && !cell->array.readonly && !has_raised) {
        PyObject *result = cell_part(cell, (struct parting){.how = SEND});
        return result ? result : close_after_failure(self);
    }
    /* Where the context has never used a GPU, closing leaves nothing to wait for. */
    if (cell->job || (handle && handle->parent->parent->uses_gpu))
        return PyObject_CallMethod(self, "_end_block", "O", has_raised ? Py_True : Py_False);
    Py_CLEAR(cell->array.held);
    return Py_NewRef(Py_None);
}

/* ---- The type ---- */

static PyObject *get_meta(PyObject *self, void *unused)
{
    struct cell *cell = (struct cell *)self;

    (void)unused;
    return cell->meta ? Py_NewRef(cell->meta) : PyBytes_FromString("");
}

/* An empty one saves the send some work, unless it replaces one that a failed send may have written. */
static int set_meta(PyObject *self, PyObject *meta, void *unused)
{
    struct cell *cell = (struct cell *)self;
    PyObject *old = cell->meta;

    (void)unused;
    if (!old && (!meta || (PyBytes_CheckExact(meta) && PyBytes_Size(meta) == 0)))
        return 0;
    cell->meta = meta ? Py_NewRef(meta) : PyBytes_FromString("");
    Py_XDECREF(old);
    return 0;
}

static PyMethodDef methods[] = {{"_send", cell_send, METH_O},
                                {"_discard", cell_discard, METH_NOARGS},
                                {"_add_array", FAST_FUNCTION(record_add_array)},
                                {"_set_value", FAST_FUNCTION(record_set_value)},
                                {"__enter__", cell_enter, METH_NOARGS},
                                {"__exit__", FAST_FUNCTION(cell_exit)},
                                {0}};

static PyGetSetDef properties[] = {
    {"_entries", record_get_entries},
    {"meta", get_meta, set_meta, "Up to 120 bytes of the producer's. Of a cell that nobody described, all 256."},
    {0}};

static PyMemberDef members[] = {
    {"producer_id", T_ULONGLONG, offsetof(struct cell, producer_id), 0, "New each time a producer joins."},
    {"sequence", T_ULONGLONG, offsetof(struct cell, sequence), 0, "Counts its producer's sends from 0."},
    {"missed", T_ULONGLONG, offsetof(struct cell, missed), 0,
     "How many of its producer's cells a `latest` consumer skipped to get to this one."},
    {"deliveries", T_ULONGLONG, offsetof(struct cell, deliveries), 0,
     "In a queue, how often it has been received, this time included; else 0."},
    {"_job", T_OBJECT, offsetof(struct cell, job)},
    {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, cell_dealloc},
                              {Py_tp_methods, methods},
                              {Py_mp_subscript, record_subscript},
                              {Py_tp_getset, properties},
                              {Py_tp_members, members},
                              {Py_tp_traverse, cell_traverse},
                              {0}};

PyType_Spec cell_spec = {.name = "gpupool._core.Cell",
                         .basicsize = sizeof(struct cell),
                         .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                         .slots = slots};
