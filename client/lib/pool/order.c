#include "client/lib/pool/order.h"

/* A graph would go on using an address long after the pool had given it to someone else. */
static int refuse_capture(struct gpu *gpu, gpupool_stream stream, struct error *err)
{
    bool capturing = false;

    int rc = gpu->ops->stream_is_capturing(gpu, stream, &capturing, err);
    if (rc == 0 && capturing)
        return error_set(err, GPUPOOL_E_INVALID,
                         "the stream is being captured into a CUDA graph; allocate before the capture begins, and "
                         "share or free after it ends");
    return rc;
}

int order_of(struct gpu *gpu, gpupool_stream stream, struct order *out, struct error *err)
{
    uint64_t id = 0;

    if (!gpu || stream_is_default(stream)) {
        *out = (struct order){.id = ORDER_DEFAULT};
        return 0;
    }
    /* In this order, since asking a capturing stream for its id spoils the capture. */
    int rc = refuse_capture(gpu, stream, err);
    if (rc == 0)
        rc = gpu->ops->stream_id(gpu, stream, &id, err);
    *out = (struct order){.id = id + 1, .stream = stream};
    return rc;
}

int stream_finish(struct gpu *gpu, gpupool_stream stream, struct error *err)
{
    if (!gpu)
        return 0;
    int rc = refuse_capture(gpu, stream, err);
    return rc != 0 ? rc : gpu->ops->stream_sync(gpu, stream, err);
}

bool capture_is_under_way(struct gpu *gpu)
{
    struct error ignored;
    bool capturing = false;

    return gpu->ops->context_id(gpu) != 0 &&
           gpu->ops->stream_is_capturing(gpu, GPU_STREAM_LEGACY, &capturing, &ignored) == 0 && capturing;
}
