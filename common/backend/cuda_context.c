/* Borrowing a GPU's primary context for the length of a call. The application may reset it at any time between calls.
 */
#include "common/backend/cuda_driver.h"

/* Sets *id to 0 if there is no context and `create` is false. */
static int find_context(struct cuda_gpu *gpu, bool create, uint64_t *id, struct error *err)
{
    unsigned flags;
    int active = 0;
    unsigned long long found = 0;

    *id = 0;
    if (gpu_process_is_exiting())
        return error_set(err, GPUPOOL_E_DRIVER, "the process is exiting, and CUDA with it");
    int rc = CUDA_CALL(err, cuDevicePrimaryCtxGetState, gpu->device, &flags, &active);
    if (rc != 0 || (!active && !create))
        return rc;

    /* A reset leaves the handle valid but inactive, until the next retain. */
    if (!active || !atomic_load(&gpu->context)) {
        pthread_mutex_lock(&gpu->retain_lock);
        CUcontext context = atomic_load(&gpu->context);
        if (!active || !context)
            rc = CUDA_CALL(err, cuDevicePrimaryCtxRetain, &context, gpu->device);
        if (rc == 0)
            atomic_store(&gpu->context, context);
        pthread_mutex_unlock(&gpu->retain_lock);
    }
    if (rc == 0)
        rc = CUDA_CALL(err, cuCtxGetId, atomic_load(&gpu->context), &found);
    if (rc == 0) {
        *id = found + 1; /* the driver may count from 0 */
        atomic_store(&gpu->context_id, *id);
    }
    return rc;
}

static int push(struct cuda_gpu *gpu, struct scope *scope, struct error *err)
{
    CUcontext ours = atomic_load(&gpu->context), current = NULL;

    int rc = CUDA_CALL(err, cuCtxGetCurrent, &current);
    if (rc != 0 || current == ours)
        return rc;
    rc = CUDA_CALL(err, cuCtxPushCurrent_v2, ours);
    scope->pushed = rc == 0;
    return rc;
}

/* Leaves scope->context_id at 0, and enters nothing, if there is no context and `create` is false. */
static int enter(struct gpu *gpu, bool create, struct scope *scope, struct error *err)
{
    *scope = (struct scope){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};

    int rc = find_context(cuda_gpu_of(gpu), create, &scope->context_id, err);
    if (rc != 0 || scope->context_id == 0)
        return rc;
    rc = CUDA_CALL(err, cuThreadExchangeStreamCaptureMode, &scope->mode);
    scope->relaxed = rc == 0;
    if (rc == 0)
        rc = push(cuda_gpu_of(gpu), scope, err);
    return rc == 0 ? 0 : scope_leave(scope, rc);
}

int scope_enter(struct gpu *gpu, struct scope *scope, struct error *err)
{
    return enter(gpu, true, scope, err);
}

int scope_enter_if_active(struct gpu *gpu, struct scope *scope, struct error *err)
{
    return enter(gpu, false, scope, err);
}

int scope_enter_quickly(struct gpu *gpu, struct scope *scope, struct error *err)
{
    *scope = (struct scope){.context_id = atomic_load(&cuda_gpu_of(gpu)->context_id)};
    if (scope->context_id == 0 || gpu_process_is_exiting())
        return scope_enter(gpu, scope, err);
    return push(cuda_gpu_of(gpu), scope, err);
}

/* What it is entered for would otherwise leak, so it goes on past every call that it can do without. */
bool scope_enter_existing(struct gpu *gpu, uint64_t context_id, struct scope *scope)
{
    *scope = (struct scope){.context_id = context_id, .mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    if (context_id == 0 || gpu_process_is_exiting() || cuda_context_id(gpu) != context_id)
        return false;
    scope->pushed = cuda.cuCtxPushCurrent_v2(atomic_load(&cuda_gpu_of(gpu)->context)) == CUDA_SUCCESS;
    scope->relaxed = scope->pushed && cuda.cuThreadExchangeStreamCaptureMode(&scope->mode) == CUDA_SUCCESS;
    return scope->pushed;
}

int scope_leave(struct scope *scope, int rc)
{
    CUcontext popped;

    if (scope->pushed)
        cuda.cuCtxPopCurrent_v2(&popped);
    if (scope->relaxed)
        cuda.cuThreadExchangeStreamCaptureMode(&scope->mode);
    scope->pushed = scope->relaxed = false;
    return rc;
}

uint64_t cuda_context_id(struct gpu *gpu)
{
    struct error ignored;
    uint64_t id;

    /* A failed query says nothing of a reset, and a caller that saw one would take running work for finished. */
    if (find_context(cuda_gpu_of(gpu), false, &id, &ignored) != 0)
        return atomic_load(&cuda_gpu_of(gpu)->context_id);
    return id;
}

void cuda_context_release(struct gpu *gpu)
{
    atomic_store(&cuda_gpu_of(gpu)->context_id, 0);
    if (atomic_exchange(&cuda_gpu_of(gpu)->context, NULL))
        cuda.cuDevicePrimaryCtxRelease_v2(cuda_gpu_of(gpu)->device);
}
