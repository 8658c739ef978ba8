/* Two page-locked buffers for frames on their way to a GPU. One is filled while the other is being uploaded. */
#pragma once

#include <gpupool/channel.h>

#include "common/backend/gpu.h"

/* All zero is closed. */
struct uploader {
    struct gpu_stream stream;
    void *buffers[2]; /* the first is the one to fill */
};

/* After a failure too, call uploader_close(). */
int uploader_open(struct uploader *uploader, int device, size_t frame_size, struct error *err);
void uploader_close(struct uploader *uploader);

/* Starts to copy the filled buffer into the cell, which is sent when that is done. */
int uploader_send(struct uploader *uploader, gpupool_producer *producer, gpupool_cell *cell, struct error *err);

/* Waits until every cell has been sent. */
int uploader_flush(struct uploader *uploader, struct error *err);
