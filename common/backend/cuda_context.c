/* Finding CUDA contexts, and borrowing one for the length of a call. The program may reset a primary one between calls.
 */
#include "common/backend/cuda_driver.h"

static atomic_bool only_borrows;

void gpu_borrow_contexts(void)
{
    only_borrows = true;
}

/* The driver may count from 0, which to us means none. */
static uint64_t our_id(unsigned long long id)
{
    return id + 1;
}

static int find_primary(struct cuda_gpu *gpu, bool create, struct gpu_context *out, struct error *err)
{
    unsigned long long id = 0;
    unsigned flags;
    int active = 0;

    int rc = CUDA_CALL(err, cuDevicePrimaryCtxGetState, gpu->device, &flags, &active);
    if (rc != 0 || (!active && (!create || only_borrows)))
        return rc;

    /* A reset leaves the handle valid but inactive, until the next retain. */
    if (!active || !atomic_load(&gpu->context)) {
        pthread_mutex_lock(&gpu->retain_lock);
        CUcontext context = atomic_load(&gpu->context);
        if (!active || !context) {
            rc = CUDA_CALL(err, cuDevicePrimaryCtxRetain, &context, gpu->device);
            /* There is no other way to learn the handle. */
            if (rc == 0 && only_borrows)
                cuda.cuDevicePrimaryCtxRelease_v2(gpu->device);
        }
        if (rc == 0)
            atomic_store(&gpu->context, context);
        pthread_mutex_unlock(&gpu->retain_lock);
    }
    out->handle = atomic_load(&gpu->context);
    if (rc == 0)
        rc = CUDA_CALL(err, cuCtxGetId, out->handle, &id);
    if (rc != 0)
        return rc;
    out->id = our_id(id);
    if (atomic_load(&gpu->context_id) != out->id)
        atomic_store(&gpu->context_id, out->id);
    return 0;
}

int cuda_primary_context(struct gpu *gpu, bool create, struct gpu_context *out, struct error *err)
{
    *out = (struct gpu_context){.gpu = gpu, .primary = true};
    int rc = driver_enter(err);
    return rc != 0 ? rc : driver_leave(find_primary(cuda_gpu_of(gpu), create, out, err));
}

uint64_t cuda_primary_id(struct gpu *gpu)
{
    struct gpu_context primary;
    struct error ignored;

    if (cuda_primary_context(gpu, false, &primary, &ignored) != 0)
        return atomic_load(&cuda_gpu_of(gpu)->context_id);
    return primary.id;
}

void cuda_primary_release(struct gpu *gpu)
{
    atomic_store(&cuda_gpu_of(gpu)->context_id, 0);
    if (atomic_exchange(&cuda_gpu_of(gpu)->context, NULL))
        cuda.cuDevicePrimaryCtxRelease_v2(cuda_gpu_of(gpu)->device);
}

int cuda_describe_context(CUcontext handle, struct gpu_context *out, struct error *err)
{
    struct gpu_context context = {.handle = handle, .id = 1}, primary;
    unsigned long long id = 0;
    struct scope scope;
    CUdevice device = 0;

    int rc = scope_enter_quickly(&context, &scope, err);
    if (rc == 0)
        rc = CUDA_CALL(err, cuCtxGetId, handle, &id);
    if (rc == 0)
        rc = CUDA_CALL(err, cuCtxGetDevice, &device);
    scope_leave(&scope, 0);
    if (rc == 0)
        rc = gpu_of_device(device, &context.gpu, err);
    if (rc == 0)
        rc = cuda_primary_context(context.gpu, false, &primary, err);
    if (rc != 0)
        return rc;
    context.id = our_id(id);
    context.primary = context.id == primary.id;
    *out = context;
    return 0;
}

static int find_current(struct gpu_context *out, struct error *err)
{
    static _Thread_local struct gpu_context last;
    unsigned long long id = 0;
    CUcontext handle = NULL;

    CUresult result = cuda.cuCtxGetId(NULL, &id);
    if (result == CUDA_SUCCESS && our_id(id) == last.id) {
        *out = last;
        return 0;
    }
    if (result != CUDA_SUCCESS)
        return lacks_context(result) ? 0 : cuda_status(result, "cuCtxGetId", err);
    int rc = CUDA_CALL(err, cuCtxGetCurrent, &handle);
    if (rc == 0)
        rc = cuda_describe_context(handle, out, err);
    last = *out;
    return rc;
}

int cuda_current_context(struct gpu_context *out, struct error *err)
{
    *out = (struct gpu_context){0};
    int rc = driver_enter(err);
    return rc != 0 ? rc : driver_leave(find_current(out, err));
}

int cuda_working_context(struct gpu *gpu, struct gpu_context *out, struct error *err)
{
    int rc = cuda_current_context(out, err);

    return rc != 0 || out->gpu == gpu || (only_borrows && out->id != 0) ? rc
                                                                        : cuda_primary_context(gpu, true, out, err);
}

int scope_enter_quickly(const struct gpu_context *context, struct scope *scope, struct error *err)
{
    CUcontext current = NULL;

    *scope = (struct scope){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    int rc = driver_enter(err);
    scope->entered = rc == 0;
    if (rc != 0 || context->id == 0)
        return rc;
    rc = CUDA_CALL(err, cuCtxGetCurrent, &current);
    if (rc == 0 && current != context->handle) {
        rc = CUDA_CALL(err, cuCtxPushCurrent_v2, context->handle);
        scope->pushed = rc == 0;
    }
    return rc == 0 ? 0 : scope_leave(scope, rc);
}

int scope_enter(const struct gpu_context *context, struct scope *scope, struct error *err)
{
    int rc = scope_enter_quickly(context, scope, err);
    if (rc != 0)
        return rc;
    rc = CUDA_CALL(err, cuThreadExchangeStreamCaptureMode, &scope->mode);
    scope->relaxed = rc == 0;
    return rc == 0 ? 0 : scope_leave(scope, rc);
}

int scope_enter_gpu(struct gpu *gpu, struct gpu_context *out, struct scope *scope, struct error *err)
{
    *scope = (struct scope){0};
    int rc = cuda_working_context(gpu, out, err);
    return rc != 0 ? rc : scope_enter(out, scope, err);
}

/* What it is entered for would otherwise leak, so it goes on past every call that it can do without. */
bool scope_enter_to_free(const struct gpu_context *context, struct scope *scope)
{
    struct error ignored;

    *scope = (struct scope){.mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    if (context_was_reset(context) || driver_enter(&ignored) != 0)
        return false;
    scope->entered = true;
    scope->pushed = context->id != 0 && cuda.cuCtxPushCurrent_v2(context->handle) == CUDA_SUCCESS;
    scope->relaxed = cuda.cuThreadExchangeStreamCaptureMode(&scope->mode) == CUDA_SUCCESS;
    return true;
}

int scope_leave(struct scope *scope, int rc)
{
    CUcontext popped;

    if (scope->pushed)
        cuda.cuCtxPopCurrent_v2(&popped);
    if (scope->relaxed)
        cuda.cuThreadExchangeStreamCaptureMode(&scope->mode);
    if (scope->entered)
        driver_leave(0);
    *scope = (struct scope){0};
    return rc;
}
