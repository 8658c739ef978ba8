/* The part of gpupool.Array that is in C: where its memory is, and the views that a stream makes of every cell. */
#pragma once

#include "client/python/core/core.h"

struct array {
    PyObject base;
    PyObject *held;  /* the handle that owns the memory; NULL or None once closed */
    PyObject *kept;  /* the same, for users of the buffer protocol that hold only the array */
    PyObject *dtype; /* a DType of _dtypes.py */
    PyObject *shape; /* a tuple of integers */
    unsigned long long address;
    int device;
    bool readonly;
    bool is_absent; /* a cell that has only fields */
};

/* The members of a DType. */
enum {
    DTYPE_CODE = 1,
    DTYPE_BITS,
    DTYPE_DLPACK,
    DTYPE_FORMAT,
};

extern PyTypeObject *array_type;
extern PyType_Spec array_spec;
extern PyMethodDef array_functions[];

static inline long dtype_number(PyObject *dtype, Py_ssize_t member)
{
    return PyLong_AsLong(PyTuple_GetItem(dtype, member));
}

/* Borrowed. NULL with an exception if the package does not know the type. */
PyObject *dtype_by_code(gpupool_dtype code);

/* Returns the number of dimensions, or -1 with an exception. */
int shape_read(PyObject *shape, uint64_t extents[GPUPOOL_MAX_DIMS]);
PyObject *shape_new(const uint64_t *extents, unsigned ndim);

static inline uint64_t shape_count(const uint64_t *extents, int ndim)
{
    uint64_t count = 1;

    for (int i = 0; i < ndim; i++)
        count *= extents[i];
    return count;
}

/* NULL if the array is closed. */
static inline struct handle *array_handle(const struct array *array)
{
    return array->held && Py_IS_TYPE(array->held, handle_type) ? (struct handle *)array->held : NULL;
}

static inline void *array_data(const struct array *array)
{
    return (void *)(uintptr_t)array->address; // NOLINT(performance-no-int-to-ptr)
}

/* A new reference to the owner of the memory, or NULL with an exception that says why the array cannot be used. */
PyObject *array_owner(struct array *array);

/* A gpupool.Array in the memory of `whole`, which is open. */
PyObject *array_part(const struct array *whole, PyObject *dtype, PyObject *shape, void *data);

/* In bytes. Returns -1 with an exception. */
Py_ssize_t array_size(const struct array *array);

/* The last step of a destructor. */
static inline void object_free(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);

    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

/* For the destructor of a subtype. */
void array_dealloc(PyObject *self);

/* ---- In numpy.c ---- */

PyObject *array_numpy(PyObject *self, PyObject *unused);

extern PyTypeObject *bytes_type;
extern PyType_Spec bytes_spec;

/* ---- In callers.c ---- */

bool is_called_by_torch_asarray(void);

/* ---- In export.c ---- */

/* An unversioned capsule of a host array. */
PyObject *export_capsule(const struct array *array, PyObject *owner);

int export_get_buffer(PyObject *self, Py_buffer *view, int flags);
void export_release_buffer(PyObject *self, Py_buffer *view);
