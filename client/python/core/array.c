/* What is rare here goes to a method of the Python class, which also words every refusal. */
#include "client/python/core/array.h"

#include <structmember.h>

enum {
    LONGEST_COPY_WITH_GIL = 65536 /* bytes */
};

PyTypeObject *array_type;

/* These last as long as the process. */
static PyObject *dtypes;           /* by code */
static PyTypeObject *python_array; /* gpupool.Array */
static PyObject *from_dlpack;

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

    Py_XDECREF(array->held);
    Py_XDECREF(array->kept);
    Py_XDECREF(array->dtype);
    Py_XDECREF(array->shape);
    object_free(self);
}

PyObject *array_part(const struct array *whole, PyObject *dtype, PyObject *shape, void *data)
{
    /* The allocation may run the collector, and with it code that closes the whole. */
    PyObject *owner = Py_NewRef(whole->held);
    struct array *part = (struct array *)PyType_GenericAlloc(python_array, 0);

    if (!part) {
        Py_DECREF(owner);
        return NULL;
    }
    part->held = owner;
    part->dtype = Py_NewRef(dtype);
    part->shape = Py_NewRef(shape);
    part->address = (uintptr_t)data;
    part->device = whole->device;
    part->readonly = whole->readonly;
    return &part->base;
}

Py_ssize_t array_size(const struct array *array)
{
    uint64_t extents[GPUPOOL_MAX_DIMS], bits = (uint64_t)dtype_number(array->dtype, DTYPE_BITS);

    int ndim = shape_read(array->shape, extents);
    return ndim < 0 ? -1 : (Py_ssize_t)(shape_count(extents, ndim) * bits / 8);
}

/* For a writable host array. The argument is the address of as many bytes. */
static PyObject *array_copy_from(PyObject *self, PyObject *address)
{
    struct array *array = (struct array *)self;
    void *from;

    PyObject *owner = as_pointer(address, &from) ? array_owner(array) : NULL;
    Py_ssize_t size = owner ? array_size(array) : -1;
    PyThreadState *thread = size > LONGEST_COPY_WITH_GIL ? PyEval_SaveThread() : NULL;
    if (size > 0)
        memmove(array_data(array), from, (size_t)size);
    if (thread)
        PyEval_RestoreThread(thread);
    Py_XDECREF(owner);
    return none_unless(size < 0);
}

/* ---- PyTorch views ---- */

/* torch.from_dlpack() ends in this function, after checks that a capsule does not need. */
static bool import_torch(void)
{
    if (!from_dlpack) {
        PyObject *module = PyImport_ImportModule("torch._C");
        from_dlpack = module ? PyObject_GetAttrString(module, "_from_dlpack") : NULL;
        Py_XDECREF(module);
    }
    return from_dlpack != NULL;
}

static bool has_format(const struct array *array)
{
    return PyUnicode_GetLength(PyTuple_GetItem(array->dtype, DTYPE_FORMAT)) > 0;
}

static PyObject *array_torch(PyObject *self, PyObject *unused)
{
    struct array *array = (struct array *)self;

    (void)unused;
    PyObject *owner = array_owner(array), *view = NULL;
    if (owner && (array->device != GPUPOOL_HOST || !has_format(array))) {
        view = PyObject_CallMethod(self, "_torch", NULL);
    } else if (owner && import_torch()) {
        PyObject *capsule = export_capsule(array, owner);
        view = capsule ? PyObject_CallFunctionObjArgs(from_dlpack, capsule, NULL) : NULL;
        Py_XDECREF(capsule);
    }
    Py_XDECREF(owner);
    return view;
}

/* ---- The type ---- */

static PyMethodDef methods[] = {
    {"_copy_from", array_copy_from, METH_O},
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

static PyObject *core_set_array_types(PyObject *module, PyObject *args)
{
    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!", &PyType_Type, &python_array, &PyTuple_Type, &dtypes))
        return NULL;
    Py_INCREF(args);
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

PyMethodDef array_functions[] = {
    {"set_array_types", core_set_array_types, METH_VARARGS}, {"address_of", core_address_of, METH_O}, {0}};
