#include "client/lib/fence/barrier.h"

/* Goes on after a failure, so that one broken GPU does not leave the others' work running. */
static int for_each_context(int (*visit)(const struct gpu_context *context, struct error *err), struct error *err)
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
            rc = visit(&context, why);
        first_failure = first_failure ? first_failure : rc;
    }
    return first_failure;
}

static int wait_for(const struct gpu_context *context, struct error *err)
{
    return context->gpu->ops->context_sync(context, err);
}

int barrier_wait(struct error *err)
{
    return for_each_context(wait_for, err);
}

bool barrier_covers_created_context(struct gpu *gpu)
{
    struct gpu_context context;
    struct error ignored;

    return gpu->ops->current_context(&context, &ignored) == 0 && context.id != 0 && context.gpu == gpu &&
           !context.primary;
}

static int check_capture(const struct gpu_context *context, struct error *err)
{
    bool capturing = false;

    int rc = context->gpu->ops->stream_is_capturing(&(struct gpu_stream){.context = *context}, &capturing, err);
    if (rc == 0 && capturing)
        return error_set(err, GPUPOOL_E_INVALID,
                         "memory cannot be handed back while a CUDA graph is being captured; try again after it");
    return rc;
}

int barrier_check_capture(struct error *err)
{
    return for_each_context(check_capture, err);
}
