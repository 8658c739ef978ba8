/* What the files of producers, consumers and cells share. */
#pragma once

#include "client/python/core/core.h"

/* ---- In waits.c ---- */

/* A call of the library, on a party that is locked. `flags` are those of gpupool_consumer_set_waits(). */
typedef int attempt_fn(struct handle *party, int timeout_ms, uint32_t flags, void *arg);

/* With the GIL. Returns 0, or a status with an exception. */
int wait_in_slices(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg);

/* The same, but first it looks once without letting go of the GIL. */
int wait_after_glance(struct handle *party, attempt_fn *attempt, int timeout_ms, void *arg);

/* ---- In cell.c ---- */

extern PyTypeObject *cell_type;
extern PyType_Spec cell_spec;

/* ---- In returns.c: what becomes of a cell's handle when its last reference goes ---- */

void cell_discard_at_end(struct handle *cell);

/* For a received cell. A queue requeues one that has `failed`. */
void cell_set_failed(struct handle *cell, bool failed);

/* ---- In record.c ---- */

/* A dict of what _record.py calls entries. NULL with an exception. */
PyObject *fields_of(const gpupool_cell *cell);

/* A converter for "O&": the gpupool_cell of a handle, which must not have been sent or discarded. */
int as_open_cell(PyObject *object, gpupool_cell **out);

extern PyMethodDef cell_functions[], return_functions[], record_functions[];
