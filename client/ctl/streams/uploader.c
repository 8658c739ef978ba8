#include "client/ctl/streams/uploader.h"

#include "client/ctl/command.h"

int uploader_open(struct uploader *uploader, int device, size_t frame_size, struct error *err)
{
    struct gpu_context context;
    struct gpu *gpu;

    int rc = gpu_by_ordinal(device, &gpu, err);
    if (rc == 0)
        rc = gpu->ops->primary_context(gpu, true, &context, err);
    if (rc == 0)
        rc = gpu->ops->stream_create(&context, &uploader->stream, err);
    for (size_t i = 0; rc == 0 && i < ARRAY_SIZE(uploader->buffers); i++)
        rc = gpu->ops->pinned_alloc(&context, frame_size, &uploader->buffers[i], err);
    return rc;
}

void uploader_close(struct uploader *uploader)
{
    const struct gpu_context *context = &uploader->stream.context;

    if (!uploader->stream.handle)
        return;
    for (size_t i = 0; i < ARRAY_SIZE(uploader->buffers); i++)
        if (uploader->buffers[i])
            context->gpu->ops->pinned_free(context, uploader->buffers[i]);
    context->gpu->ops->stream_destroy(&uploader->stream);
}

int uploader_send(struct uploader *uploader, gpupool_producer *producer, gpupool_cell *cell, struct error *err)
{
    const struct gpu_stream *stream = &uploader->stream;
    void *filled = uploader->buffers[0];

    /* The other buffer is the next to be filled. Its upload has had the time that this one took to fill. */
    int rc = uploader_flush(uploader, err);
    if (rc == 0)
        rc = stream->context.gpu->ops->copy_to_device(stream, cell->data, filled, cell->size, err);
    if (rc != 0)
        return rc;
    uploader->buffers[0] = uploader->buffers[1];
    uploader->buffers[1] = filled;
    return library_result(gpupool_send_async(producer, cell, stream->handle), err);
}

int uploader_flush(struct uploader *uploader, struct error *err)
{
    const struct gpu_stream *stream = &uploader->stream;

    return stream->handle ? stream->context.gpu->ops->stream_sync(stream, err) : 0;
}
