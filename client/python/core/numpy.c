/*
 * NumPy views. numpy.ndarray() takes several times as long as a channel does to pass a cell, so this calls NumPy's C
 * interface. That is a table of pointers, whose places are the same in NumPy 1 and 2. Building needs no NumPy.
 */
#include "client/python/core/array.h"

enum {
    API_ARRAY_TYPE = 2,
    API_NEW_FROM_DESCR = 94,
    API_SET_BASE_OBJECT = 282,
    ARRAY_WRITEABLE = 0x400,
    MAX_DTYPES = 64,
};

/* Each takes over the reference to its second argument. */
typedef PyObject *new_from_descr_fn(PyObject *type, PyObject *descr, int ndim, const uint64_t *shape,
                                    const Py_ssize_t *strides, void *data, int flags, PyObject *prototype);
typedef int set_base_object_fn(PyObject *array, PyObject *base);

/* These last as long as the process. */
static PyObject *descrs[MAX_DTYPES]; /* by code, once a view has needed it */
static void **api;                   /* NULL with a NumPy whose table we do not know */

/* Borrowed. */
static PyObject *descr_of(struct array *array)
{
    PyObject **known = &descrs[(unsigned long)dtype_number(array->dtype, DTYPE_CODE) % MAX_DTYPES], *capsule;

    if (*known && array->device == GPUPOOL_HOST)
        return *known;
    PyObject *answer = PyObject_CallMethod(&array->base, "_prepare_numpy", NULL);
    if (!answer || !PyArg_ParseTuple(answer, "OO", known, &capsule))
        return NULL;
    api = Py_IsNone(capsule) ? NULL : PyCapsule_GetPointer(capsule, NULL);
    return PyErr_Occurred() ? NULL : *known;
}

/* Takes over the reference to `bytes`. */
static PyObject *view_by_api(const struct array *array, PyObject *descr, PyObject *bytes)
{
    uint64_t shape[GPUPOOL_MAX_DIMS];
    new_from_descr_fn *new_from_descr;
    set_base_object_fn *set_base_object;

    memcpy((void *)&new_from_descr, (void *)&api[API_NEW_FROM_DESCR], sizeof(new_from_descr));
    memcpy((void *)&set_base_object, (void *)&api[API_SET_BASE_OBJECT], sizeof(set_base_object));
    int ndim = shape_read(array->shape, shape);
    PyObject *view = ndim < 0 ? NULL
                              : new_from_descr(api[API_ARRAY_TYPE], Py_NewRef(descr), ndim, shape, NULL,
                                               array->address ? array_data(array) : bytes,
                                               array->readonly ? 0 : ARRAY_WRITEABLE, NULL);
    if (!view)
        Py_DECREF(bytes);
    else if (set_base_object(view, bytes) < 0)
        Py_CLEAR(view);
    return view;
}

PyObject *array_numpy(PyObject *self, PyObject *unused)
{
    struct array *array = (struct array *)self;

    (void)unused;
    PyObject *owner = array_owner(array);
    PyObject *descr = owner ? descr_of(array) : NULL;
    PyObject *bytes = descr ? export_bytes(array, owner) : NULL;
    Py_XDECREF(owner);
    if (!bytes)
        return NULL;
    return api ? view_by_api(array, descr, bytes) : PyObject_CallMethod(self, "_numpy_over", "ON", descr, bytes);
}
