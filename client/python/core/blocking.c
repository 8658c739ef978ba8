/*
 * Waiting for the daemon without the GIL, and ending the wait on Ctrl-C. Python only notes a signal, and handles it
 * when the main thread next runs. So for the length of a call, a handler in front of Python's interrupts the context.
 */
#include "client/python/core/core.h"

#include <signal.h>

static const int signals[] = {SIGINT, SIGTERM};

static unsigned long main_thread;
static struct sigaction previous[ARRAY_SIZE(signals)];
static bool relayed[ARRAY_SIZE(signals)];
static _Atomic(gpupool *) waiting_on;
static atomic_int relays_running;
static atomic_bool signalled;

static void relay(int number)
{
    relays_running++;
    previous[number == signals[0] ? 0 : 1].sa_handler(number);
    gpupool_interrupt(waiting_on);
    signalled = true;
    relays_running--;
}

static void restore_handlers(void)
{
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
        if (relayed[i])
            sigaction(signals[i], &previous[i], NULL);
        relayed[i] = false;
    }
}

static void start_relaying(gpupool *pool)
{
    waiting_on = pool;
    for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
        sigaction(signals[i], NULL, &previous[i]);
        struct sigaction action = previous[i];
        relayed[i] = !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
        action.sa_handler = relay;
        if (relayed[i])
            sigaction(signals[i], &action, NULL);
    }
}

static void stop_relaying(void)
{
    gpupool *pool = atomic_exchange(&waiting_on, NULL);

    restore_handlers();
    while (relays_running > 0) /* on another thread, which may still use the context */
        sched_yield();

    /* An interrupt that came too late for this call must not end the next. */
    if (atomic_exchange(&signalled, false) && pool)
        gpupool_cancel_interrupt(pool);
}

bool is_main_thread(void)
{
    return PyThread_get_thread_ident() == main_thread;
}

PyThreadState *blocking_begin(gpupool *pool)
{
    if (pool && is_main_thread())
        start_relaying(pool);
    return PyEval_SaveThread();
}

bool blocking_end(PyThreadState *thread, int *status)
{
    if (is_main_thread())
        stop_relaying();
    PyEval_RestoreThread(thread);

    /* The interrupt also ends the waits of other threads, which go on. */
    if (*status == GPUPOOL_E_INTERRUPTED)
        return PyErr_CheckSignals() == 0;
    if (*status != GPUPOOL_OK)
        raise_status(*status);
    return false;
}

int remaining_ms(uint64_t deadline)
{
    return (int)timeout_until(deadline);
}

PyObject *text_from(const char *text)
{
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace") : Py_NewRef(Py_None);
}

PyObject *list_of(const void *items, size_t count, size_t item_size, PyObject *(*convert)(const void *))
{
    PyObject *list = PyList_New((Py_ssize_t)count);

    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = convert((const char *)items + i * item_size);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *raise_status(int status)
{
    PyObject *sentence = text_from(gpupool_last_error());
    PyObject *errors = sentence ? PyImport_ImportModule("gpupool._errors") : NULL;
    PyObject *error = errors ? PyObject_CallMethod(errors, "from_status", "iO", status, sentence) : NULL;

    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(sentence);
    return NULL;
}

/* Also after a fork, which another thread may have made while the main thread was in a call. */
static PyObject *core_set_main_thread(PyObject *module, PyObject *ident)
{
    (void)module;
    restore_handlers();
    relays_running = 0;
    main_thread = PyLong_AsUnsignedLong(ident);
    return none_unless(PyErr_Occurred() != NULL);
}

static PyObject *core_last_error(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return text_from(gpupool_last_error());
}

PyMethodDef blocking_functions[] = {
    {"set_main_thread", core_set_main_thread, METH_O}, {"last_error", core_last_error, METH_NOARGS}, {0}};
