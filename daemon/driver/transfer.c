#include "daemon/driver/transfer.h"

#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "common/backend/host.h"
#include "common/cpus.h"
#include "daemon/driver/pin.h"

/* One core copies more slowly than the bus, so several read each slice, a share each. */
#define SHARE_SIZE (4 * MIB)
enum {
    MAX_THREADS = 8
};

struct share {
    pthread_t thread;
    char *memory;
    uint64_t offset, size;
    int fd;
    int error; /* an errno */
    bool writing;
    bool threaded;
};

static void *share_copy(void *arg)
{
    struct share *share = arg;

    for (uint64_t done = 0; done < share->size && !share->error;) {
        off_t offset = (off_t)(share->offset + done);
        ssize_t n = share->writing ? pwrite(share->fd, share->memory + done, share->size - done, offset)
                                   : pread(share->fd, share->memory + done, share->size - done, offset);
        if (n > 0)
            done += (uint64_t)n;
        else if (n == 0 || errno != EINTR)
            share->error = n == 0 ? EIO : errno;
    }
    return NULL;
}

struct slice {
    char *stage, *on_gpu;
    struct gpu_event *event;
    uint64_t offset, size;
};

static struct slice slice_at(struct transfer *transfer, uint64_t offset, uint64_t turn)
{
    return (struct slice){
        .stage = transfer->staging ? transfer->staging + turn % 2 * transfer->stage_size : NULL,
        .on_gpu = (char *)transfer->view.base + offset,
        .event = &transfer->events[turn % 2],
        .offset = offset,
        .size = min_u64(transfer->staging ? transfer->stage_size : PIN_SLICE, transfer->size - offset),
    };
}

static struct slice take_slice(struct transfer *transfer)
{
    struct slice slice = slice_at(transfer, transfer->offset, transfer->turn++);

    transfer->offset += slice.size;
    return slice;
}

/* Moves a slice between its stage and the host node. */
static int copy_on_host(struct transfer *transfer, struct slice slice)
{
    struct share shares[MAX_THREADS];
    unsigned n = 0;
    int error = 0;

    for (uint64_t at = 0; at < slice.size; at += SHARE_SIZE, n++) {
        struct share *share = &shares[n];

        *share = (struct share){
            .fd = transfer->host_fd,
            .writing = transfer->to_host,
            .memory = slice.stage + at,
            .offset = slice.offset + at,
            .size = min_u64(SHARE_SIZE, slice.size - at),
        };
        share->threaded = at + share->size < slice.size && pthread_create(&share->thread, NULL, share_copy, share) == 0;
        if (!share->threaded)
            share_copy(share);
    }
    for (unsigned i = 0; i < n; i++) {
        if (shares[i].threaded)
            pthread_join(shares[i].thread, NULL);
        error = error ? error : shares[i].error;
    }
    errno = error;
    return error ? error_errno(&transfer->err, "cannot %s its host copy", transfer->to_host ? "write" : "read") : 0;
}

/*
 * `pinned` is the slice in the host node, or NULL to go through a stage. The wait is for the slice before the last, so
 * the bus has work between two steps, and a cancelled copy has at most two slices to finish.
 */
static int upload(struct transfer *transfer, const char *pinned)
{
    struct slice slice = take_slice(transfer);
    struct gpu *gpu = transfer->gpu;
    struct error *err = &transfer->err;
    int rc = slice.event->handle ? gpu->ops->event_sync(slice.event, err) : 0;

    if (rc == 0 && !pinned)
        rc = copy_on_host(transfer, slice);
    if (rc == 0)
        rc = gpu->ops->copy_to_device(&transfer->stream, slice.on_gpu, pinned ? pinned : slice.stage, slice.size, err);
    return rc != 0 ? rc : gpu->ops->event_record(slice.event, &transfer->stream, err);
}

static int start_download(struct transfer *transfer, struct slice slice)
{
    struct gpu *gpu = transfer->gpu;
    int rc = gpu->ops->copy_to_host(&transfer->stream, slice.stage, slice.on_gpu, slice.size, &transfer->err);

    return rc != 0 ? rc : gpu->ops->event_record(slice.event, &transfer->stream, &transfer->err);
}

static int download(struct transfer *transfer)
{
    struct slice slice = take_slice(transfer);
    int rc = slice.offset == 0 ? start_download(transfer, slice) : 0;

    if (rc == 0 && transfer->offset < transfer->size)
        rc = start_download(transfer, slice_at(transfer, transfer->offset, transfer->turn));
    if (rc == 0)
        rc = transfer->gpu->ops->event_sync(slice.event, &transfer->err);
    return rc != 0 ? rc : copy_on_host(transfer, slice);
}

static int begin(struct transfer *transfer)
{
    struct gpu *gpu = transfer->gpu;
    struct gpu_context context;
    int rc = 0;

    if (transfer->kind == NODE_IPC) {
        transfer->view = transfer->backing->view;
    } else {
        transfer->view = (struct view){.gpu = gpu, .size = transfer->node_size};
        rc = view_open(backend_of(transfer->kind), &transfer->view, &transfer->backing->handle,
                       transfer->to_host ? MAP_NODE_READ_ONLY : 0, &transfer->err);
    }
    if (rc == 0)
        rc = gpu->ops->primary_context(gpu, true, &context, &transfer->err);
    return rc != 0 ? rc : gpu->ops->stream_create(&context, &transfer->stream, &transfer->err);
}

static int make_stages(struct transfer *transfer)
{
    void *staging = NULL;

    /* Writes to one file take turns in the kernel, so a spill gains nothing from threads. */
    transfer->stage_size = min_u64(transfer->size, (transfer->to_host ? 1 : usable_cpus(MAX_THREADS)) * SHARE_SIZE);
    int rc =
        transfer->gpu->ops->pinned_alloc(&transfer->stream.context, 2 * transfer->stage_size, &staging, &transfer->err);
    transfer->staging = staging;
    return rc;
}

static int advance(struct transfer *transfer)
{
    const char *pinned = NULL;

    if (!transfer->stream.handle)
        return begin(transfer);
    if (transfer->staging)
        return transfer->to_host ? download(transfer) : upload(transfer, NULL);
    if (transfer->pin == 0)
        return make_stages(transfer);
    switch (pin_slice(&transfer->stream.context, transfer->pin, transfer->host_fd, transfer->offset, &pinned)) {
    case PIN_READY:
        return upload(transfer, pinned);
    case PIN_UNDOING:
        return 0;
    default:
        return make_stages(transfer);
    }
}

/* Waits for the copies in flight, and keeps the first error. */
static void finish(struct transfer *transfer)
{
    struct gpu *gpu = transfer->gpu;

    if (transfer->stream.handle) {
        struct error later;
        int rc = gpu->ops->stream_sync(&transfer->stream, transfer->status ? &later : &transfer->err);

        /* Unmapping under a copy that is still running would break the context. */
        if (rc != 0)
            gpu->ops->context_sync(&transfer->stream.context, &later);
        transfer->status = transfer->status ? transfer->status : rc;
        gpu->ops->stream_destroy(&transfer->stream);
    }
    for (size_t i = 0; i < ARRAY_SIZE(transfer->events); i++) {
        if (transfer->events[i].handle)
            gpu->ops->event_destroy(&transfer->events[i]);
    }
    if (transfer->staging)
        gpu->ops->pinned_free(&transfer->stream.context, transfer->staging);
    if (transfer->kind != NODE_IPC)
        view_close(backend_of(transfer->kind), &transfer->view);
}

bool transfer_step(struct transfer *transfer, bool cancelled)
{
    if (!cancelled && transfer->offset < transfer->size) {
        transfer->status = advance(transfer);
        if (transfer->status == 0)
            return false;
    }
    finish(transfer);
    if (!cancelled && transfer->status == 0 && transfer->to_host)
        transfer->status = host_seal(transfer->host_fd, &transfer->err);
    return true;
}
