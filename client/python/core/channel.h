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
    PyObject *entries; /* see entries_of(); NULL for none, and in an acquired cell until they are next asked for */
    PyObject *job;     /* a queue's: see jobs.py */
    unsigned long long producer_id, sequence, missed, deliveries;
};

/* The library's cell, which must not have been sent or discarded. NULL with an exception. */
gpupool_cell *cell_check_open(const struct handle *handle);

extern PyTypeObject *cell_type;
extern PyType_Spec cell_spec;

/* ---- In returns.c: what becomes of a cell's handle when its last reference goes ---- */

void cell_discard_at_end(struct handle *cell);

/* For a received cell. A queue requeues one that has `failed`. */
void cell_set_failed(struct handle *cell, bool failed);

/* ---- In record.c ---- */

/* A dict of what record.py calls entries, by name. NULL with an exception. */
PyObject *entries_of(const gpupool_cell *cell);

/* Members of the cell's type. */
PyObject *record_get_entries(PyObject *self, void *unused);
PyObject *record_subscript(PyObject *self, PyObject *key);
PyObject *record_add_array(PyObject *self, PyObject *const *args, Py_ssize_t n_args);
PyObject *record_set_value(PyObject *self, PyObject *const *args, Py_ssize_t n_args);

#define FAST_FUNCTION(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

extern PyMethodDef cell_functions[], return_functions[];
