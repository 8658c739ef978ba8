/* Contexts and their devices. */
#include "client/python/core/core.h"

enum {
    MAX_DEVICES = 257
};

static void end_context(struct handle *handle)
{
    gpupool_disconnect(handle->pool);
    events_release(handle->events);
}

static PyObject *core_connect(PyObject *module, PyObject *args)
{
    gpupool_options options = {.struct_size = sizeof(options)};
    struct event_queue *events = NULL;
    PyObject *queue;
    int sharing;

    (void)module;
    if (!PyArg_ParseTuple(args, "yziiO", &options.socket_path, &options.label, &sharing, &options.alloc_timeout_ms,
                          &queue) ||
        (!Py_IsNone(queue) && !as_events(queue, &events)))
        return NULL;
    options.sharing = (gpupool_sharing)sharing;

    /* A context can be started only once, so each attempt has its own. */
    for (;;) {
        struct handle *context = handle_new(HANDLE_CONTEXT, NULL, end_context);
        if (!context)
            return NULL;
        context->object = context->pool = gpupool_context_new();
        if (!context->pool) {
            Py_DECREF(&context->base);
            return PyErr_NoMemory();
        }
        context->events = events;
        if (events)
            events_subscribe(events, &options);
        PyThreadState *thread = blocking_begin(context->pool);
        int failed = gpupool_context_start(context->pool, &options);
        if (!blocking_end(thread, &failed))
            return handle_result(context, failed);
        Py_DECREF(&context->base);
    }
}

static PyObject *device_to_tuple(const void *item)
{
    const gpupool_device_info *info = item;

    return Py_BuildValue("iO&KK", info->device, text_from, info->name, (unsigned long long)info->size,
                         (unsigned long long)info->limit);
}

static PyObject *core_devices(PyObject *module, PyObject *object)
{
    gpupool_device_info devices[MAX_DEVICES];
    struct handle *context;
    size_t count;
    int failed;

    (void)module;
    if (!as_context(object, &context))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_devices(context->pool, devices, MAX_DEVICES, &count));
    return failed ? NULL : list_of(devices, min_u64(count, MAX_DEVICES), sizeof(*devices), device_to_tuple);
}

static PyObject *core_current_gpu(PyObject *module, PyObject *unused)
{
    int device, failed;

    (void)module, (void)unused;
    BLOCKING(failed, NULL, gpupool_current_device(&device));
    return failed ? NULL : PyLong_FromLong(device);
}

static PyObject *core_mem_info(PyObject *module, PyObject *args)
{
    struct handle *context;
    size_t available, limit;
    int device, failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&i", as_context, &context, &device))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_mem_info(context->pool, device, &available, &limit));
    return failed ? NULL : Py_BuildValue("KK", (unsigned long long)available, (unsigned long long)limit);
}

static PyObject *core_tenant(PyObject *module, PyObject *object)
{
    struct handle *context;
    uint32_t id;
    int failed;

    (void)module;
    if (!as_context(object, &context))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_tenant(context->pool, &id));
    return failed ? NULL : PyLong_FromUnsignedLong(id);
}

static PyObject *core_tenant_name(PyObject *module, PyObject *args)
{
    char name[GPUPOOL_MAX_TENANT_NAME + 1];
    struct handle *context;
    unsigned id;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&I", as_context, &context, &id))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_tenant_name(context->pool, id, name));
    return failed ? NULL : PyUnicode_FromString(name);
}

static PyObject *core_trim(PyObject *module, PyObject *object)
{
    struct handle *context;
    int failed;

    (void)module;
    if (!as_context(object, &context))
        return NULL;

    /* Handing GPU memory back takes a wait for all GPU work. */
    int capturing = deferred_before_request(context, ANY_DEVICE);
    if (capturing < 0 || (capturing && context->uses_gpu))
        return none_unless(capturing < 0);
    BLOCKING(failed, context->pool, gpupool_trim(context->pool));
    return none_unless(failed);
}

PyObject *call_by_name(PyObject *args, gpupool_status (*call)(gpupool *, const char *))
{
    struct handle *context;
    const char *name;
    int failed;

    if (!PyArg_ParseTuple(args, "O&s", as_context, &context, &name))
        return NULL;
    if (deferred_before_request(context, ANY_DEVICE) < 0) /* a dropped handle would count as a reader, or a party */
        return NULL;
    BLOCKING(failed, context->pool, call(context->pool, name));
    return none_unless(failed);
}

PyMethodDef context_functions[] = {{"connect", core_connect, METH_VARARGS},
                                   {"devices", core_devices, METH_O},
                                   {"current_gpu", core_current_gpu, METH_NOARGS},
                                   {"mem_info", core_mem_info, METH_VARARGS},
                                   {"tenant", core_tenant, METH_O},
                                   {"tenant_name", core_tenant_name, METH_VARARGS},
                                   {"trim", core_trim, METH_O},
                                   {0}};
