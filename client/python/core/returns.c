/* How a cell goes back when the program has let go of it, and what jobs.py needs to decide that for a queue. */
#include "client/python/core/channel.h"

/* A GPU cell gets here after a wait for every stream, so that work queued on it cannot write into its next use. */
static void end_unsent_cell(struct handle *handle)
{
    gpupool_cell *cell = handle->object;

    handle_lock(handle->parent);
    gpupool_discard(handle->parent->object, cell);
    handle_unlock(handle->parent);
    free(cell);
}

void cell_discard_at_end(struct handle *cell)
{
    cell->end = end_unsent_cell;
}

/* A GPU cell gets here after a wait for every stream. */
static void give_back(struct handle *handle, gpupool_status (*call)(gpupool_consumer *, gpupool_cell *))
{
    struct handle *consumer = handle->parent;

    pthread_mutex_lock(&consumer->release_lock);
    call(consumer->object, handle->object);
    pthread_mutex_unlock(&consumer->release_lock);
    free(handle->object);
}

static void end_received_cell(struct handle *handle)
{
    give_back(handle, gpupool_release);
}

static void end_failed_cell(struct handle *handle)
{
    give_back(handle, gpupool_requeue);
}

/* The library refuses a stream that is being captured. The cell then waits for a later call, even one on the host. */
static void release_behind_stream(struct handle *handle)
{
    struct handle *consumer = handle->parent;

    pthread_mutex_lock(&consumer->release_lock);
    int rc = gpupool_release_async(consumer->object, handle->object, consumer->stream);
    pthread_mutex_unlock(&consumer->release_lock);
    if (rc == GPUPOOL_OK) {
        free(handle->object);
        handle->object = NULL;
    } else if (rc == GPUPOOL_E_INVALID) {
        handle_uses_gpu(handle);
    }
}

/* A release waits for nothing but this lock, which a stop may hold for long. */
static bool release_at_once(struct handle *handle)
{
    struct handle *consumer = handle->parent;

    if (pthread_mutex_trylock(&consumer->release_lock) != 0)
        return false;
    gpupool_release(consumer->object, handle->object);
    pthread_mutex_unlock(&consumer->release_lock);
    free(handle->object);
    return true;
}

/* Chooses how a received cell goes back. A requeue cannot follow a stream, so it then waits for all GPU work. */
void cell_set_failed(struct handle *cell, bool failed)
{
    bool has_stream = cell->parent->stream_owner != NULL;

    cell->end = failed ? end_failed_cell : end_received_cell;
    cell->end_without_waiting = has_stream && !failed ? release_behind_stream : NULL;
    cell->end_at_once = has_stream || failed ? NULL : release_at_once;
    if (failed && cell->parent->stream)
        handle_uses_gpu(cell);
}

static PyObject *core_set_failed(PyObject *module, PyObject *args)
{
    struct handle *cell;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&p", as_cell, &cell, &failed))
        return NULL;
    if (cell->parent->kind != HANDLE_CONSUMER)
        return PyErr_Format(PyExc_ValueError, "this cell was not received");
    cell_set_failed(cell, failed);
    return Py_NewRef(Py_None);
}

/* A handle that stands for the cell and keeps it, but whose own end does nothing. */
static PyObject *core_lend(PyObject *module, PyObject *object)
{
    struct handle *cell;

    (void)module;
    if (!as_cell(object, &cell))
        return NULL;
    struct handle *loan = handle_new(HANDLE_CELL, cell->parent, NULL);
    if (!loan)
        return NULL;
    handle_locate(loan, cell->device, cell->bytes);
    loan->stream_owner = Py_NewRef(object); /* a cell has no stream, and the finaliser lets go of this */
    return &loan->base;
}

/* ---- Exit ---- */

static struct list last_cells = {&last_cells, &last_cells}; /* by handle.deferred_link; under the GIL */

/* If the GPU work has failed, a cell stays held, and the daemon requeues it. */
static void end_last_cells(void)
{
    list_for_each(struct handle, cell, &last_cells, deferred_link)
        if (!gpupool_is_forked(cell->pool) && (!cell->uses_gpu || gpupool_synchronize(cell->pool) == GPUPOOL_OK))
            cell->end(cell);
}

/*
 * Has a received cell go back once Python has stopped, whoever still refers to it. Python does not free every view as
 * it exits, and a queue would deliver the cell again if the process ended with it. Call this once for a cell.
 */
static PyObject *core_end_at_exit(PyObject *module, PyObject *object)
{
    struct handle *cell;

    (void)module;
    if (!as_cell(object, &cell))
        return NULL;
    if (!list_is_empty(&last_cells) || Py_AtExit(end_last_cells) == 0) {
        Py_INCREF(object);
        list_append(&last_cells, &cell->deferred_link);
    }
    return Py_NewRef(Py_None);
}

/* ---- Loops ---- */

/*
 * Python tells an iterator nothing when the body of its loop raises. But it drops the iterator while the exception is
 * still set, which only a destructor in C can see.
 */
static void end_watch(PyObject *capsule)
{
    PyObject *kind, *value, *traceback;

    PyErr_Fetch(&kind, &value, &traceback);
    PyObject *callback = PyCapsule_GetPointer(capsule, NULL);
    PyObject *result = kind ? PyObject_CallFunctionObjArgs(callback, kind, NULL) : Py_NewRef(Py_None);
    if (!result)
        PyErr_WriteUnraisable(callback);
    Py_XDECREF(result);
    Py_DECREF(callback);
    PyErr_Restore(kind, value, traceback);
}

static PyObject *core_watch_unwinding(PyObject *module, PyObject *callback)
{
    PyObject *capsule = PyCapsule_New(callback, NULL, end_watch);

    (void)module;
    if (capsule)
        Py_INCREF(callback);
    return capsule;
}

PyMethodDef return_functions[] = {{"set_failed", core_set_failed, METH_VARARGS},
                                  {"lend", core_lend, METH_O},
                                  {"end_at_exit", core_end_at_exit, METH_O},
                                  {"watch_unwinding", core_watch_unwinding, METH_O},
                                  {0}};
