/* The calls of <gpupool/binding.h> that concern memory and streams. */
#include <gpupool/binding.h>

#include "client/lib/fence/barrier.h"
#include "client/lib/memory.h"
#include "client/lib/upkeep.h"

static int refuse_null(const char *function)
{
    return error_set(thread_error(), GPUPOOL_E_INVALID, "%s() was given a NULL pointer", function);
}

gpupool_status gpupool_current_device(int *out)
{
    struct gpu *gpu;

    int rc = out ? gpu_current(&gpu, thread_error()) : refuse_null(__func__);
    if (rc == 0)
        *out = gpu->ordinal;
    return rc;
}

gpupool_status gpupool_alloc_ready(gpupool *pool, int device, size_t size, uint32_t flags, void **out)
{
    if (flags & ~GPUPOOL_ALLOC_CAPTURING)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "the flags 0x%x include some that gpupool %s does not know",
                         flags, GPUPOOL_VERSION);
    if (device == GPUPOOL_HOST)
        return gpupool_alloc(pool, device, size, out);
    return memory_alloc_ready(pool, device, size, flags ? BARRIER_NEVER : BARRIER_WHEN_DUE, out, thread_error());
}

gpupool_status gpupool_free_deferred(gpupool *pool, void *ptr)
{
    return memory_free_unordered(pool, ptr, ORDER_ALL, thread_error());
}

gpupool_status gpupool_synchronize(gpupool *pool)
{
    int rc = context_check(pool, thread_error());

    return rc != 0 ? rc : upkeep_synchronize(pool, thread_error());
}

gpupool_status gpupool_catch_up(gpupool *pool)
{
    int rc = context_check(pool, thread_error());

    return rc != 0 ? rc : upkeep_catch_up(pool, thread_error());
}

gpupool_status gpupool_finish_work(uint64_t *moment)
{
    if (!moment)
        return refuse_null(__func__);
    *moment = 0;
    return barrier_await(moment, thread_error());
}

void gpupool_count_deferred(gpupool *pool, int device, int64_t bytes)
{
    if (!pool || pool->forked)
        return;
    for (struct device *used = NULL; (used = device_after(pool, used));)
        if (used->ordinal == device)
            device_count_deferred(pool, used, bytes);
}

static int find_default_stream(int device, struct gpu_stream *out, struct error *err)
{
    struct gpu *gpu;

    out->handle = NULL;
    int rc = gpu_by_ordinal(device, &gpu, err);
    return rc != 0 ? rc : gpu->ops->working_context(gpu, &out->context, err);
}

static int copy(int device, bool upload, void *to, const void *from, size_t size)
{
    struct error *err = thread_error();
    struct gpu_stream stream;

    if (size == 0)
        return 0;
    if (!to || !from)
        return refuse_null(upload ? "gpupool_upload" : "gpupool_download");
    if (device == GPUPOOL_HOST) {
        memmove(to, from, size);
        return 0;
    }
    int rc = find_default_stream(device, &stream, err);
    if (rc == 0)
        rc = barrier_await(&(uint64_t){0}, err);
    if (rc != 0)
        return rc;
    const struct gpu_ops *ops = stream.context.gpu->ops;
    rc = (upload ? ops->copy_to_device : ops->copy_to_host)(&stream, to, from, size, err);
    return rc != 0 ? rc : ops->stream_sync(&stream, err);
}

gpupool_status gpupool_upload(int device, void *to, const void *from_host, size_t size)
{
    return copy(device, true, to, from_host, size);
}

gpupool_status gpupool_download(int device, void *to_host, const void *from, size_t size)
{
    return copy(device, false, to_host, from, size);
}

gpupool_status gpupool_stream_is_capturing(int device, gpupool_stream stream, int *out)
{
    struct gpu_stream found;
    bool capturing = false;

    int rc = out ? find_default_stream(device, &found, thread_error()) : refuse_null(__func__);
    found.handle = stream;
    if (rc == 0)
        rc = found.context.gpu->ops->stream_is_capturing(&found, &capturing, thread_error());
    if (rc == 0)
        *out = capturing;
    return rc;
}

gpupool_status gpupool_follow_default_stream(int device, gpupool_stream stream)
{
    struct error *err = thread_error();
    struct gpu_event event = {0};
    struct gpu_stream leader;
    bool capturing = false;

    int rc = find_default_stream(device, &leader, err);
    if (rc != 0)
        return rc;
    struct gpu_stream follower = {leader.context, stream};
    const struct gpu_ops *ops = leader.context.gpu->ops;
    /* A capturing stream may not wait for an event from outside, and a blocking one's capture rules out the event. */
    rc = ops->stream_is_capturing(&follower, &capturing, err);
    if (rc == 0 && !capturing)
        rc = ops->stream_is_capturing(&leader, &capturing, err);
    if (rc != 0 || capturing)
        return rc;
    rc = ops->event_record(&event, &leader, err);
    if (rc == 0)
        rc = ops->stream_wait(&follower, &event, err);
    ops->event_destroy(&event);
    return rc;
}
