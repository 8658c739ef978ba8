#include "tests/fakecuda/context.h"

#include "tests/fakecuda/array.h"
#include "tests/fakecuda/capture.h"
#include "tests/fakecuda/device.h"
#include "tests/fakecuda/event.h"
#include "tests/fakecuda/pool.h"
#include "tests/fakecuda/range.h"
#include "tests/fakecuda/stream.h"

enum {
    MAX_CONTEXTS = 64,
    MAX_DEPTH = 64
};

static struct context contexts[MAX_CONTEXTS]; /* the primary ones first, by ordinal */
static _Thread_local struct context *stack[MAX_DEPTH];
static _Thread_local unsigned depth;

struct context *context_current(void)
{
    return depth > 0 ? stack[depth - 1] : NULL;
}

CUresult context_check(const struct context *context)
{
    REQUIRE(context, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(context->alive, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    return context->sticky_error;
}

CUresult context_find(CUcontext handle, struct context **out)
{
    for (struct context *context = contexts; context < contexts + MAX_CONTEXTS; context++) {
        if ((CUcontext)context != handle || context->id == 0)
            continue;
        /* Only a primary context keeps its handle. The handle of another points to freed memory on a real driver. */
        if (!context->alive && context >= contexts + FAKECUDA_GPUS) {
            misuse("the context %p has been destroyed", (void *)handle);
            return CUDA_ERROR_CONTEXT_IS_DESTROYED;
        }
        *out = context;
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_CONTEXT;
}

static uint64_t bit_of(const struct context *context)
{
    return UINT64_C(1) << (context - contexts);
}

bool context_has_peer(const struct context *context, const struct context *peer)
{
    return context->peers & bit_of(peer);
}

void context_wait_implicitly(const struct context *context)
{
    (void)capture_check_context_wait(context);
    queue_finish_all_of(context);
}

static CUresult start(struct context *context, int ordinal)
{
    static uint64_t last_id;
    int gpu = gpu_of_ordinal(ordinal);
    uint64_t mode = setting(FAKECUDA_COMPUTE_MODE);

    if (setting(FAKECUDA_UNFORGIVING) && context < contexts + FAKECUDA_GPUS)
        TRY(context->sticky_error);
    machine_lock();
    bool refused = mode == CU_COMPUTEMODE_PROHIBITED ||
                   (mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS && machine_contexts(gpu, false) > 0);
    if (!refused)
        machine_self()->contexts[gpu]++;
    machine_unlock();
    REQUIRE(!refused, CUDA_ERROR_DEVICE_UNAVAILABLE);

    *context = (struct context){.alive = true, .ordinal = ordinal, .gpu = gpu, .retains = context->retains};
    context->id = ++last_id;
    return CUDA_SUCCESS;
}

static void destroy(struct context *context)
{
    if (!context->alive)
        return;
    context->alive = false;
    queue_finish_all_of(context);
    if (context->alive) {
        misuse("the context was retained while another thread was destroying it");
    } else {
        stream_free_all_of(context);
        event_free_all_of(context);
        range_free_all_of(context);
        array_free_all_of(context);
        for (struct context *other = contexts; other < contexts + MAX_CONTEXTS; other++)
            other->peers &= ~bit_of(context);
    }
    machine_self()->contexts[context->gpu]--;
}

/* What each primary context starts with. */
static unsigned primary_flags[FAKECUDA_GPUS];

CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    if (!contexts[device].alive) {
        TRY(start(&contexts[device], device));
        contexts[device].flags = primary_flags[device];
    }
    contexts[device].retains++;
    *out = (CUcontext)&contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(contexts[device].retains > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (contexts[device].retains == 1)
        queue_finish_all_of(&contexts[device]);
    if (--contexts[device].retains == 0)
        destroy(&contexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    destroy(&contexts[device]);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    ENTER(NEEDS_INIT);
    REQUIRE(flags && active, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    *flags = contexts[device].alive ? contexts[device].flags : primary_flags[device];
    *active = contexts[device].alive;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags)
{
    ENTER(NEEDS_INIT);
    REQUIRE((flags & ~(unsigned)CU_CTX_FLAGS_MASK) == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    contexts[device].flags = primary_flags[device] = flags;
    return CUDA_SUCCESS;
}

EXPORT(cuDevicePrimaryCtxSetFlags, CUdevice device, unsigned flags)
{
    return cuDevicePrimaryCtxSetFlags_v2(device, flags);
}

static void push(struct context *context)
{
    if (depth == MAX_DEPTH)
        fatal("%d contexts have been pushed and not popped", MAX_DEPTH);
    stack[depth++] = context;
}

EXPORT(cuCtxCreate_v2, CUcontext *out, unsigned flags, CUdevice device)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out && (flags & ~(unsigned)CU_CTX_FLAGS_MASK) == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(gpu_of_ordinal(device) >= 0, CUDA_ERROR_INVALID_DEVICE);
    for (struct context *context = contexts + FAKECUDA_GPUS; context < contexts + MAX_CONTEXTS; context++) {
        if (context->alive)
            continue;
        TRY(start(context, device));
        context->retains = 0;
        push(context);
        *out = (CUcontext)context;
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuCtxDestroy_v2(CUcontext handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    TRY(context_find(handle, &context));
    REQUIRE(context->alive && context >= contexts + FAKECUDA_GPUS, CUDA_ERROR_INVALID_CONTEXT);
    if (context == context_current())
        depth--;
    destroy(context);
    return CUDA_SUCCESS;
}

/* Affinity and sharing with graphics are what the newer forms add, and the fake has neither. */
EXPORT(cuCtxCreate_v3, CUcontext *out, const void *affinities, int count, unsigned flags, CUdevice device)
{
    REQUIRE(!affinities || count == 0, CUDA_ERROR_NOT_SUPPORTED);
    return export_cuCtxCreate_v2(out, flags, device);
}

/* The start of CUctxCreateParams, which the headers of 12.0 lack. */
struct creation {
    const void *affinities;
    int count;
    const void *graphics;
};

EXPORT(cuCtxCreate_v4, CUcontext *out, const struct creation *how, unsigned flags, CUdevice device)
{
    REQUIRE(!how || (!how->graphics && how->count == 0), CUDA_ERROR_NOT_SUPPORTED);
    return export_cuCtxCreate_v2(out, flags, device);
}

EXPORT(cuCtxAttach, CUcontext *out, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(out && flags == 0, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(context_current() >= contexts + FAKECUDA_GPUS, CUDA_ERROR_INVALID_CONTEXT);
    context_current()->retains++;
    *out = (CUcontext)context_current();
    return CUDA_SUCCESS;
}

EXPORT(cuCtxDetach, CUcontext handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    TRY(context_find(handle, &context));
    REQUIRE(context == context_current() && context >= contexts + FAKECUDA_GPUS, CUDA_ERROR_INVALID_CONTEXT);
    if (context->retains > 0) {
        context->retains--;
        return CUDA_SUCCESS;
    }
    depth--;
    destroy(context);
    return CUDA_SUCCESS;
}

/* These older forms take the same parameters. NVIDIA's runtime still asks for those of the primary context. */
EXPORT(cuCtxDestroy, CUcontext handle)
{
    return cuCtxDestroy_v2(handle);
}

EXPORT(cuDevicePrimaryCtxRelease, CUdevice device)
{
    return cuDevicePrimaryCtxRelease_v2(device);
}

EXPORT(cuDevicePrimaryCtxReset, CUdevice device)
{
    return cuDevicePrimaryCtxReset_v2(device);
}

CUresult cuCtxPushCurrent_v2(CUcontext handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    TRY(context_find(handle, &context));
    push(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *out)
{
    ENTER(NEEDS_INIT);
    REQUIRE(depth > 0, CUDA_ERROR_INVALID_CONTEXT);
    depth--;
    if (out)
        *out = (CUcontext)stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    if (handle)
        TRY(context_find(handle, &context));
    if (depth > 0)
        depth--;
    if (context)
        push(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *out)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    *out = (CUcontext)context_current();
    return CUDA_SUCCESS;
}

/* NULL names the current one. */
static CUresult find_living(CUcontext handle, struct context **out)
{
    *out = context_current();
    if (handle)
        TRY(context_find(handle, out));
    REQUIRE(*out, CUDA_ERROR_INVALID_CONTEXT);
    return (*out)->alive ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

EXPORT(cuCtxGetDevice_v2, CUdevice *out, CUcontext handle)
{
    ENTER(NEEDS_INIT);
    REQUIRE(out, CUDA_ERROR_INVALID_VALUE);
    struct context *context = NULL;
    TRY(find_living(handle, &context));
    *out = context->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *out)
{
    return export_cuCtxGetDevice_v2(out, NULL);
}

CUresult cuCtxGetId(CUcontext handle, unsigned long long *id)
{
    ENTER(NEEDS_INIT);
    REQUIRE(id, CUDA_ERROR_INVALID_VALUE);
    struct context *context = NULL;
    TRY(find_living(handle, &context));
    *id = context->id;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned *flags)
{
    ENTER(NEEDS_CONTEXT);
    REQUIRE(flags, CUDA_ERROR_INVALID_VALUE);
    *flags = context_current()->flags;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxSetFlags, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    context_current()->flags = flags;
    return CUDA_SUCCESS;
}

EXPORT(cuCtxSynchronize_v2, CUcontext handle)
{
    ENTER(NEEDS_INIT);
    struct context *context = NULL;
    TRY(find_living(handle, &context));
    TRY(context->sticky_error);
    TRY(capture_check_context_wait(context));
    queue_finish_all_of(context);
    pools_synchronised();
    return context->sticky_error;
}

CUresult cuCtxSynchronize(void)
{
    return export_cuCtxSynchronize_v2(NULL);
}

static CUresult find_peer(CUcontext handle, struct context **out)
{
    TRY(context_find(handle, out));
    return (*out)->alive && *out != context_current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
    struct context *context = context_current(), *peer = NULL;
    TRY(find_peer(handle, &peer));
    REQUIRE(gpus_are_peers(context->gpu, peer->gpu), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    REQUIRE(!context_has_peer(context, peer), CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    context->peers |= bit_of(peer);
    return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext handle)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    struct context *context = context_current(), *peer = NULL;
    TRY(find_peer(handle, &peer));
    REQUIRE(context_has_peer(context, peer), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
    context->peers &= ~bit_of(peer);
    return CUDA_SUCCESS;
}
