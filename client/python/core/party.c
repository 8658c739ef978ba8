/*
 * The part of gpupool.Producer and gpupool.Consumer that is in C: acquire() and receive(), since a frame of Python's
 * would be a large part of their time. What concerns the jobs of a queue goes to methods of the Python classes.
 */
#include "client/python/core/channel.h"

#include <structmember.h>

struct party {
    PyObject base;
    PyObject *held;          /* the handle; NULL or None once closed */
    PyObject *dtype, *shape; /* of a producer's arrays; the shape is None if it has none */
};

PyTypeObject *producer_type, *consumer_type;

/* These last as long as the process. */
static PyTypeObject *python_cell; /* gpupool.Cell */
static PyObject *queue_consumers; /* a set, which is empty unless the process has received from a queue */
static PyObject *to_milliseconds;

static bool has_jobs(void)
{
    return PySet_Size(queue_consumers) > 0;
}

/* A new reference, since another thread may close the party during a wait. NULL with an exception. */
static struct handle *handle_of(PyObject *self, int (*as_party)(PyObject *, struct handle **))
{
    PyObject *held = ((struct party *)self)->held;
    struct handle *handle;

    held = held && !Py_IsNone(held) ? Py_NewRef(held) : PyObject_GetAttrString(self, "_handle");
    if (held && !as_party(held, &handle))
        Py_CLEAR(held);
    return (struct handle *)held;
}

static void party_dealloc(PyObject *self)
{
    struct party *party = (struct party *)self;

    Py_XDECREF(party->held);
    Py_XDECREF(party->dtype);
    Py_XDECREF(party->shape);
    object_free(self);
}

static PyMemberDef members[] = {{"_held", T_OBJECT, offsetof(struct party, held)},
                                {"_dtype", T_OBJECT_EX, offsetof(struct party, dtype)},
                                {"_shape", T_OBJECT_EX, offsetof(struct party, shape)},
                                {0}};

/* ---- Producers ---- */

static PyObject *acquire(PyObject *self, int timeout_ms, PyObject *dtype, PyObject *shape)
{
    struct handle *producer = handle_of(self, as_producer);
    PyObject *cell = producer ? cell_acquire(python_cell, producer, timeout_ms, dtype, shape) : NULL;

    Py_XDECREF((PyObject *)producer);
    return cell;
}

static PyObject *producer_acquire(PyObject *self, PyObject *args, PyObject *keywords)
{
    struct party *party = (struct party *)self;

    if (!keywords && PyTuple_Size(args) == 0 && party->dtype && party->shape && !has_jobs())
        return acquire(self, -1, party->dtype, party->shape);
    PyObject *method = PyObject_GetAttrString(self, "_acquire_as");
    PyObject *cell = method ? PyObject_Call(method, args, keywords) : NULL;
    Py_XDECREF(method);
    return cell;
}

/* The arguments are the timeout in milliseconds, and the type and the shape of the cell's own array. */
static PyObject *producer_take(PyObject *self, PyObject *const *args, Py_ssize_t n_args)
{
    if (n_args != 3)
        return PyErr_Format(PyExc_TypeError, "_take() takes 3 arguments");
    long timeout_ms = PyLong_AsLong(args[0]);
    return PyErr_Occurred() ? NULL : acquire(self, (int)timeout_ms, args[1], args[2]);
}

static PyMethodDef producer_methods[] = {
    {"acquire", (PyCFunction)(void (*)(void))producer_acquire, METH_VARARGS | METH_KEYWORDS,
     "acquire($self, /, shape=None, dtype=None, *, timeout=None)\n--\n\n"
     "A free cell with its old contents, to fill in place: of the producer's shape and type, or others that fit.\n\n"
     "In place of a shape, `{name: (shape, dtype)}` gives a record with those array fields. A producer that has no\n"
     "shape gives an empty record. Either way, Cell.add() and `cell[name] = value` add more fields."},
    {"_take", FAST_FUNCTION(producer_take)},
    {0}};

static PyType_Slot producer_slots[] = {
    {Py_tp_dealloc, party_dealloc}, {Py_tp_members, members}, {Py_tp_methods, producer_methods}, {0}};

PyType_Spec producer_spec = {.name = "gpupool._core.Producer",
                             .basicsize = sizeof(struct party),
                             .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                             .slots = producer_slots};

/* ---- Consumers ---- */

/* Says whether the call has succeeded. */
static bool drop_result(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

/* The exception stays, unless the Python class raises one of its own. */
static void report_end(PyObject *self, struct handle *consumer, int status, PyObject *task)
{
    PyObject *kind, *error, *traceback;

    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    PyObject *result = status == GPUPOOL_E_CLOSED
                           ? PyObject_CallMethod(self, "_on_closed", "(O)", task)
                           : PyObject_CallMethod(self, "_on_aborted", "OO&", error, text_from,
                                                 gpupool_consumer_abort_reason(consumer->object));
    restore_exception_if(drop_result(result), kind, error, traceback);
}

/* `task` is the asyncio task that receives, or None. */
static PyObject *receive(PyObject *self, int timeout_ms, PyObject *task)
{
    struct handle *consumer = handle_of(self, as_consumer);
    PyObject *cell = NULL;
    int status = 0;

    if (!consumer)
        return NULL;
    consumer->n_receiving++;
    if (!has_jobs() || drop_result(PyObject_CallMethod(self, "_come_back", NULL)))
        cell = cell_receive(python_cell, consumer, timeout_ms, &status);
    if (cell && ((struct cell *)cell)->deliveries > 0 &&
        !drop_result(PyObject_CallMethod(self, "_begin_job", "(O)", cell)))
        Py_CLEAR(cell);
    if (status == GPUPOOL_E_CLOSED || status == GPUPOOL_E_ABORTED)
        report_end(self, consumer, status, task);
    consumer->n_receiving--;
    Py_DECREF(&consumer->base);
    return cell;
}

static PyObject *consumer_receive(PyObject *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"timeout", NULL};
    PyObject *timeout = Py_None;

    if ((keywords || PyTuple_Size(args) > 0) &&
        !PyArg_ParseTupleAndKeywords(args, keywords, "|$O:receive", names, &timeout))
        return NULL;
    if (Py_IsNone(timeout))
        return receive(self, -1, Py_None);
    PyObject *converted = PyObject_CallFunctionObjArgs(to_milliseconds, timeout, NULL);
    long timeout_ms = converted ? PyLong_AsLong(converted) : 0;
    Py_XDECREF(converted);
    return PyErr_Occurred() ? NULL : receive(self, (int)timeout_ms, Py_None);
}

static PyObject *consumer_receive_at_once(PyObject *self, PyObject *task)
{
    return receive(self, 0, task);
}

static PyMethodDef consumer_methods[] = {
    {"receive", (PyCFunction)(void (*)(void))consumer_receive, METH_VARARGS | METH_KEYWORDS,
     "receive($self, /, *, timeout=None)\n--\n\n"
     "The next cell.\n\n"
     "Raises ClosedError at the end of the stream, AbortedError if a producer has aborted it, and TimedOutError after\n"
     "`timeout` seconds."},
    {"_receive_at_once", consumer_receive_at_once, METH_O},
    {0}};

static PyType_Slot consumer_slots[] = {
    {Py_tp_dealloc, party_dealloc}, {Py_tp_members, members}, {Py_tp_methods, consumer_methods}, {0}};

PyType_Spec consumer_spec = {.name = "gpupool._core.Consumer",
                             .basicsize = sizeof(struct party),
                             .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                             .slots = consumer_slots};

static PyObject *core_set_channel_parts(PyObject *module, PyObject *args)
{
    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyType_Type, &python_cell, &PySet_Type, &queue_consumers, &to_milliseconds))
        return NULL;
    Py_INCREF(args);
    return Py_NewRef(Py_None);
}

PyMethodDef party_functions[] = {{"set_channel_parts", core_set_channel_parts, METH_VARARGS}, {0}};
