/* Handing memory to other libraries: DLPack and the buffer protocol. Every export holds the memory's owner. */
#include "client/python/core/core.h"

/* The binary layout of DLPack 1.1. */
struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *manager;
    void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
    uint32_t major, minor;
    void *manager;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

enum {
    DL_CPU = 1,
    DL_CUDA = 2
};

static const char legacy_name[] = "dltensor", versioned_name[] = "dltensor_versioned";

struct loan {
    union {
        struct dl_legacy legacy;
        struct dl_versioned versioned;
    };
    PyObject *owner;
    int64_t shape[GPUPOOL_MAX_DIMS], strides[GPUPOOL_MAX_DIMS];
};

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "DLPack and the buffer protocol share the shape");

/* Row-major, with strides in multiples of `unit`. */
static struct loan *loan_new(PyObject *owner, PyObject *shape, Py_ssize_t unit)
{
    Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim > GPUPOOL_MAX_DIMS) {
        PyErr_SetString(PyExc_BufferError, "too many dimensions");
        return NULL;
    }
    struct loan *loan = calloc(1, sizeof(*loan));
    if (!loan) {
        PyErr_NoMemory();
        return NULL;
    }

    uint64_t stride = (uint64_t)unit;
    for (Py_ssize_t i = ndim - 1; i >= 0; i--) {
        loan->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
        loan->strides[i] = (int64_t)stride;
        stride *= loan->shape[i] > 0 ? (uint64_t)loan->shape[i] : 1;
    }
    if (PyErr_Occurred()) {
        free(loan);
        return NULL;
    }
    loan->owner = Py_NewRef(owner);
    return loan;
}

/* On any thread, with or without the GIL. Once Python is ending, the memory is left for the daemon to take back. */
static void loan_free(struct loan *loan)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(loan->owner);
        PyGILState_Release(state);
    }
    free(loan);
}

static void delete_legacy(struct dl_legacy *self)
{
    loan_free(self->manager);
}

static void delete_versioned(struct dl_versioned *self)
{
    loan_free(self->manager);
}

/* A consumer that takes the tensor renames the capsule. */
static void delete_unused_capsule(PyObject *capsule)
{
    const char *name = PyCapsule_GetName(capsule);

    if (name == legacy_name || name == versioned_name)
        loan_free(PyCapsule_GetPointer(capsule, name));
}

static PyObject *core_dlpack(PyObject *module, PyObject *args)
{
    struct dl_tensor tensor = {.lanes = 1};
    int device, versioned, flags;
    PyObject *owner, *shape;

    (void)module;
    if (!PyArg_ParseTuple(args, "OO&ibbO!pi", &owner, as_pointer, &tensor.data, &device, &tensor.type_code,
                          &tensor.bits, &PyTuple_Type, &shape, &versioned, &flags))
        return NULL;
    struct loan *loan = loan_new(owner, shape, 1);
    if (!loan)
        return NULL;

    tensor.device_type = device == GPUPOOL_HOST ? DL_CPU : DL_CUDA;
    tensor.device_id = device == GPUPOOL_HOST ? 0 : device;
    tensor.ndim = (int32_t)PyTuple_Size(shape);
    tensor.shape = loan->shape;
    tensor.strides = loan->strides;
    if (versioned)
        loan->versioned = (struct dl_versioned){1, 1, loan, delete_versioned, (uint64_t)flags, tensor};
    else
        loan->legacy = (struct dl_legacy){tensor, loan, delete_legacy};

    PyObject *capsule = PyCapsule_New(loan, versioned ? versioned_name : legacy_name, delete_unused_capsule);
    if (!capsule)
        loan_free(loan);
    return capsule;
}

/* The description holds the owner, and the format's characters. */
static int fill_buffer(Py_buffer *view, PyObject *description, int flags)
{
    PyObject *owner, *shape;
    const char *format;

    if (!PyArg_ParseTuple(description, "OO&nnsO!p", &owner, as_pointer, &view->buf, &view->len, &view->itemsize,
                          &format, &PyTuple_Type, &shape, &view->readonly))
        return -1;
    if (view->readonly && (flags & PyBUF_WRITABLE)) {
        PyErr_SetString(PyExc_BufferError, "the memory is read-only");
        return -1;
    }
    if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && PyTuple_Size(shape) > 1) {
        PyErr_SetString(PyExc_BufferError, "the memory is in row-major order");
        return -1;
    }
    struct loan *loan = loan_new(description, shape, view->itemsize);
    if (!loan)
        return -1;

    bool shaped = (flags & PyBUF_ND) == PyBUF_ND;
    view->buf = view->buf ? view->buf : loan; /* an empty array has no address, but a buffer needs one */
    view->format = flags & PyBUF_FORMAT ? (char *)format : NULL;
    view->ndim = shaped ? (int)PyTuple_Size(shape) : 1;
    view->shape = shaped && view->ndim > 0 ? (Py_ssize_t *)loan->shape : NULL;
    view->strides = view->shape && (flags & PyBUF_STRIDES) == PyBUF_STRIDES ? (Py_ssize_t *)loan->strides : NULL;
    view->suboffsets = NULL;
    view->internal = loan;
    return 0;
}

static int get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    PyObject *description = PyObject_CallMethod(self, "_describe_buffer", NULL);
    int rc = description ? fill_buffer(view, description, flags) : -1;

    view->obj = rc == 0 ? Py_NewRef(self) : NULL;
    Py_XDECREF(description);
    return rc;
}

static void release_buffer(PyObject *self, Py_buffer *view)
{
    (void)self;
    loan_free(view->internal);
}

static PyType_Slot slots[] = {{Py_bf_getbuffer, get_buffer}, {Py_bf_releasebuffer, release_buffer}, {0}};

PyType_Spec exporter_spec = {.name = "gpupool._core.Exporter",
                             .basicsize = sizeof(PyObject),
                             .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
                             .slots = slots};

PyMethodDef export_functions[] = {{"dlpack", core_dlpack, METH_VARARGS}, {0}};
