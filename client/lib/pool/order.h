/* An order says which GPU work a call comes after: that of one stream, or of all. On the host there is only one. */
#pragma once

#include "common/backend/gpu.h"

#define ORDER_DEFAULT UINT64_C(0)
#define ORDER_EVERY_STREAM UINT64_MAX

struct order {
    uint64_t id;           /* one of the two above, or a number that no other stream ever has */
    gpupool_stream stream; /* valid only during the call */
};

static inline bool stream_is_default(gpupool_stream stream)
{
    return !stream || stream == GPU_STREAM_LEGACY;
}

/* `gpu` is NULL on the host. Refuses a stream that is being captured. The default stream costs no driver call. */
int order_of(struct gpu *gpu, gpupool_stream stream, struct order *out, struct error *err);

/* Waits for the stream, unless it is being captured. */
int stream_finish(struct gpu *gpu, gpupool_stream stream, struct error *err);

/* Whether work on the default stream, or a wait for the context, would spoil a capture that the driver tells us of. */
bool capture_is_under_way(struct gpu *gpu);
