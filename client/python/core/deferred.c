/*
 * Objects whose last reference has gone, but which cannot be ended yet.
 *
 * Ending a bundle, a producer, a consumer, a cell or a context that has used a GPU takes a wait for all GPU work. That
 * wait spoils any graph capture in the process, and a finaliser runs at any time, on any thread. So the finaliser only
 * puts the handle on a list here, and a later call of the program's ends it.
 *
 * A handle holds its parent until it is finalised, so children enter the list before their parents, and are ended
 * first. Nothing on the list is a Python object any more: it is ended and freed without the GIL.
 *
 * Lock order: `ending`, then a party's locks or `lists`. Nobody waits for the GIL while holding one of them.
 */
#include "client/python/core/core.h"

static pthread_mutex_t ending = PTHREAD_MUTEX_INITIALIZER; /* held while handles are ended, which keeps their order */
static pthread_mutex_t lists = PTHREAD_MUTEX_INITIALIZER;  /* guards the next two, and is never held for long */
static struct list deferred = {&deferred, &deferred};      /* by handle.deferred_link */
static struct list contexts = {&contexts, &contexts};      /* those that use a GPU, by handle.context_link */
static atomic_size_t n_deferred;                           /* includes those that are being ended */
static _Thread_local unsigned n_deferred_here;             /* ever, by this thread */

/* ---- The lists ---- */

static void count(const struct handle *handle, int64_t sign)
{
    if (handle->device != GPUPOOL_HOST && handle->bytes > 0)
        gpupool_count_deferred(handle->pool, handle->device, sign * (int64_t)handle->bytes);
}

void deferred_add(struct handle *handle)
{
    handle->dropped_by = pthread_self();
    count(handle, 1);
    n_deferred_here++;
    n_deferred++;
    pthread_mutex_lock(&lists);
    handle->moment = gpupool_moment();
    list_append(&deferred, &handle->deferred_link);
    pthread_mutex_unlock(&lists);
}

void deferred_watch_context(struct handle *context)
{
    pthread_mutex_lock(&lists);
    list_append(&contexts, &context->context_link);
    pthread_mutex_unlock(&lists);
}

static void move_all(struct list *to, struct list *from)
{
    while (!list_is_empty(from))
        list_append(to, list_shift(from));
}

static bool is_on(struct list *list, const struct handle *wanted)
{
    list_for_each(struct handle, handle, list, deferred_link)
        if (handle == wanted)
            return true;
    return false;
}

/* ---- Ending, without the GIL ---- */

static void end_and_free(struct handle *handle)
{
    if (handle->kind == HANDLE_CONTEXT) {
        pthread_mutex_lock(&lists);
        list_remove(&handle->context_link);
        pthread_mutex_unlock(&lists);
    }
    count(handle, -1);
    handle->end(handle);
    free(handle);
    n_deferred--;
}

/*
 * If the wait has failed, kernels may still use the cells and copies. So they stay for the next attempt, unless their
 * parent is about to be closed. Closing tries the wait again by itself.
 */
static void end_batch(struct list *batch, bool has_waited, struct list *kept)
{
    while (!list_is_empty(batch)) {
        struct handle *handle = list_pop(batch, struct handle, deferred_link);
        bool is_part = handle->kind == HANDLE_CELL || handle->kind == HANDLE_COPY;

        if (is_part && !has_waited && !is_on(batch, handle->parent))
            list_append(kept, &handle->deferred_link);
        else
            end_and_free(handle);
    }
}

/* The wait comes first, with no lock held and nothing taken off the list, so that it can be given up. */
int deferred_end_all(void)
{
    struct list batch = {&batch, &batch}, kept = {&kept, &kept};
    uint64_t moment;

    if (n_deferred == 0)
        return 0;
    int rc = gpupool_finish_work(&moment);
    if (rc == GPUPOOL_E_INTERRUPTED)
        return rc;
    pthread_mutex_lock(&ending);
    pthread_mutex_lock(&lists);
    while (!list_is_empty(&deferred) && container_of(deferred.next, struct handle, deferred_link)->moment < moment)
        list_append(&batch, list_shift(&deferred));
    pthread_mutex_unlock(&lists);

    end_batch(&batch, rc == GPUPOOL_OK, &kept);

    pthread_mutex_lock(&lists);
    move_all(&kept, &deferred); /* the kept cells stay ahead of parents that have come meanwhile */
    move_all(&deferred, &kept);
    pthread_mutex_unlock(&lists);
    pthread_mutex_unlock(&ending);
    return 0;
}

static struct list *next_context(const struct list *link)
{
    pthread_mutex_lock(&lists);
    struct list *next = link->next;
    pthread_mutex_unlock(&lists);
    return next == &contexts ? NULL : next;
}

/* Any other failure may be that of another GPU, and is no reason to fail the call that only wanted room. */
static int only_interrupt(int rc)
{
    return rc == GPUPOOL_E_INTERRUPTED ? rc : 0;
}

static int complete_frees(struct handle *context, bool even_if_not_due)
{
    if (!even_if_not_due || !atomic_exchange(&context->has_freed, false))
        return only_interrupt(gpupool_catch_up(context->pool));

    int rc = gpupool_synchronize(context->pool);
    if (rc != GPUPOOL_OK)
        context->has_freed = true;
    return only_interrupt(rc);
}

static int make_room(bool even_if_not_due)
{
    int rc = deferred_end_all();

    /* The lock keeps the contexts alive. Whoever has it may be waiting for a long kernel, and we need not join in. */
    if (rc != 0 || pthread_mutex_trylock(&ending) != 0)
        return rc;
    for (struct list *link = next_context(&contexts); link && rc == 0; link = next_context(link))
        rc = complete_frees(container_of(link, struct handle, context_link), even_if_not_due);
    pthread_mutex_unlock(&ending);
    return rc;
}

int deferred_make_room(void)
{
    return make_room(false);
}

static int make_all_room(void)
{
    return make_room(true);
}

/* ---- Which calls end them, with the GIL ---- */

static PyObject *capture_probe;

static PyObject *core_set_capture_probe(PyObject *module, PyObject *function)
{
    (void)module;
    capture_probe = Py_NewRef(function);
    return Py_NewRef(Py_None);
}

/* 1 if a stream that Python knows of is being captured into a graph, else 0, or -1 with an exception. */
static int capture_is_known(void)
{
    PyObject *answer = capture_probe ? PyObject_CallNoArgs(capture_probe) : Py_NewRef(Py_False);
    int known = answer ? PyObject_IsTrue(answer) : -1;

    Py_XDECREF(answer);
    return known;
}

/* Returns 1 if a capture has put the work off, else 0, or -1 with an exception. */
static int run_work(int (*work)(void), bool only_if_brief)
{
    int capturing = capture_is_known(), failed = 0;

    if (capturing == 0)
        BLOCKING_WITH(failed, work(), .only_if_brief = only_if_brief);
    return failed ? -1 : capturing;
}

/* After Ctrl-C has ended one wait, the blocks that are being left do not each begin it again. */
static int run_for_close(int (*work)(void))
{
    return run_work(work, gpu_wait_was_given_up());
}

/*
 * A thread that only moves cells or uses the host may run beside another thread's capture, which we cannot see. So it
 * waits for the GPU only when it has a reason of its own:
 *  - A cell of its channel has been dropped, and the channel may be stuck without it.
 *  - It has dropped a cell itself, and may now wait for something that the cell's producer has yet to do.
 *  - It has dropped something itself, and this call concerns a GPU.
 */
static bool is_due(Py_hash_t channel, bool on_gpu)
{
    bool due = false;

    if (n_deferred == 0)
        return false;
    pthread_mutex_lock(&lists);
    list_for_each(struct handle, handle, &deferred, deferred_link) {
        bool is_ours = pthread_equal(handle->dropped_by, pthread_self());
        due |= handle->kind == HANDLE_CELL ? is_ours || handle->channel == channel : is_ours && on_gpu;
    }
    pthread_mutex_unlock(&lists);
    return due;
}

int deferred_before_using(const struct handle *handle)
{
    return is_due(handle->channel, handle->uses_gpu) && run_work(deferred_end_all, false) < 0 ? -1 : 0;
}

static int before_request(struct handle *context, int device, int (*work)(void))
{
    if (device == GPUPOOL_HOST)
        return is_due(NO_CHANNEL, false) ? run_work(deferred_end_all, false) : 0;
    if (device != ANY_DEVICE)
        handle_uses_gpu(context);
    else if (!next_context(&contexts))
        return 0;
    return run_work(work, false);
}

int deferred_before_request(struct handle *context, int device)
{
    return before_request(context, device, deferred_make_room);
}

int deferred_before_load(struct handle *context, int device)
{
    return before_request(context, device, make_all_room);
}

static PyObject *core_end_deferred(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return none_unless(n_deferred > 0 && run_for_close(deferred_end_all) < 0);
}

/* What a buffer's close() does in place of a wait for each free. */
static int catch_up(gpupool *pool)
{
    int capturing = capture_is_known(), failed = 0;

    if (capturing == 0)
        BLOCKING_WITH(failed, only_interrupt(gpupool_catch_up(pool)), .only_if_brief = gpu_wait_was_given_up());
    return failed ? -1 : capturing;
}

/* close(): clears holder._held. That is the program's own call, so what the finalisers defer in it is ended at once. */
static PyObject *core_let_go(PyObject *module, PyObject *holder)
{
    PyObject *held = PyObject_GetAttrString(holder, "_held");

    (void)module;
    if (!held || !Py_IS_TYPE(held, handle_type))
        return held;
    struct handle *handle = (struct handle *)held;
    bool on_gpu = handle->uses_gpu && !gpupool_is_forked(handle->pool), is_buffer = handle->kind == HANDLE_ALLOCATION;
    struct handle *context = on_gpu && is_buffer ? (struct handle *)Py_NewRef(&handle->parent->base) : NULL;
    Py_hash_t channel = handle->channel;
    unsigned before = n_deferred_here;

    int rc = PyObject_SetAttrString(holder, "_held", Py_None);
    Py_DECREF(held);
    if (context && rc == 0)
        rc = catch_up(context->pool);
    Py_XDECREF((PyObject *)context);
    if (rc == 0 && (n_deferred_here != before || (on_gpu && is_due(channel, true))))
        rc = run_for_close(deferred_end_all);
    return none_unless(rc < 0);
}

PyMethodDef deferred_functions[] = {{"end_deferred", core_end_deferred, METH_NOARGS},
                                    {"let_go", core_let_go, METH_O},
                                    {"set_capture_probe", core_set_capture_probe, METH_O},
                                    {0}};

/* ---- Fork and exit ---- */

/* The handles are the parent's, and the locks may have been held by threads that the child does not have. */
static void forget_in_child(void)
{
    pthread_mutex_init(&ending, NULL);
    pthread_mutex_init(&lists, NULL);
    list_init(&deferred);
    list_init(&contexts);
    n_deferred = 0;
}

/* Python has taken its handlers away by now, so Ctrl-C ends this wait together with the process. */
static void end_at_exit(void)
{
    deferred_end_all();
}

int deferred_start(void)
{
    if (pthread_atfork(NULL, NULL, forget_in_child) != 0) {
        PyErr_NoMemory();
        return -1;
    }
    /* Closing a producer completes its asynchronous sends. If Python has no room for this, the daemon cleans up. */
    Py_AtExit(end_at_exit);
    return 0;
}
