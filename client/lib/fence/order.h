/*
 * An order says which GPU work a call comes after. That is the work queued so far on the stream that the call names.
 * "The default stream" is the legacy stream of the caller's current CUDA context, or of the GPU's primary context if
 * the caller has none. If the current context is on another GPU than the memory, either could be meant, so the order
 * has both.
 */
#pragma once

#include "common/backend/gpu.h"

enum {
    ORDER_DEFAULT, /* the default stream of the primary context of the memory's GPU; on the host, every call */
    ORDER_NONE,    /* no stream has work left on the memory, so every stream may use the arena of this order */
    ORDER_ALL,     /* any stream may have, so only a barrier will do */
    FIRST_STREAM_ORDER,
};

struct order {
    uint64_t id;                  /* one of the above, or a number that no other order ever has */
    bool is_one_stream;           /* so what it frees is safe for its own later work */
    unsigned n_streams;           /* 0 on the host */
    struct gpu_stream streams[2]; /* valid only during the call */
};

static inline bool stream_is_default(gpupool_stream stream)
{
    return !stream || stream == GPU_STREAM_LEGACY;
}

/* `gpu` has the memory, and is NULL for the host. Refuses a stream that is being captured, but for the default one. */
int order_of(struct gpu *gpu, gpupool_stream stream, struct order *out, struct error *err);

/* The default stream of the GPU's primary context, whichever context is current. It has no stream if there is none. */
int order_of_primary(struct gpu *gpu, struct order *out, struct error *err);

/* Whether the call is made in a context on this GPU that came from cuCtxCreate. */
static inline bool order_is_in_created_context(const struct order *order, const struct gpu *gpu)
{
    return order->n_streams > 0 && order->streams[0].context.gpu == gpu && !order->streams[0].context.primary;
}

/* Work on the default stream spoils the capture of any blocking stream, so ask this before queuing any. */
int order_check_capture(const struct order *order, struct error *err);

/* Waits for the stream. Makes no context, since a GPU without one has no work. May go in slices: see mark.h. */
int stream_await(struct gpu *gpu, gpupool_stream stream, struct error *err);

/* For a caller that cannot be repeated. As with barrier_wait(), the call's mark may show the work to be done. */
int default_stream_wait(struct gpu *gpu, struct error *err);

/* Has fn run once on a driver thread, after the order's work, or with `failed` after a fault. It may not call CUDA. */
int order_then(const struct order *order, void (*fn)(void *arg, bool failed), void *arg, struct error *err);
