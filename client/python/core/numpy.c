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

/* A view's base: it has the array's bytes as its buffer, and holds only their owner. */
struct bytes {
    PyObject base;
    PyObject *owner;
    void *data;
    Py_ssize_t size;
    bool readonly;
};

PyTypeObject *bytes_type;

static int bytes_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    struct bytes *bytes = (struct bytes *)self;

    return PyBuffer_FillInfo(view, self, bytes->data, bytes->size, bytes->readonly, flags);
}

static void bytes_dealloc(PyObject *self)
{
    Py_DECREF(((struct bytes *)self)->owner);
    PyObject_Free(self);
    Py_DECREF((PyObject *)bytes_type);
}

static PyType_Slot bytes_slots[] = {{Py_bf_getbuffer, bytes_get_buffer}, {Py_tp_dealloc, bytes_dealloc}, {0}};

PyType_Spec bytes_spec = {.name = "gpupool._core.Bytes",
                          .basicsize = sizeof(struct bytes),
                          .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                          .slots = bytes_slots};

/* One of the package's types, as NumPy has it. */
struct known_type {
    PyObject *descr;
    Py_ssize_t element_size;
};

/* These last as long as the process. */
static struct known_type known_types[MAX_DTYPES]; /* by code, once a view has needed it */
static void **api;                                /* NULL with a NumPy whose table we do not know */

/* NULL with an exception. */
static const struct known_type *type_of(struct array *array)
{
    struct known_type *known = &known_types[(unsigned long)dtype_number(array->dtype, DTYPE_CODE) % MAX_DTYPES];
    PyObject *descr, *capsule;

    if (known->descr && array->device == GPUPOOL_HOST)
        return known;
    PyObject *answer = PyObject_CallMethod(&array->base, "_prepare_numpy", NULL);
    if (answer && PyArg_ParseTuple(answer, "OO", &descr, &capsule)) {
        api = Py_IsNone(capsule) ? NULL : (void **)PyCapsule_GetPointer(capsule, NULL);
        *known = (struct known_type){Py_NewRef(descr), dtype_number(array->dtype, DTYPE_BITS) / 8};
    }
    Py_XDECREF(answer);
    return PyErr_Occurred() ? NULL : known;
}

/* Takes over the reference to `bytes`. */
static PyObject *view_by_api(PyObject *descr, int ndim, const uint64_t *shape, struct bytes *bytes)
{
    new_from_descr_fn *new_from_descr;
    set_base_object_fn *set_base_object;

    memcpy((void *)&new_from_descr, (void *)&api[API_NEW_FROM_DESCR], sizeof(new_from_descr));
    memcpy((void *)&set_base_object, (void *)&api[API_SET_BASE_OBJECT], sizeof(set_base_object));
    PyObject *view = new_from_descr(api[API_ARRAY_TYPE], Py_NewRef(descr), ndim, shape, NULL, bytes->data,
                                    bytes->readonly ? 0 : ARRAY_WRITEABLE, NULL);
    if (!view)
        Py_DECREF(&bytes->base);
    else if (set_base_object(view, &bytes->base) < 0)
        Py_CLEAR(view);
    return view;
}

PyObject *array_numpy(PyObject *self, PyObject *unused)
{
    struct array *array = (struct array *)self;
    uint64_t shape[GPUPOOL_MAX_DIMS];

    (void)unused;
    PyObject *owner = array_owner(array);
    const struct known_type *type = owner ? type_of(array) : NULL;
    int ndim = type ? shape_read(array->shape, shape) : -1;
    struct bytes *bytes = ndim < 0 ? NULL : PyObject_New(struct bytes, bytes_type);
    if (!bytes) {
        Py_XDECREF(owner);
        return NULL;
    }
    bytes->owner = owner;
    bytes->data = array->address ? array_data(array) : bytes; /* an empty array has no address, but a view needs one */
    bytes->size = (Py_ssize_t)(shape_count(shape, ndim) * (uint64_t)type->element_size);
    bytes->readonly = array->readonly;
    if (!api)
        return PyObject_CallMethod(self, "_numpy_over", "ON", type->descr, bytes);
    return view_by_api(type->descr, ndim, shape, bytes);
}
