/* Allocations, tickets, and copying and ordering on any memory. */
#include "client/python/core/core.h"

enum {
    POOL_ALIGNMENT = 256
};

int device_await(gpupool *pool, int device)
{
    int failed = 0;

    if (device != GPUPOOL_HOST)
        BLOCKING(failed, NULL, gpupool_synchronize(pool));
    return failed ? -1 : 0;
}

/* A view may have been used on any stream. The library itself puts off the wait for that. */
static void free_allocation(struct handle *handle)
{
    gpupool_free_deferred(handle->pool, handle->object);
    if (handle->device != GPUPOOL_HOST)
        handle->parent->has_freed = true;
    handle->object = NULL;
}

static struct handle *allocation_new(struct handle *context)
{
    struct handle *allocation = handle_new(HANDLE_ALLOCATION, context, NULL);

    if (allocation)
        allocation->end_without_waiting = free_allocation;
    return allocation;
}

static PyObject *core_alloc(PyObject *module, PyObject *args)
{
    struct handle *context;
    int device, failed;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&iO&", as_context, &context, &device, as_size, &size))
        return NULL;
    int capturing = deferred_before_request(context, device);
    struct handle *allocation = capturing < 0 ? NULL : allocation_new(context);
    if (!allocation)
        return NULL;
    uint32_t flags = capturing ? GPUPOOL_ALLOC_CAPTURING : 0;
    BLOCKING(failed, context->pool, gpupool_alloc_ready(context->pool, device, size, flags, &allocation->object));
    handle_locate(allocation, device, size);
    return handle_result(allocation, failed);
}

static void free_private(struct handle *handle)
{
    free(handle->object);
}

/* Ordinary memory of this process, for an array that the pool cannot take. Its handle has no context. */
static PyObject *core_alloc_private(PyObject *module, PyObject *object)
{
    size_t size;

    (void)module;
    struct handle *allocation = as_size(object, &size) ? handle_new(HANDLE_ALLOCATION, NULL, free_private) : NULL;
    if (!allocation)
        return NULL;
    int failed = posix_memalign(&allocation->object, POOL_ALIGNMENT, size);
    if (failed)
        PyErr_NoMemory();
    return handle_result(allocation, failed);
}

static PyObject *core_find(PyObject *module, PyObject *args)
{
    struct handle *context;
    gpupool_range range;
    void *address;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&", as_context, &context, as_pointer, &address))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool found = gpupool_find(context->pool, address, &range) == GPUPOOL_OK;
    PyEval_RestoreThread(thread);
    if (!found)
        return Py_NewRef(Py_None);
    return Py_BuildValue("NKi", PyLong_FromVoidPtr(range.base), (unsigned long long)range.size, range.device);
}

static PyObject *core_share(PyObject *module, PyObject *args)
{
    gpupool_share_options options = {.struct_size = sizeof(options)};
    char text[GPUPOOL_TICKET_TEXT_SIZE];
    struct handle *context;
    gpupool_ticket ticket;
    int hold_ms, failed;
    void *address;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&O&O&i", as_context, &context, as_pointer, &address, as_pointer, &options.stream,
                          &hold_ms))
        return NULL;
    options.hold_ms = hold_ms;
    BLOCKING(failed, context->pool, gpupool_share(context->pool, address, &options, &ticket));
    if (failed)
        return NULL;
    gpupool_ticket_format(&ticket, text);
    return text_from(text);
}

static PyObject *core_hold(PyObject *module, PyObject *args)
{
    gpupool_hold_options options = {.struct_size = sizeof(options)};
    int hold_ms, renew, failed;
    unsigned long long bundle;
    struct handle *context;
    gpupool_ticket ticket;
    const char *text;
    uint64_t id = 0;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&zKipi", as_context, &context, &text, &bundle, &hold_ms, &renew, &options.fd))
        return NULL;
    if (text && (failed = gpupool_ticket_parse(text, &ticket)))
        return raise_status(failed);
    options.ticket = text ? &ticket : NULL;
    options.bundle = bundle;
    options.hold_ms = hold_ms;
    options.flags = (options.fd >= 0 ? GPUPOOL_HOLD_WATCH : 0) | (renew ? GPUPOOL_HOLD_RENEW : 0);
    BLOCKING(failed, context->pool, gpupool_hold(context->pool, &options, &id));
    return failed ? NULL : PyLong_FromUnsignedLongLong(id);
}

static PyObject *core_end_hold(PyObject *module, PyObject *args)
{
    struct handle *context;
    unsigned long long id;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&K", as_context, &context, &id))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    gpupool_end_hold(context->pool, id);
    PyEval_RestoreThread(thread);
    return Py_NewRef(Py_None);
}

static int open_ticket(struct handle *allocation, const gpupool_ticket *ticket)
{
    gpupool_range range;

    int rc = gpupool_open_only(allocation->pool, ticket, &allocation->object, NULL);
    if (rc == GPUPOOL_OK)
        rc = gpupool_find(allocation->pool, allocation->object, &range);
    if (rc == GPUPOOL_OK)
        handle_locate(allocation, range.device, range.size);
    return rc;
}

static PyObject *core_open(PyObject *module, PyObject *args)
{
    struct handle *context;
    gpupool_ticket ticket;
    const char *text;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&s", as_context, &context, &text))
        return NULL;
    int failed = gpupool_ticket_parse(text, &ticket);
    if (failed)
        return raise_status(failed);
    struct handle *allocation = deferred_before_request(context, GPUPOOL_HOST) < 0 ? NULL : allocation_new(context);
    if (!allocation)
        return NULL;
    BLOCKING(failed, context->pool, open_ticket(allocation, &ticket));

    /* Only now do we know whether this call concerns a GPU. */
    if (!failed && allocation->uses_gpu)
        failed = deferred_before_request(context, allocation->device) < 0;
    return handle_result(allocation, failed);
}

/* After all the work queued so far, on whichever stream the memory was last used. */
static int copy(int device, bool upload, void *to, const void *from, size_t size)
{
    if (size == 0)
        return 0;
    if (device == GPUPOOL_HOST) {
        memmove(to, from, size);
        return 0;
    }
    return (int)(upload ? gpupool_upload : gpupool_download)(device, to, from, size);
}

/* `owner` is an argument only so that the memory lasts as long as the call. */
static PyObject *core_copy(PyObject *module, PyObject *args)
{
    int device, upload, failed;
    PyObject *owner;
    void *to, *from;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "OipO&O&O&", &owner, &device, &upload, as_pointer, &to, as_pointer, &from, as_size,
                          &size))
        return NULL;
    BLOCKING(failed, NULL, copy(device, upload, to, from, size));
    return none_unless(failed);
}

static PyObject *core_finish_device(PyObject *module, PyObject *args)
{
    struct handle *handle;
    int device;

    (void)module;
    if (!PyArg_ParseTuple(args, "O!i", handle_type, &handle, &device))
        return NULL;
    return none_unless(device_await(handle->pool, device));
}

static PyObject *core_follow_default_stream(PyObject *module, PyObject *args)
{
    gpupool_stream stream;
    int device, failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "iO&", &device, as_pointer, &stream))
        return NULL;
    BLOCKING(failed, NULL, gpupool_follow_default_stream(device, stream));
    return none_unless(failed);
}

/* Beside host memory, a stream is the current GPU's. */
bool stream_is_capturing(int device, gpupool_stream stream)
{
    int capturing = 0;

    if (device != GPUPOOL_HOST || gpupool_current_device(&device) == GPUPOOL_OK)
        gpupool_stream_is_capturing(device, stream, &capturing);
    return capturing;
}

static PyObject *core_is_capturing(PyObject *module, PyObject *args)
{
    gpupool_stream stream;
    int device;

    (void)module;
    if (!PyArg_ParseTuple(args, "iO&", &device, as_pointer, &stream))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool capturing = stream_is_capturing(device, stream);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(capturing);
}

PyMethodDef memory_functions[] = {{"alloc", core_alloc, METH_VARARGS},
                                  {"alloc_private", core_alloc_private, METH_O},
                                  {"find", core_find, METH_VARARGS},
                                  {"share", core_share, METH_VARARGS},
                                  {"hold", core_hold, METH_VARARGS},
                                  {"end_hold", core_end_hold, METH_VARARGS},
                                  {"open", core_open, METH_VARARGS},
                                  {"copy", core_copy, METH_VARARGS},
                                  {"finish_device", core_finish_device, METH_VARARGS},
                                  {"follow_default_stream", core_follow_default_stream, METH_VARARGS},
                                  {"is_capturing", core_is_capturing, METH_VARARGS},
                                  {0}};
