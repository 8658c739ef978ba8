#include "client/lib/fence/barrier.h"

#include <stdlib.h>

#include "client/lib/fence/mark.h"

typedef int visit_fn(const struct gpu_context *context, void *arg, struct error *err);

/* Goes on after a failure, so that one broken GPU does not leave the others' work running. */
static int for_each_context(visit_fn *visit, void *arg, struct error *err)
{
    int count = gpu_count_if_loaded(), first_failure = 0;
    struct error later;

    /* The step after the last GPU is for the current context. */
    for (int step = 0; count > 0 && step <= count; step++) {
        struct error *why = first_failure ? &later : err;
        bool is_current = step == count;
        struct gpu_context context;
        struct gpu *gpu;

        int rc = gpu_by_ordinal(step % count, &gpu, why);
        if (rc == 0)
            rc = is_current ? gpu->ops->current_context(&context, why)
                            : gpu->ops->primary_context(gpu, false, &context, why);
        if (rc == 0 && context.id != 0 && !(is_current && context.primary))
            rc = visit(&context, arg, why);
        first_failure = first_failure ? first_failure : rc;
    }
    return first_failure;
}

static int wait_for(const struct gpu_context *context, void *arg, struct error *err)
{
    (void)arg;
    return context->gpu->ops->context_sync(context, err);
}

int barrier_wait_anew(struct error *err)
{
    return for_each_context(wait_for, NULL, err);
}

int barrier_wait(struct error *err)
{
    return mark_shows_all_done() ? 0 : barrier_wait_anew(err);
}

bool barrier_covers_created_context(struct gpu *gpu)
{
    struct gpu_context context;
    struct error ignored;

    return gpu->ops->current_context(&context, &ignored) == 0 && context.id != 0 && context.gpu == gpu &&
           !context.primary;
}

static int check_capture(const struct gpu_context *context, void *arg, struct error *err)
{
    bool capturing = false;

    (void)arg;
    int rc = context->gpu->ops->stream_is_capturing(&(struct gpu_stream){.context = *context}, &capturing, err);
    if (rc == 0 && capturing)
        return error_set(err, GPUPOOL_E_INVALID,
                         "memory cannot be handed back while a CUDA graph is being captured; try again after it");
    return rc;
}

int barrier_check_capture(struct error *err)
{
    return for_each_context(check_capture, NULL, err);
}

static int add_to_mark(const struct gpu_context *context, void *mark, struct error *err)
{
    int rc = check_capture(context, NULL, err);

    if (rc == 0)
        mark_add_context(mark, context);
    return rc;
}

static struct gpupool_mark *mark_all_work(void)
{
    struct gpupool_mark *mark = mark_renew(true, (unsigned)gpu_count_if_loaded() + 1);
    struct error ignored;

    if (mark && (!marks_are_polled() || for_each_context(add_to_mark, mark, &ignored) != 0))
        mark->has_gaps = true;
    return mark;
}

int barrier_await(uint64_t *moment, struct error *err)
{
    struct gpupool_mark *mark = mark_find(true, *moment);

    /* With no driver there is no work, and one that is loaded meanwhile would overfill the mark. */
    if (!mark && gpu_count_if_loaded() > 0)
        mark = mark_all_work();
    *moment = mark ? mark->moment : moment_now();
    if (!mark)
        return barrier_wait_anew(err);

    int rc = mark_wait(mark, err);
    if (rc == 0 && mark->has_gaps)
        rc = barrier_wait_anew(err);
    mark->has_gaps &= rc != 0;
    return rc;
}

int barrier_await_ahead(struct error *err)
{
    struct error failure;

    if (!marks_are_polled() || barrier_await(&(uint64_t){0}, &failure) != GPUPOOL_E_INTERRUPTED)
        return 0;
    return error_set(err, GPUPOOL_E_INTERRUPTED, "%s", failure.text);
}

static int record_in(const struct gpu_context *context, void *arg, struct error *err)
{
    struct barrier_fence *fence = arg;

    int rc = check_capture(context, NULL, err);
    if (rc != 0 || !context->primary)
        return rc != 0 ? rc : wait_for(context, NULL, err);
    return context->gpu->ops->event_record_all(&fence->events[context->gpu->ordinal], context, err);
}

int barrier_record(struct barrier_fence *fence, struct error *err)
{
    int count = gpu_count_if_loaded();

    if (!fence->events && count > 0) {
        fence->events = calloc((size_t)count, sizeof(*fence->events));
        if (!fence->events)
            return error_no_heap(err);
        fence->n_events = count;
    }
    return for_each_context(record_in, fence, err);
}

/* An error that comes again is one that has ended the context's work for good, such as a kernel's fault. */
static bool has_passed(const struct gpu_event *event)
{
    struct error ignored;
    bool done;

    for (int attempt = 0; event->handle && attempt < 2; attempt++)
        if (event->context.gpu->ops->event_query(event, &done, &ignored) == 0)
            return done;
    return true;
}

bool barrier_has_passed(const struct barrier_fence *fence)
{
    for (int i = 0; i < fence->n_events; i++)
        if (!has_passed(&fence->events[i]))
            return false;
    return true;
}

void barrier_fence_free(struct barrier_fence *fence)
{
    for (int i = 0; i < fence->n_events; i++)
        if (fence->events[i].handle)
            fence->events[i].context.gpu->ops->event_destroy(&fence->events[i]);
    free(fence->events);
}
