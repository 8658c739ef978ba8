/*
 * The GPUs that this process can see, and the driver calls on them other than making and mapping nodes.
 *
 * Each call works in the GPU's primary context, which it retains at first need, and leaves the thread's current context
 * as it found it. Calls run in relaxed capture mode, so they do not spoil another thread's graph capture unless they
 * wait for the whole context. What belonged to a context that has been reset counts as finished and freed. Once the
 * process has begun to exit no call reaches the driver, and those that can fail do.
 */
#pragma once

#include "common/base.h"
#include "common/error.h"
#include "common/uuid.h"

struct gpu {
    const struct gpu_ops *ops;
    int ordinal;
    struct uuid uuid;
    char model[128];
    char pci_bus_id[32];
    uint64_t size;
    uint64_t granularity; /* of a node: a multiple of 2 MiB */
    bool has_vmm;
    int compute_mode; /* a CUcomputemode; anything but 0 lets at most one process have a context */
};

/* All zero until first recorded. */
struct gpu_event {
    void *handle;
    uint64_t context;
};

/* The streams that need no creating. NULL means the first. */
#define GPU_STREAM_LEGACY ((gpupool_stream)0x1)
#define GPU_STREAM_PER_THREAD ((gpupool_stream)0x2)

struct gpu_ops {
    /* A number that changes when the application resets the primary context; 0 while there is none. Makes none. */
    uint64_t (*context_id)(struct gpu *gpu);
    /* Waits for every stream of this process on the GPU. Makes no context. */
    int (*context_sync)(struct gpu *gpu, struct error *err);
    /* Gives up this process's retain. Nothing may be mapped, and no other thread may be using the GPU. */
    void (*context_release)(struct gpu *gpu);
    int (*free_memory)(struct gpu *gpu, uint64_t *out, struct error *err);

    int (*stream_create)(struct gpu *gpu, gpupool_stream *out, struct error *err); /* non-blocking */
    void (*stream_destroy)(struct gpu *gpu, gpupool_stream stream);
    int (*stream_sync)(struct gpu *gpu, gpupool_stream stream, struct error *err);
    /* Unique for the life of the process, which a handle is not. */
    int (*stream_id)(struct gpu *gpu, gpupool_stream stream, uint64_t *out, struct error *err);
    int (*stream_is_capturing)(struct gpu *gpu, gpupool_stream stream, bool *out, struct error *err);
    int (*stream_wait)(struct gpu *gpu, gpupool_stream stream, const struct gpu_event *event, struct error *err);
    /* fn runs on a driver thread after the stream's work, or with `failed` after a fault. It may not call CUDA. */
    int (*stream_callback)(struct gpu *gpu, gpupool_stream stream, void (*fn)(void *arg, bool failed), void *arg,
                           struct error *err);

    int (*event_record)(struct gpu *gpu, struct gpu_event *event, gpupool_stream stream, struct error *err);
    int (*event_query)(struct gpu *gpu, const struct gpu_event *event, bool *done, struct error *err);
    int (*event_sync)(struct gpu *gpu, const struct gpu_event *event, struct error *err); /* sleeps; does not spin */
    void (*event_destroy)(struct gpu *gpu, struct gpu_event *event);

    int (*pinned_alloc)(struct gpu *gpu, size_t size, void **out, struct error *err);
    void (*pinned_free)(struct gpu *gpu, void *memory);
    int (*pin)(struct gpu *gpu, void *memory, size_t size, bool read_only, struct error *err); /* for every context */
    void (*unpin)(struct gpu *gpu, void *memory);

    /* Queued on the stream: synchronise before using or handing on the result. */
    int (*copy_to_device)(struct gpu *gpu, void *to, const void *from, size_t size, gpupool_stream stream,
                          struct error *err);
    int (*copy_to_host)(struct gpu *gpu, void *to, const void *from, size_t size, gpupool_stream stream,
                        struct error *err);
};

/*
 * Loads the driver at the first call; makes no context. Each fails with GPUPOOL_E_NO_DEVICE and the reason. The GPUs
 * live as long as the process.
 */
int gpu_count(int *out, struct error *err);
int gpu_by_ordinal(int ordinal, struct gpu **out, struct error *err);

/* The GPU of this thread's current context; ordinal 0 if it has none, as in the CUDA runtime. */
int gpu_current(struct gpu **out, struct error *err);

/* Whether the driver is loaded and exit() has begun, so that nobody can tell any more whether GPU work has finished. */
bool gpu_process_is_exiting(void);
