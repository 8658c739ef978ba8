/* What is rare here goes to a method of the Python class, which also words every refusal. */
#include "client/python/core/array.h"

#include <structmember.h>

enum {
    MAX_DTYPES = 64
};

PyTypeObject *array_type;

/* These last as long as the process. */
static PyObject *dtypes;                  /* by code */
static PyObject *numpy_types[MAX_DTYPES]; /* by code, once a view has needed it */
static PyObject *ndarray, *from_dlpack;

PyObject *dtype_by_code(gpupool_dtype code)
{
    return PyTuple_GetItem(dtypes, (Py_ssize_t)code);
}

int shape_read(PyObject *shape, uint64_t extents[GPUPOOL_MAX_DIMS])
{
    Py_ssize_t ndim = PyTuple_Size(shape);

    if (ndim > GPUPOOL_MAX_DIMS) {
        PyErr_SetString(PyExc_BufferError, "too many dimensions");
        return -1;
    }
    for (Py_ssize_t i = 0; i < ndim; i++) {
        Py_ssize_t extent = PyLong_AsSsize_t(PyTuple_GetItem(shape, i));
        if (extent == -1 && PyErr_Occurred())
            return -1;
        extents[i] = (uint64_t)extent;
    }
    return (int)ndim;
}

PyObject *shape_new(const uint64_t *extents, unsigned ndim)
{
    PyObject *shape = PyTuple_New(ndim);

    for (unsigned i = 0; shape && i < ndim; i++) {
        PyObject *extent = PyLong_FromUnsignedLongLong(extents[i]);
        if (!extent || PyTuple_SetItem(shape, i, extent) < 0)
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *array_owner(struct array *array)
{
    struct handle *handle = array_handle(array);

    if (handle && !array->is_absent && !gpupool_is_forked(handle->pool))
        return Py_NewRef(array->held);
    return PyObject_CallMethod(&array->base, "_owner", NULL);
}

static int array_init(PyObject *self, PyObject *args, PyObject *keywords)
{
    struct array *array = (struct array *)self;
    PyObject *owner, *dtype, *shape;
    int readonly;

    if (keywords || array->dtype) {
        PyErr_SetString(PyExc_TypeError, "only gpupool makes its arrays");
        return -1;
    }
    if (!PyArg_ParseTuple(args, "O!KiO!O!p", handle_type, &owner, &array->address, &array->device, &PyTuple_Type,
                          &dtype, &PyTuple_Type, &shape, &readonly))
        return -1;
    array->held = Py_NewRef(owner);
    array->dtype = Py_NewRef(dtype);
    array->shape = Py_NewRef(shape);
    array->readonly = readonly;
    return 0;
}

void array_dealloc(PyObject *self)
{
    struct array *array = (struct array *)self;
    PyTypeObject *type = Py_TYPE(self);

    Py_XDECREF(array->held);
    Py_XDECREF(array->kept);
    Py_XDECREF(array->dtype);
    Py_XDECREF(array->shape);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF((PyObject *)type);
}

/* ---- Views ---- */

/* Borrowed. Imports it into *kept at the first call. */
static PyObject *imported(PyObject **kept, const char *module_name, const char *name)
{
    if (!*kept) {
        PyObject *module = PyImport_ImportModule(module_name);
        *kept = module ? PyObject_GetAttrString(module, name) : NULL;
        Py_XDECREF(module);
    }
    return *kept;
}

/* Borrowed. */
static PyObject *numpy_type_of(struct array *array)
{
    PyObject **known = &numpy_types[(unsigned long)dtype_number(array->dtype, DTYPE_CODE) % MAX_DTYPES];

    if (*known && array->device == GPUPOOL_HOST)
        return *known;
    PyObject *type = PyObject_CallMethod(&array->base, "_numpy_type", NULL);
    if (type)
        *known = type;
    return type;
}

static PyObject *array_numpy(PyObject *self, PyObject *unused)
{
    struct array *array = (struct array *)self;

    (void)unused;
    PyObject *owner = array_owner(array);
    PyObject *type = owner ? numpy_type_of(array) : NULL;
    PyObject *bytes = type && imported(&ndarray, "numpy", "ndarray") ? export_bytes(array, owner) : NULL;
    PyObject *view = bytes ? PyObject_CallFunctionObjArgs(ndarray, array->shape, type, bytes, NULL) : NULL;
    Py_XDECREF(bytes);
    Py_XDECREF(owner);
    return view;
}

static bool has_format(const struct array *array)
{
    return PyUnicode_GetLength(PyTuple_GetItem(array->dtype, DTYPE_FORMAT)) > 0;
}

/* torch.from_dlpack() ends in the same function, after checks that a capsule does not need. */
static PyObject *array_torch(PyObject *self, PyObject *unused)
{
    struct array *array = (struct array *)self;

    (void)unused;
    PyObject *owner = array_owner(array), *view = NULL;
    if (owner && (array->device != GPUPOOL_HOST || !has_format(array))) {
        view = PyObject_CallMethod(self, "_torch", NULL);
    } else if (owner && imported(&from_dlpack, "torch._C", "_from_dlpack")) {
        PyObject *capsule = export_capsule(array, owner);
        view = capsule ? PyObject_CallFunctionObjArgs(from_dlpack, capsule, NULL) : NULL;
        Py_XDECREF(capsule);
    }
    Py_XDECREF(owner);
    return view;
}

static PyMethodDef methods[] = {
    {"numpy", array_numpy, METH_NOARGS,
     "numpy($self, /)\n--\n\nA NumPy view of host memory. bfloat16 and the 8-bit floats need ml_dtypes."},
    {"torch", array_torch, METH_NOARGS,
     "torch($self, /)\n--\n\n"
     "A PyTorch view. PyTorch has no read-only tensors, so it cannot refuse a write to read-only memory.\n\n"
     "Writing to a host bundle changes only this process's copy. Writing to a GPU's, or to a received cell, is fatal."},
    {0}};

static PyMemberDef members[] = {{"_held", T_OBJECT, offsetof(struct array, held)},
                                {"_kept", T_OBJECT, offsetof(struct array, kept)},
                                {"_dtype", T_OBJECT_EX, offsetof(struct array, dtype), READONLY},
                                {"_shape", T_OBJECT_EX, offsetof(struct array, shape), READONLY},
                                {"_address", T_ULONGLONG, offsetof(struct array, address), READONLY},
                                {"_device", T_INT, offsetof(struct array, device), READONLY},
                                {"_readonly", T_BOOL, offsetof(struct array, readonly)},
                                {"_is_absent", T_BOOL, offsetof(struct array, is_absent), READONLY},
                                {0}};

static PyType_Slot slots[] = {{Py_tp_init, array_init},
                              {Py_tp_dealloc, array_dealloc},
                              {Py_tp_methods, methods},
                              {Py_tp_members, members},
                              {Py_bf_getbuffer, export_get_buffer},
                              {Py_bf_releasebuffer, export_release_buffer},
                              {0}};

PyType_Spec array_spec = {.name = "gpupool._core.Array",
                          .basicsize = sizeof(struct array),
                          .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                          .slots = slots};

static PyObject *core_set_dtypes(PyObject *module, PyObject *by_code)
{
    (void)module;
    dtypes = Py_NewRef(by_code);
    return Py_NewRef(Py_None);
}

/* Valid for as long as the object lives and keeps its size. */
static PyObject *core_address_of(PyObject *module, PyObject *object)
{
    Py_buffer view;

    (void)module;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    void *address = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(address);
}

PyMethodDef array_functions[] = {{"set_dtypes", core_set_dtypes, METH_O}, {"address_of", core_address_of, METH_O}, {0}};
