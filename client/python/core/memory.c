/* Allocations, tickets, and copying and ordering on any memory. */
#include "client/python/core/core.h"

int device_finish(gpupool *pool, int device)
{
    return device == GPUPOOL_HOST ? GPUPOOL_OK : (int)gpupool_synchronize(pool);
}

/* A view may have been used on any stream. */
static void end_allocation(struct handle *handle)
{
    gpupool_free_deferred(handle->pool, handle->object);
}

static PyObject *core_alloc(PyObject *module, PyObject *args)
{
    struct handle *context;
    int device, failed;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&iO&", as_context, &context, &device, as_size, &size))
        return NULL;
    struct handle *allocation = handle_new(HANDLE_ALLOCATION, context, end_allocation);
    if (!allocation)
        return NULL;
    BLOCKING(failed, context->pool, gpupool_alloc_ready(context->pool, device, size, 0, &allocation->object));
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
    struct handle *allocation = handle_new(HANDLE_ALLOCATION, context, end_allocation);
    if (!allocation)
        return NULL;
    BLOCKING(failed, context->pool, gpupool_open(context->pool, &ticket, &allocation->object, NULL));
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
    int device, upload;
    PyObject *owner;
    void *to, *from;
    size_t size;

    (void)module;
    if (!PyArg_ParseTuple(args, "OipO&O&O&", &owner, &device, &upload, as_pointer, &to, as_pointer, &from, as_size,
                          &size))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int rc = copy(device, upload, to, from, size);
    PyEval_RestoreThread(thread);
    return rc != 0 ? raise_status(rc) : Py_NewRef(Py_None);
}

static PyObject *core_finish_device(PyObject *module, PyObject *args)
{
    struct handle *handle;
    int device, failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O!i", handle_type, &handle, &device))
        return NULL;
    BLOCKING(failed, NULL, device_finish(handle->pool, device));
    return none_unless(failed);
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

PyMethodDef memory_functions[] = {{"alloc", core_alloc, METH_VARARGS},
                                  {"find", core_find, METH_VARARGS},
                                  {"share", core_share, METH_VARARGS},
                                  {"open", core_open, METH_VARARGS},
                                  {"copy", core_copy, METH_VARARGS},
                                  {"finish_device", core_finish_device, METH_VARARGS},
                                  {"follow_default_stream", core_follow_default_stream, METH_VARARGS},
                                  {0}};
