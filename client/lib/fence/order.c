#include "client/lib/fence/order.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "client/lib/fence/mark.h"

/* Streams and contexts are numbered separately, so their orders take turns. */
static uint64_t id_of_stream(uint64_t stream)
{
    return FIRST_STREAM_ORDER + 2 * stream;
}

static uint64_t id_of_default_stream(const struct gpu_context *context)
{
    return FIRST_STREAM_ORDER + 2 * context->id + 1;
}

/* A graph would go on using an address long after the pool had given it to someone else. */
static int refuse_capture(struct error *err)
{
    return error_set(err, GPUPOOL_E_INVALID,
                     "the stream is being captured into a CUDA graph; allocate before the capture begins, and share, "
                     "send, release or free after it ends");
}

static int add_primary(struct gpu *gpu, bool create, struct order *order, struct error *err)
{
    struct gpu_stream *stream = &order->streams[order->n_streams];

    stream->handle = NULL;
    int rc = gpu->ops->primary_context(gpu, create, &stream->context, err);
    order->n_streams += rc == 0 && stream->context.id != 0;
    return rc;
}

static int find_default(struct gpu *gpu, struct order *out, struct error *err)
{
    const struct gpu_context *current = &out->streams[0].context;

    out->streams[0].handle = NULL;
    int rc = gpu->ops->current_context(&out->streams[0].context, err);
    if (rc != 0 || current->id == 0)
        return rc != 0 ? rc : add_primary(gpu, false, out, err);
    out->n_streams = 1;
    if (current->gpu == gpu && current->primary)
        return 0;
    out->id = id_of_default_stream(current);
    out->is_one_stream = current->gpu == gpu;
    return out->is_one_stream ? 0 : add_primary(gpu, false, out, err);
}

int order_of(struct gpu *gpu, gpupool_stream stream, struct order *out, struct error *err)
{
    bool capturing = false;
    uint64_t id = 0;

    out->id = ORDER_DEFAULT;
    out->is_one_stream = true;
    out->n_streams = 0;
    if (!gpu || stream_is_default(stream))
        return gpu ? find_default(gpu, out, err) : 0;
    int rc = gpu->ops->stream_inspect(gpu, stream, &out->streams[0], &id, &capturing, err);
    out->id = id_of_stream(id);
    out->n_streams = 1;
    return rc == 0 && capturing ? refuse_capture(err) : rc;
}

int order_of_primary(struct gpu *gpu, struct order *out, struct error *err)
{
    *out = (struct order){.id = ORDER_DEFAULT, .is_one_stream = true};
    return add_primary(gpu, false, out, err);
}

int order_check_capture(const struct order *order, struct error *err)
{
    bool capturing = false;
    int rc = 0;

    /* Any other stream has been asked by order_of(). */
    for (const struct gpu_stream *stream = order->streams; stream < order->streams + order->n_streams; stream++)
        if (rc == 0 && !capturing && !stream->handle)
            rc = stream->context.gpu->ops->stream_is_capturing(stream, &capturing, err);
    return rc == 0 && capturing ? refuse_capture(err) : rc;
}

static struct gpupool_mark *mark_of(const struct order *order)
{
    struct gpupool_mark *mark = mark_find(false, 0);

    if (!mark && order->n_streams > 0 && marks_are_polled() && (mark = mark_renew(false, order->n_streams)))
        for (unsigned i = 0; i < order->n_streams; i++)
            mark_add_stream(mark, &order->streams[i]);
    return mark;
}

static int wait_for(struct gpu *gpu, gpupool_stream stream, bool may_interrupt, struct error *err)
{
    struct order order;

    int rc = order_of(gpu, stream, &order, err);
    if (rc == 0)
        rc = order_check_capture(&order, err);
    struct gpupool_mark *mark = rc == 0 && may_interrupt ? mark_of(&order) : NULL;
    if (mark)
        rc = mark_wait(mark, err);
    for (unsigned i = 0; rc == 0 && !mark_covers_all(mark) && i < order.n_streams; i++)
        rc = gpu->ops->stream_sync(&order.streams[i], err);
    return rc;
}

int stream_await(struct gpu *gpu, gpupool_stream stream, struct error *err)
{
    return wait_for(gpu, stream, true, err);
}

int default_stream_wait(struct gpu *gpu, struct error *err)
{
    return mark_shows_all_done() ? 0 : wait_for(gpu, NULL, false, err);
}

/* Joins the callbacks of an order's streams. Making one stream wait for the other could deadlock kernels. */
struct join {
    atomic_uint n_left;
    atomic_bool failed;
    void (*fn)(void *arg, bool failed); /* NULL if a callback could not be queued */
    void *arg;
};

static void arrive(void *arg, bool failed)
{
    struct join *join = arg;

    if (failed)
        join->failed = true;
    if (--join->n_left > 0)
        return;
    if (join->fn)
        join->fn(join->arg, join->failed);
    free(join);
}

int order_then(const struct order *order, void (*fn)(void *arg, bool failed), void *arg, struct error *err)
{
    const struct gpu_stream *streams = order->streams;

    if (order->n_streams == 1)
        return streams[0].context.gpu->ops->stream_callback(&streams[0], fn, arg, err);

    struct join *join = malloc(sizeof(*join));
    if (!join)
        return error_no_heap(err);
    *join = (struct join){.n_left = 1, .arg = arg};
    int rc = 0;
    for (unsigned i = 0; rc == 0 && i < order->n_streams; i++) {
        join->n_left++;
        rc = streams[i].context.gpu->ops->stream_callback(&streams[i], arrive, join, err);
        join->n_left -= rc != 0;
    }
    join->fn = rc == 0 ? fn : NULL;
    arrive(join, false);
    return rc; // NOLINT(clang-analyzer-unix.Malloc): the last to arrive frees it
}
