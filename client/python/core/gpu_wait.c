/*
 * Waiting for the GPU's own work so that a signal handler can end the wait. On the main thread, which alone runs
 * handlers, the library cuts the wait into slices: see gpupool_keep_mark(). A call that outlasts the first has had no
 * effect and holds no lock. So handlers can run while we poll its mark, and may themselves call the package.
 */
#include "client/python/core/core.h"

static _Atomic uint64_t given_up_at; /* a moment; 0 for never */
static bool last_was_given_up;       /* the main thread's */

void gpu_wait_begin(struct gpu_wait *wait)
{
    wait->thread = blocking_begin(wait->pool);
    gpupool_keep_mark(&wait->mark, is_main_thread());
}

/* Returns false if a handler has raised. */
static bool await_mark(gpupool_mark *mark)
{
    while (gpupool_mark_is_pending(mark)) {
        PyThreadState *thread = PyEval_SaveThread();
        gpupool_mark_poll(mark);
        PyEval_RestoreThread(thread);
        if (PyErr_CheckSignals() < 0) {
            given_up_at = gpupool_moment();
            last_was_given_up = true;
            return false;
        }
    }
    return true;
}

/* Any driver call may wait for another thread's, so none is made with the GIL. */
static void drop_mark(struct gpu_wait *wait)
{
    PyThreadState *thread = PyEval_SaveThread();

    gpupool_mark_free(wait->mark);
    wait->mark = NULL;
    PyEval_RestoreThread(thread);
}

bool gpu_wait_end(struct gpu_wait *wait, int *status)
{
    bool slice_has_ended = *status == GPUPOOL_E_INTERRUPTED && gpupool_mark_is_pending(wait->mark);

    gpupool_keep_mark(NULL, 0);
    if (!slice_has_ended) {
        if (wait->mark && !gpupool_mark_is_pending(wait->mark) && is_main_thread())
            last_was_given_up = false;
        gpupool_mark_free(wait->mark);
        wait->mark = NULL;
        bool again = blocking_end(wait->thread, status);
        if (again && wait->cannot_restart)
            raise_status(*status);
        return again && !wait->cannot_restart;
    }

    blocking_end(wait->thread, &(int){GPUPOOL_OK});
    if (wait->only_if_brief)
        *status = GPUPOOL_OK;
    else if (await_mark(wait->mark))
        return true;
    drop_mark(wait);
    return false;
}

bool gpu_wait_given_up_since(uint64_t moment)
{
    return given_up_at > moment;
}

bool gpu_wait_was_given_up(void)
{
    return is_main_thread() && last_was_given_up;
}
