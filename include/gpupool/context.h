/*
 * Contexts, and what every other call has in common.
 *
 * Errors. A call returns a gpupool_status and sets its outputs only on success. The library never prints, never exits
 * and installs no signal handler.
 *
 * Options. An options struct starts with struct_size, which the caller sets to its sizeof. Zero in any other field
 * means the default, and a NULL struct means all defaults. Fields that this release does not know must be zero.
 *
 * Timeouts. A timeout_ms of 0 does not wait; -1 waits for good.
 *
 * Threads. A context may be used by any number of threads at once. It has one thread of its own, with all signals
 * blocked, which sleeps unless there is idle memory to hand back or an event to deliver.
 *
 * Fork. In a child, an inherited context answers GPUPOOL_E_FORKED and frees nothing of the parent's. Connect again.
 * The child keeps the host allocations and tickets that it inherited until it exits or execs, whatever the parent
 * frees. They stay shared, so a write shows on both sides. An exec ends a program's holds as an exit does.
 *
 * The default stream. That is the legacy stream of the caller's current CUDA context, also one from cuCtxCreate, or of
 * the GPU's primary context if the caller has none. A call that waits for all GPU work, such as closing a bundle,
 * covers the primary CUDA contexts and the current one, so make it with your own current. Memory that travels as an IPC
 * handle belongs to the primary context, and gives GPUPOOL_E_INVALID in any other.
 *
 * Device resets. cudaDeviceReset frees the allocations and ends the opens that were made in the primary context.
 * Bundles and cells stay valid with VMM; with IPC handles they give GPUPOOL_E_NOT_FOUND, and must be opened again. CUDA
 * allows no other thread in the driver during a reset, so first call cudaDeviceSynchronize and gpupool_trim(), after
 * which the context's thread has no event left to query.
 *
 * Several GPUs. A process may use up to 255. Where the driver says that two are peers, kernels on one reach the other's
 * allocations, tickets, bundles and cells. With IPC handles, enable peer access first, as for cudaMalloc.
 */
#ifndef GPUPOOL_CONTEXT_H
#define GPUPOOL_CONTEXT_H

#include <gpupool/version.h>
#include <stddef.h>
#include <stdint.h>

#define GPUPOOL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum gpupool_status {
    GPUPOOL_OK = 0,
    GPUPOOL_E_INVALID = 1,      /* a wrong argument */
    GPUPOOL_E_NO_DAEMON = 2,    /* no daemon answers at the socket */
    GPUPOOL_E_NO_DEVICE = 3,    /* this process cannot see the device, or the daemon does not serve it now */
    GPUPOOL_E_NO_MEMORY = 4,    /* the device, or the pool's cap on it, has no room */
    GPUPOOL_E_QUOTA = 5,        /* this user's quota has no room */
    GPUPOOL_E_NOT_FOUND = 6,    /* no such ticket, name, tag or address */
    GPUPOOL_E_EXISTS = 7,       /* the name is taken */
    GPUPOOL_E_DENIED = 8,       /* this user may not */
    GPUPOOL_E_TIMEOUT = 9,      /* timeout_ms passed */
    GPUPOOL_E_INTERRUPTED = 10, /* gpupool_interrupt() ended the wait */
    GPUPOOL_E_CLOSED = 11,      /* the stream of cells has ended */
    GPUPOOL_E_LIMIT = 12,       /* a stated limit, or the open-file limit, was reached */
    GPUPOOL_E_FORKED = 13,      /* the context belongs to the parent process */
    GPUPOOL_E_DRIVER = 14,      /* the CUDA driver failed */
    GPUPOOL_E_PROTOCOL = 15,    /* the other side sent something that makes no sense */
    GPUPOOL_E_SYSTEM = 16,      /* a system call failed, or this process ran out of heap */
    GPUPOOL_E_ASLEEP = 17,      /* the bundle is asleep; wake it first */
    GPUPOOL_E_ABORTED = 18,     /* a producer has ended the stream with a reason */
} gpupool_status;

/* A `device` argument is a CUDA ordinal, as the calling process numbers its GPUs, or this: shared host memory. */
#define GPUPOOL_HOST (-1)

#define GPUPOOL_DEFAULT_SOCKET "/run/gpupool/gpupool.sock"

typedef struct gpupool gpupool;

/* A cudaStream_t or CUstream; NULL is the current CUDA context's legacy default stream. Ignored for host memory. */
typedef void *gpupool_stream;

/* How GPU memory travels from the daemon to this process. */
typedef enum gpupool_sharing {
    GPUPOOL_SHARING_AUTO = 0, /* as the daemon is set; by default VMM descriptors, or else CUDA IPC handles */
    GPUPOOL_SHARING_IPC = 1,
    GPUPOOL_SHARING_VMM = 2,
} gpupool_sharing;

/* Later releases may add types: ignore those you do not know. */
typedef enum gpupool_event_type {
    GPUPOOL_EVENT_ERROR = 1,           /* work that the library does outside a call failed */
    GPUPOOL_EVENT_DISCONNECTED = 2,    /* the daemon went away; memory stays usable, and the library reconnects */
    GPUPOOL_EVENT_RECONNECTED = 3,     /* status is GPUPOOL_OK if bundles and channels survived */
    GPUPOOL_EVENT_BUNDLE_REPLACED = 4, /* an open bundle has a newer version */
    GPUPOOL_EVENT_BUNDLE_REMOVED = 5,  /* an open bundle lost its name */
} gpupool_event_type;

/* Valid until the callback returns. */
typedef struct gpupool_event {
    size_t struct_size;
    gpupool_event_type type;
    gpupool_status status;
    const char *message; /* a sentence for a log; never NULL */
    const char *name;    /* of the bundle or channel, or NULL */
    uint64_t version;    /* of the newer bundle */
} gpupool_event;

/*
 * Runs on the context's own thread, one event at a time, with no lock held. It may call anything in this library but
 * gpupool_disconnect(). Keep it short: while it runs, this process hands no idle memory back.
 */
typedef void (*gpupool_notify_fn)(const gpupool_event *event, void *arg);

/* gpupool_connect() copies the strings and the array. */
typedef struct gpupool_options {
    size_t struct_size;
    const char *socket_path; /* default: $GPUPOOL_SOCKET, else GPUPOOL_DEFAULT_SOCKET */
    const char *label;       /* shown by `gpupoolctl clients`; at most 255 bytes; default: the program's name */
    const int *devices;      /* if given, connecting checks these devices, and the context uses no other GPU */
    size_t n_devices;
    gpupool_notify_fn notify;
    void *notify_arg;
    gpupool_sharing sharing;
    int alloc_timeout_ms; /* how long a request may wait its turn for memory; default: fail at once */
} gpupool_options;

typedef struct gpupool_device_info {
    int device;       /* this process's CUDA ordinal, or GPUPOOL_HOST */
    uint32_t padding; /* zero */
    uint8_t uuid[16]; /* zero for the host */
    char name[128];
    uint64_t size;  /* bytes that the device has */
    uint64_t limit; /* bytes that the pool may hold on it, as of connecting */
    uint64_t reserved[4];
} gpupool_device_info;

GPUPOOL_API gpupool_status gpupool_connect(const gpupool_options *options, gpupool **out);

/*
 * Runs the destroy callbacks, waits for this process's GPU work, and hands everything back. The context's pointers,
 * bundles, producers and consumers are invalid afterwards, and no other call on it may be in progress. Accepts NULL.
 */
GPUPOOL_API void gpupool_disconnect(gpupool *pool);

/* fn runs on the thread that disconnects, last in, first out, and may still use the context. Not run in a child. */
GPUPOOL_API gpupool_status gpupool_on_destroy(gpupool *pool, void (*fn)(void *), void *arg);

/*
 * Ends, within 50 ms and with GPUPOOL_E_INTERRUPTED, every wait in progress on the context; if there is none, the next
 * one. A wait for the GPU inside the driver runs to its end. The context stays usable. Safe in a signal handler.
 */
GPUPOOL_API void gpupool_interrupt(gpupool *pool);

/* The options in force, defaults filled in. Set out->struct_size first. The pointers live as long as the context. */
GPUPOOL_API gpupool_status gpupool_get_options(gpupool *pool, gpupool_options *out);

/*
 * Lists the devices that this context can use: the host, then the GPUs by ordinal. Fills at most `capacity` entries,
 * and sets *count to how many there are. Loads the CUDA driver if the daemon serves a GPU, but makes no CUDA context.
 */
GPUPOOL_API gpupool_status gpupool_devices(gpupool *pool, gpupool_device_info *out, size_t capacity, size_t *count);

#define GPUPOOL_MAX_TENANT_NAME 32

/*
 * The context's *tenant*, who owns its bundles and channels and pays for its memory. That is the process's uid as the
 * daemon sees it, or else the id of the named tenant whose socket it has connected to. Each `uid` and `owner` in a
 * listing is such an id.
 */
GPUPOOL_API gpupool_status gpupool_tenant(gpupool *pool, uint32_t *id);

/* Gives the name of a named tenant, or "" if the id is a uid. */
GPUPOOL_API gpupool_status gpupool_tenant_name(gpupool *pool, uint32_t id, char name[GPUPOOL_MAX_TENANT_NAME + 1]);

/* Why this thread's last failed call failed: cause, numbers and remedy. Valid until its next call. Never NULL. */
GPUPOOL_API const char *gpupool_last_error(void);

/* "GPUPOOL_E_INVALID" and so on. */
GPUPOOL_API const char *gpupool_status_name(gpupool_status status);

/* The release of the library, in the form of GPUPOOL_VERSION. */
GPUPOOL_API const char *gpupool_version(void);

#ifdef __cplusplus
}
#endif

#endif
