/*
 * Waking and sleeping. Python can raise KeyboardInterrupt as soon as a call has returned, before its result is stored.
 * So these calls themselves keep the caller's list of the bundles whose wake it has yet to end.
 */
#include "client/python/core/core.h"

enum {
    MAX_STREAMS = 256
};

/* ---- Waking ---- */

struct wake {
    struct handle *context;
    gpupool_bundle *bundles[GPUPOOL_MAX_WAKE];
    size_t count;
    gpupool_wake_options options;
    bool woken;
};

static int as_wake(PyObject *tuple, struct wake *wake)
{
    Py_ssize_t count = PyTuple_Size(tuple);
    struct handle *bundle;

    if (count < 1 || count > GPUPOOL_MAX_WAKE) {
        gpupool_set_last_error("one block wakes from 1 to 256 bundles");
        raise_status(GPUPOOL_E_INVALID);
        return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (!as_bundle(PyTuple_GetItem(tuple, i), &bundle))
            return 0;
        if (i > 0 && bundle->parent != wake->context) {
            gpupool_set_last_error("these bundles were opened through different connections, so they cannot be woken "
                                   "at one step; open them all with the same pool");
            raise_status(GPUPOOL_E_INVALID);
            return 0;
        }
        wake->context = bundle->parent;
        wake->bundles[i] = bundle->object;
    }
    wake->count = (size_t)count;
    wake->options = (gpupool_wake_options){.struct_size = sizeof(wake->options)};
    wake->woken = false;
    return 1;
}

static PyObject *note_woken(const struct wake *wake, PyObject *bundles, PyObject *awake)
{
    if (wake->woken && PyList_SetSlice(awake, 0, 0, bundles) < 0)
        return NULL;
    return PyBool_FromLong(wake->woken);
}

static PyObject *core_bundle_wake_at_once(PyObject *module, PyObject *args)
{
    PyObject *bundles, *awake;
    unsigned long long owner;
    struct wake wake;

    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!K", &PyTuple_Type, &bundles, &PyList_Type, &awake, &owner) ||
        !as_wake(bundles, &wake))
        return NULL;
    wake.options.owner = owner;
    wake.options.flags = GPUPOOL_WAKE_AT_ONCE;
    /* It waits for nothing, and taking the GIL back from a busy thread would take milliseconds. */
    int rc = gpupool_bundle_wake_for(wake.bundles, wake.count, &wake.options);
    wake.woken = rc == GPUPOOL_OK;
    return wake.woken || rc == GPUPOOL_E_ASLEEP ? note_woken(&wake, bundles, awake) : raise_status(rc);
}

static int is_cancelled(void *flag)
{
    return __atomic_load_n((char *)flag, __ATOMIC_RELAXED);
}

static int wait_for_turn(struct wake *wake, uint64_t deadline)
{
    wake->options.timeout_ms = remaining_ms(deadline);
    int rc = gpupool_bundle_wake_for(wake->bundles, wake->count, &wake->options);
    wake->woken = rc == GPUPOOL_OK;
    return rc == GPUPOOL_E_INTERRUPTED && is_cancelled(wake->options.arg) ? GPUPOOL_OK : rc;
}

static PyObject *core_bundle_wake(PyObject *module, PyObject *args)
{
    PyObject *bundles, *awake, *cancel;
    unsigned long long owner;
    int timeout_ms, failed;
    struct wake wake;

    (void)module;
    if (!PyArg_ParseTuple(args, "O!O!KiY", &PyTuple_Type, &bundles, &PyList_Type, &awake, &owner, &timeout_ms,
                          &cancel) ||
        !as_wake(bundles, &wake))
        return NULL;
    if (deferred_before_load(wake.context, ANY_DEVICE) < 0) /* a dropped handle would keep its bundle in place */
        return NULL;
    wake.options.owner = owner;
    wake.options.should_cancel = is_cancelled;
    wake.options.arg = PyByteArray_AsString(cancel);
    uint64_t deadline = deadline_after(timeout_ms);
    BLOCKING(failed, wake.context->pool, wait_for_turn(&wake, deadline));
    return failed ? NULL : note_woken(&wake, bundles, awake);
}

/* ---- Sleeping ---- */

struct sleep {
    struct handle *bundle;
    uint64_t owner;
    struct {
        int device;
        gpupool_stream handle;
    } streams[MAX_STREAMS];
    size_t n_streams;
    bool wake_has_ended;
};

static int as_streams(PyObject *list, struct sleep *sleep)
{
    PyObject *owner;

    sleep->n_streams = min_u64((uint64_t)PyList_Size(list), MAX_STREAMS);
    for (size_t i = 0; i < sleep->n_streams; i++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, (Py_ssize_t)i), "iO&O", &sleep->streams[i].device, as_pointer,
                              &sleep->streams[i].handle, &owner))
            return 0;
    return 1;
}

/* The streams are asked here, and not in Python, so that no wait for the GIL comes between the answer and the sleep. */
static int sleep_unless_capturing(struct sleep *sleep)
{
    gpupool_bundle *bundle = sleep->bundle->object;

    for (size_t i = 0; i < sleep->n_streams; i++)
        if (stream_is_capturing(sleep->streams[i].device, sleep->streams[i].handle))
            return GPUPOOL_OK;

    /* An interrupted sleep has left the handle awake. Another sleep alone could end the wake of another thread. */
    gpupool_wake_options again = {.struct_size = sizeof(again), .owner = sleep->owner, .flags = GPUPOOL_WAKE_AT_ONCE};
    if (sleep->wake_has_ended && gpupool_bundle_wake_for(&bundle, 1, &again) != GPUPOOL_OK)
        return GPUPOOL_OK;

    sleep->wake_has_ended = true;
    int rc = gpupool_bundle_sleep_for(bundle, sleep->owner);
    if (!sleep->bundle->has_slept && gpupool_bundle_is_asleep(bundle))
        sleep->bundle->has_slept = true;
    return rc;
}

static PyObject *core_bundle_sleep(PyObject *module, PyObject *args)
{
    PyObject *awake, *streams;
    unsigned long long owner;
    struct sleep sleep;
    int failed = 0;

    (void)module;
    if (!PyArg_ParseTuple(args, "O!KO!", &PyList_Type, &awake, &owner, &PyList_Type, &streams) ||
        !as_streams(streams, &sleep))
        return NULL;
    PyObject *first = PyList_GetItem(awake, 0);
    if (!first || !as_bundle(first, &sleep.bundle))
        return NULL;
    sleep.owner = owner;
    sleep.wake_has_ended = false;

    if (gpupool_is_forked(sleep.bundle->pool)) {
        sleep.wake_has_ended = true; /* it is the parent's to end */
    } else if (!sleep.bundle->has_slept) {
        BLOCKING(failed, sleep.bundle->pool, sleep_unless_capturing(&sleep));
    } else {
        /* Only the first sleep waits for the daemon. The others save the system calls that relay Ctrl-C. */
        PyThreadState *thread = PyEval_SaveThread();
        failed = sleep_unless_capturing(&sleep);
        PyEval_RestoreThread(thread);
        if (failed)
            raise_status(failed);
    }
    if (sleep.wake_has_ended && PyList_SetSlice(awake, 0, 1, NULL) < 0)
        return NULL;
    return failed ? NULL : PyBool_FromLong(sleep.wake_has_ended);
}

static PyObject *core_bundle_is_asleep(PyObject *module, PyObject *object)
{
    struct handle *bundle;

    (void)module;
    return as_bundle(object, &bundle) ? PyBool_FromLong(gpupool_bundle_is_asleep(bundle->object)) : NULL;
}

/* ---- Copying ---- */

static void end_copy(struct handle *copy)
{
    gpupool_bundle_end_copy(copy->object);
}

/* A copy whose wait was given up may still be running. Only a sleep that is yet to come would wait for it. */
static void defer_running_copy(struct handle *copy)
{
    if (gpu_wait_given_up_since(copy->moment) && gpupool_bundle_is_asleep(copy->object))
        handle_uses_gpu(copy);
}

static PyObject *core_bundle_begin_copy(PyObject *module, PyObject *object)
{
    struct handle *bundle;

    (void)module;
    struct handle *copy = as_bundle(object, &bundle) ? handle_new(HANDLE_COPY, bundle, end_copy) : NULL;
    if (!copy)
        return NULL;
    copy->moment = gpupool_moment();
    copy->end_without_waiting = defer_running_copy;
    int rc = gpupool_bundle_begin_copy(bundle->object);
    if (rc == GPUPOOL_OK)
        copy->object = bundle->object;
    else
        raise_status(rc);
    return handle_result(copy, rc);
}

PyMethodDef residence_functions[] = {{"bundle_wake_at_once", core_bundle_wake_at_once, METH_VARARGS},
                                     {"bundle_wake", core_bundle_wake, METH_VARARGS},
                                     {"bundle_sleep", core_bundle_sleep, METH_VARARGS},
                                     {"bundle_is_asleep", core_bundle_is_asleep, METH_O},
                                     {"bundle_begin_copy", core_bundle_begin_copy, METH_O},
                                     {0}};
