/* What the files of producers, consumers and cells share. */
#pragma once

#include "client/python/core/array.h"

/* ---- In waits.c ---- */

/* A call of the library, on a party that is locked. `flags` are those of gpupool_consumer_set_waits(). */
typedef int attempt_fn(struct handle *party, int timeout_ms, uint32_t flags, void *arg);

/* With the GIL. Returns 0, or a status with an exception. */
int wait_in_slices(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg);

/* The same, but first it looks once without letting go of the GIL. */
int wait_after_glance(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg);

/* ---- In cell.c ---- */

struct cell {
    struct array array;
    PyObject *meta;    /* NULL for none */
    PyObject *entries; /* see record_read(); NULL for none, and in an acquired cell until they are next asked for */
    PyObject *job;     /* a queue's: see jobs.py */
    unsigned long long producer_id, sequence, missed, deliveries;
};

/* The library's cell, which must not have been sent or discarded. NULL with an exception. */
gpupool_cell *cell_check_open(const struct handle *handle);

/* These make an instance of `type`, which derives from cell_type. With a shape of None, it has no array of its own. */
PyObject *cell_acquire(PyTypeObject *type, struct handle *producer, int timeout_ms, PyObject *dtype, PyObject *shape);

/* A queue's cell has failed until it is told otherwise. *status is set if the library has refused. */
PyObject *cell_receive(PyTypeObject *type, struct handle *consumer, int timeout_ms, int *status);

extern PyTypeObject *cell_type;
extern PyType_Spec cell_spec;

/* ---- In party.c ---- */

extern PyTypeObject *producer_type, *consumer_type;
extern PyType_Spec producer_spec, consumer_spec;

/* ---- In returns.c: what becomes of a cell's handle when its last reference goes ---- */

void cell_discard_at_end(struct handle *cell);

/* For a received cell. A queue requeues one that has `failed`. */
void cell_set_failed(struct handle *cell, bool failed);

/* ---- In record.c ---- */

/*
 * As gpupool_cell_visit(). If the cell has fields, *entries turns from NULL into a dict of what record.py calls
 * entries, by name, which is the caller's even after a failure. Returns 0, or -1 with an exception.
 */
int record_read(const gpupool_cell *cell, gpupool_field *own, PyObject **entries);

/* Members of the cell's type. */
PyObject *record_get_entries(PyObject *self, void *unused);
PyObject *record_subscript(PyObject *self, PyObject *key);
PyObject *record_add_array(PyObject *self, PyObject *const *args, Py_ssize_t n_args);
PyObject *record_set_value(PyObject *self, PyObject *const *args, Py_ssize_t n_args);

/* After PyErr_Fetch(). Otherwise it drops that exception. */
static inline void restore_exception_if(bool wanted, PyObject *kind, PyObject *value, PyObject *traceback)
{
    if (wanted) {
        PyErr_Restore(kind, value, traceback);
        return;
    }
    Py_XDECREF(kind);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
}

#define FAST_FUNCTION(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

extern PyMethodDef party_functions[], return_functions[];
