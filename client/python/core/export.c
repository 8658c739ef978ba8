/* Handing memory to other libraries: DLPack and the buffer protocol. Every export holds the memory's owner. */
#include "client/python/core/array.h"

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
    int ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS], strides[GPUPOOL_MAX_DIMS];
};

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "DLPack and the buffer protocol share the shape");

/* Row-major, with strides in multiples of `unit`. */
static struct loan *loan_new(PyObject *owner, PyObject *shape, Py_ssize_t unit)
{
    struct loan *loan = malloc(sizeof(*loan));
    if (!loan)
        return (struct loan *)PyErr_NoMemory();
    loan->ndim = shape_read(shape, loan->shape);
    if (loan->ndim < 0) {
        free(loan);
        return NULL;
    }

    uint64_t stride = (uint64_t)unit;
    for (int i = loan->ndim - 1; i >= 0; i--) {
        loan->strides[i] = stride;
        stride *= max_u64(loan->shape[i], 1);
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

/* `tensor` has its data, and its type. */
static PyObject *capsule_new(PyObject *owner, struct dl_tensor tensor, int device, PyObject *shape, bool versioned,
                             int flags)
{
    struct loan *loan = loan_new(owner, shape, 1);
    if (!loan)
        return NULL;

    for (int i = 0; i < loan->ndim; i++)
        if (loan->shape[i] == 0)
            tensor.data = NULL;
    tensor.lanes = 1;
    tensor.device_type = device == GPUPOOL_HOST ? DL_CPU : DL_CUDA;
    tensor.device_id = device == GPUPOOL_HOST ? 0 : device;
    tensor.ndim = loan->ndim;
    tensor.shape = (int64_t *)loan->shape;
    tensor.strides = (int64_t *)loan->strides;
    if (versioned)
        loan->versioned = (struct dl_versioned){1, 1, loan, delete_versioned, (uint64_t)flags, tensor};
    else
        loan->legacy = (struct dl_legacy){tensor, loan, delete_legacy};

    PyObject *capsule = PyCapsule_New(loan, versioned ? versioned_name : legacy_name, delete_unused_capsule);
    if (!capsule)
        loan_free(loan);
    return capsule;
}

PyObject *export_capsule(const struct array *array, PyObject *owner)
{
    struct dl_tensor tensor = {.data = array_data(array),
                               .type_code = (uint8_t)dtype_number(array->dtype, DTYPE_DLPACK),
                               .bits = (uint8_t)dtype_number(array->dtype, DTYPE_BITS)};

    return capsule_new(owner, tensor, GPUPOOL_HOST, array->shape, false, 0);
}

static PyObject *core_dlpack(PyObject *module, PyObject *args)
{
    struct dl_tensor tensor = {0};
    int device, versioned, flags;
    PyObject *owner, *shape;

    (void)module;
    if (!PyArg_ParseTuple(args, "OO&ibbO!pi", &owner, as_pointer, &tensor.data, &device, &tensor.type_code,
                          &tensor.bits, &PyTuple_Type, &shape, &versioned, &flags))
        return NULL;
    return capsule_new(owner, tensor, device, shape, versioned, flags);
}

/* ---- The buffer protocol ---- */

/*
 * PyTorch asks for a writable buffer and then for any, and puts the refusal in its own words.
 * So a warning gives the reason.
 */
static int refuse_torch_asarray(int flags)
{
    static const char reason[] = "torch.asarray() would ignore the type and shape of a gpupool array; use its torch()";

    if (!(flags & PyBUF_WRITABLE) || PyErr_WarnEx(PyExc_RuntimeWarning, reason, 1) == 0)
        PyErr_SetString(PyExc_BufferError, reason);
    return -1;
}

static int check_request(struct array *array, const char *format, int flags)
{
    PyObject *name = PyTuple_GetItem(array->dtype, 0);

    if (!(flags & PyBUF_FORMAT) && is_called_by_torch_asarray())
        return refuse_torch_asarray(flags);
    if (array->device != GPUPOOL_HOST)
        PyErr_Format(PyExc_BufferError, "%R is not in host memory", &array->base);
    else if (!format[0])
        PyErr_Format(PyExc_BufferError, "the buffer protocol has no %U; use DLPack, or view('uint8')", name);
    else if (array->readonly && (flags & PyBUF_WRITABLE))
        PyErr_SetString(PyExc_BufferError, "the memory is read-only");
    else if ((flags & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS && PyTuple_Size(array->shape) > 1)
        PyErr_SetString(PyExc_BufferError, "the memory is in row-major order");
    else
        return 0;
    return -1;
}

/* Some users of a buffer release it at once and hold only the array, so that keeps its memory from now on. */
int export_get_buffer(PyObject *self, Py_buffer *view, int flags)
{
    struct array *array = (struct array *)self;
    PyObject *owner = array_owner(array);
    const char *format = owner ? PyUnicode_AsUTF8AndSize(PyTuple_GetItem(array->dtype, DTYPE_FORMAT), NULL) : NULL;

    view->obj = NULL;
    view->itemsize = format ? dtype_number(array->dtype, DTYPE_BITS) / 8 : 0;
    struct loan *loan =
        format && check_request(array, format, flags) == 0 ? loan_new(owner, array->shape, view->itemsize) : NULL;
    if (loan && !array->kept)
        array->kept = Py_NewRef(owner);
    Py_XDECREF(owner);
    if (!loan)
        return -1;

    bool shaped = (flags & PyBUF_ND) == PyBUF_ND;
    view->obj = Py_NewRef(self);
    view->buf = array->address ? array_data(array) : loan; /* an empty array has no address, but a buffer needs one */
    view->len = array_size(array);
    view->readonly = array->readonly;
    view->format = flags & PyBUF_FORMAT ? (char *)format : NULL;
    view->ndim = shaped ? loan->ndim : 1;
    view->shape = shaped && view->ndim > 0 ? (Py_ssize_t *)loan->shape : NULL;
    view->strides = view->shape && (flags & PyBUF_STRIDES) == PyBUF_STRIDES ? (Py_ssize_t *)loan->strides : NULL;
    view->suboffsets = NULL;
    view->internal = loan;
    return 0;
}

void export_release_buffer(PyObject *self, Py_buffer *view)
{
    (void)self;
    loan_free(view->internal);
}

PyMethodDef export_functions[] = {{"dlpack", core_dlpack, METH_VARARGS}, {0}};
