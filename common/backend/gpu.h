/*
 * The GPUs that this process can see, and the driver calls on them other than making and mapping nodes.
 *
 * Each call works in the CUDA context that it is given, and leaves the thread's current one as it found it. Calls run
 * in relaxed capture mode, so they spoil no graph capture unless they wait for a whole context. What belonged to a
 * primary context that has been reset counts as finished and freed. Once the process has begun to exit no call reaches
 * the driver, and those that can fail do.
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
    bool pins_read_only; /* it can page-lock host memory that is mapped read-only */
    bool records_all;    /* event_record_all() does not wait */
    int compute_mode;    /* a CUcomputemode; anything but 0 lets at most one process have a context */
};

/*
 * A GPU's primary context, or one that the program made with cuCtxCreate. The driver cannot tell us that one of the
 * latter has been destroyed, so it may be used only during a call for which the program has vouched for it.
 */
struct gpu_context {
    struct gpu *gpu;
    void *handle;
    uint64_t id; /* never reused, so it changes at a reset; 0 if there is no context */
    bool primary;
};

struct gpu_stream {
    struct gpu_context context;
    gpupool_stream handle; /* NULL is the context's legacy default stream */
};

/* All zero until first recorded. */
struct gpu_event {
    void *handle;
    struct gpu_context context;
};

/* Another name for the NULL stream. */
#define GPU_STREAM_LEGACY ((gpupool_stream)0x1)

struct gpu_ops {
    /* Retains the primary context. If there is none, `create` decides between making it and an id of 0. */
    int (*primary_context)(struct gpu *gpu, bool create, struct gpu_context *out, struct error *err);
    /* The primary context's id alone. If the driver fails, the id last seen: a failure is no sign of a reset. */
    uint64_t (*primary_id)(struct gpu *gpu);
    /* Gives up this process's retain. Nothing may be mapped, and no other thread may be using the GPU. */
    void (*primary_release)(struct gpu *gpu);
    /* This thread's, on whichever GPU. One query of the driver while it stays the same. */
    int (*current_context)(struct gpu_context *out, struct error *err);
    /* Where this thread's work for the GPU goes: its current context if that is on the GPU, else the primary one. */
    int (*working_context)(struct gpu *gpu, struct gpu_context *out, struct error *err);
    /* Waits for every stream of the context, which spoils any capture in it. */
    int (*context_sync)(const struct gpu_context *context, struct error *err);
    int (*free_memory)(struct gpu *gpu, uint64_t *out, struct error *err);

    /*
     * Finds the context of a stream of the program's, and an id that no other stream ever has. A stream that is being
     * captured only sets *capturing. A thread without a context is taken to be in the primary one of `gpu`.
     */
    int (*stream_inspect)(struct gpu *gpu, gpupool_stream handle, struct gpu_stream *out, uint64_t *id, bool *capturing,
                          struct error *err);
    /* The legacy stream counts as captured while a blocking stream is, since work on it would spoil that capture. */
    int (*stream_is_capturing)(const struct gpu_stream *stream, bool *out, struct error *err);
    int (*stream_create)(const struct gpu_context *context, struct gpu_stream *out,
                         struct error *err); /* non-blocking */
    void (*stream_destroy)(const struct gpu_stream *stream);
    int (*stream_sync)(const struct gpu_stream *stream, struct error *err);
    int (*stream_wait)(const struct gpu_stream *stream, const struct gpu_event *event, struct error *err);
    /* fn runs on a driver thread after the stream's work, or with `failed` after a fault. It may not call CUDA. */
    int (*stream_callback)(const struct gpu_stream *stream, void (*fn)(void *arg, bool failed), void *arg,
                           struct error *err);

    int (*event_record)(struct gpu_event *event, const struct gpu_stream *stream, struct error *err);
    /*
     * Records an event after the work of every stream of the context, which spoils any capture in it. A driver before
     * 555 cannot do that: the call then waits for the work, and leaves the event as it was.
     */
    int (*event_record_all)(struct gpu_event *event, const struct gpu_context *context, struct error *err);
    int (*event_query)(const struct gpu_event *event, bool *done, struct error *err);
    int (*event_sync)(const struct gpu_event *event, struct error *err); /* sleeps; does not spin */
    void (*event_destroy)(struct gpu_event *event);

    /* Freeing and unpinning wait for the whole context. Pinning holds for every context. */
    int (*pinned_alloc)(const struct gpu_context *context, size_t size, void **out, struct error *err);
    void (*pinned_free)(const struct gpu_context *context, void *memory);
    int (*pin)(const struct gpu_context *context, void *memory, size_t size, bool read_only, struct error *err);
    void (*unpin)(const struct gpu_context *context, void *memory);

    /* Queued on the stream: synchronise before using or handing on the result. */
    int (*copy_to_device)(const struct gpu_stream *stream, void *to, const void *from, size_t size, struct error *err);
    int (*copy_to_host)(const struct gpu_stream *stream, void *to, const void *from, size_t size, struct error *err);
};

/*
 * Loads the driver at the first call; makes no context. Each fails with GPUPOOL_E_NO_DEVICE and the reason. The GPUs
 * live as long as the process.
 */
int gpu_count(int *out, struct error *err);
int gpu_by_ordinal(int ordinal, struct gpu **out, struct error *err);

enum {
    GPU_LIST_MAX = 64
};

struct gpu_list {
    enum gpu_driver {
        GPU_DRIVER_PRESENT,
        GPU_DRIVER_EMPTY,    /* it says that there is no GPU */
        GPU_DRIVER_MISSING,  /* not installed, or too old */
        GPU_DRIVER_UNWANTED, /* a setting turns the GPUs off */
    } driver;
    unsigned count;
    struct uuid uuids[GPU_LIST_MAX]; /* by ordinal; zero for a GPU that does not answer */
};

/* Only the UUIDs, so that one broken GPU does not hide the others. Sets out->driver after a failure too. */
int gpu_list(struct gpu_list *out, struct error *err);

/* How many GPUs there are if the driver has been loaded, and else 0. */
int gpu_count_if_loaded(void);

/* The GPU of this thread's current context; ordinal 0 if it has none, as in the CUDA runtime. */
int gpu_current(struct gpu **out, struct error *err);

/*
 * From now on no call makes a primary context or keeps one retained, so the program's last release still ends it. Work
 * for a GPU goes to the thread's current context, on whichever GPU that is. Call it before any other function here.
 */
void gpu_borrow_contexts(void);

/* Whether the driver is loaded and exit() has begun, so that nobody can tell any more whether GPU work has finished. */
bool gpu_process_is_exiting(void);

/* Makes exit() wait until the calling thread has left the driver. For threads that the program knows nothing of. */
void gpu_guard_thread_at_exit(void);
