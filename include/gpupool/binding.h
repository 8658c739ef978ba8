/*
 * Calls for those who bind the library to a language with finalisers, as the Python package does. A C program needs
 * none of them, and <gpupool/gpupool.h> leaves them out.
 *
 * A binding does not know which streams have used an array, so only a wait for all GPU work makes its memory safe to
 * reuse. That wait would spoil a graph capture, and a finaliser can run at any time. So a finaliser only *defers*, and
 * the wait happens in a later call of the program's.
 */
#ifndef GPUPOOL_BINDING_H
#define GPUPOOL_BINDING_H

#include <gpupool/bundle.h>
#include <gpupool/channel.h>
#include <gpupool/memory.h>
#include <gpupool/record.h>
#include <gpupool/ticket.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * gpupool_connect() in two steps, so that gpupool_interrupt() can end the second. The first gives NULL if the heap is
 * full. Whether or not the second succeeds, gpupool_disconnect() frees the context.
 */
GPUPOOL_API gpupool *gpupool_context_new(void);
GPUPOOL_API gpupool_status gpupool_context_start(gpupool *pool, const gpupool_options *options);

/* Whether the context belongs to the parent of this process. */
GPUPOOL_API int gpupool_is_forked(const gpupool *pool);

/* Withdraws an interrupt that has not ended any wait yet. */
GPUPOOL_API void gpupool_cancel_interrupt(gpupool *pool);

/* Sets what gpupool_last_error() gives on this thread. `text` may be that very string. */
GPUPOOL_API void gpupool_set_last_error(const char *text);

/* The GPU of this thread's current CUDA context, or 0 if it has none. */
GPUPOOL_API gpupool_status gpupool_current_device(int *out);

/* Like gpupool_alloc(), but no stream has work left on the memory, so any stream may use it at once. */
GPUPOOL_API gpupool_status gpupool_alloc_ready(gpupool *pool, int device, size_t size, uint32_t flags, void **out);

/* A flag for it: a graph may be being captured, so fail rather than wait for all GPU work. */
#define GPUPOOL_ALLOC_CAPTURING 1U

/*
 * Like gpupool_free(), after the work queued so far on every stream of every GPU. Memory of a context from cuCtxCreate
 * waits for a call that is made with one current. Makes no driver call that could spoil a capture. GPU memory then
 * waits for gpupool_synchronize(), gpupool_trim() or gpupool_catch_up().
 */
GPUPOOL_API gpupool_status gpupool_free_deferred(gpupool *pool, void *ptr);

/* Waits for this process's work on every GPU that it uses, and then completes the deferred frees. */
GPUPOOL_API gpupool_status gpupool_synchronize(gpupool *pool);

/*
 * The same, but only if it is due: 32 MiB or 1,024 frees are deferred, or the daemon has asked for their memory. It
 * costs nothing otherwise. gpupool_alloc(), gpupool_alloc_ready() and gpupool_open() begin with it.
 */
GPUPOOL_API gpupool_status gpupool_catch_up(gpupool *pool);

/*
 * Nothing can end a wait inside the driver, so a binding can have its waits for the GPU cut into slices of 20 ms. It
 * gives each call a place for a *mark*, which stands for the work that the call waits for. If that work outlasts a
 * slice, the call gives GPUPOOL_E_INTERRUPTED and has no effect. The binding then polls the mark, and does what it
 * likes in between. Once the mark is no longer pending it repeats the call, with the same mark. Or it gives up.
 *
 * This holds for the waits of allocating, opening, sharing, committing, trimming, and the calls in this header. Closing
 * and releasing cannot be repeated, so call gpupool_finish_work() first: with the same mark, they do not wait again.
 * Before driver 555, a wait for all work is in slices only while the default stream or a blocking stream is busy.
 */
typedef struct gpupool_mark gpupool_mark;

/* Sets the place for this thread's calls; NULL takes it away. *mark begins as NULL. Without `in_slices`, they block. */
GPUPOOL_API void gpupool_keep_mark(gpupool_mark **mark, int in_slices);

/* These accept NULL. A poll lasts one slice at most. */
GPUPOOL_API int gpupool_mark_is_pending(const gpupool_mark *mark);
GPUPOOL_API void gpupool_mark_poll(gpupool_mark *mark);
GPUPOOL_API void gpupool_mark_free(gpupool_mark *mark);

/* A number that is higher than all that any thread has been given before. */
GPUPOOL_API uint64_t gpupool_moment(void);

/* Waits for this process's work on every GPU that it uses: that queued before *moment, which a failure sets too. */
GPUPOOL_API gpupool_status gpupool_finish_work(uint64_t *moment);

/* Like gpupool_open(), but without gpupool_catch_up(), for a caller who may know of a capture. */
GPUPOOL_API gpupool_status gpupool_open_only(gpupool *pool, const gpupool_ticket *ticket, void **out, size_t *size);

/*
 * Adds to the bytes that `gpupoolctl clients` shows as waiting for the program's next call, or subtracts if negative.
 * For the bundles and cells that the binding itself has put off closing. Never blocks.
 */
GPUPOOL_API void gpupool_count_deferred(gpupool *pool, int device, int64_t bytes);

/*
 * Like gpupool_consumer_stop(), but waits for neither the daemon nor a GPU, so a finaliser may call it. Returns 1 if
 * gpupool_consumer_close() would wait for a GPU, which a consumer that has received nothing cannot otherwise tell.
 */
GPUPOOL_API int gpupool_consumer_abandon(gpupool_consumer *consumer);

/* For a binding that cuts a wait into slices. The flags last until they are set again. */
GPUPOOL_API void gpupool_producer_set_waits(gpupool_producer *producer, uint32_t flags);
GPUPOOL_API void gpupool_consumer_set_waits(gpupool_consumer *consumer, uint32_t flags);

/* The wait goes on from one that has timed out, and so polls only for what is left of that one's time. */
#define GPUPOOL_WAIT_CONTINUED 1U
/* A receive gives GPUPOOL_E_INTERRUPTED rather than wait for the daemon or a GPU, which its timeout does not cover. */
#define GPUPOOL_WAIT_LOCAL 2U
/* An acquire or a receive with a timeout of 0 only takes a quick look: its GPUPOOL_E_TIMEOUT has no sentence. */
#define GPUPOOL_WAIT_GLANCE 4U

/*
 * Reads all that a cell holds in one pass. *own is as from gpupool_cell_get_array(), but a cell that has only fields is
 * no error: own->name is then NULL. `visit` gets each field in the order of gpupool_field_at().
 */
GPUPOOL_API gpupool_status gpupool_cell_visit(const gpupool_cell *cell, gpupool_field *own,
                                              void (*visit)(const gpupool_field *field, void *arg), void *arg);

/*
 * The memory that holds all the blocks of an open bundle. *fd is a descriptor of it, if it is in host memory and the
 * handle was made with GPUPOOL_BUNDLE_KEEP_DESCRIPTOR; else -1. A MAP_PRIVATE mapping of that can be written to without
 * changing the bundle, which suits a framework that has no read-only arrays. The descriptor stays the handle's. This
 * call also works in a forked child, unless the child has closed the descriptor.
 */
GPUPOOL_API gpupool_status gpupool_bundle_memory(const gpupool_bundle *bundle, gpupool_range *out, int *fd);

/*
 * A wake that is nested in another must not queue behind those who wait for that one to end. The C calls tell by the
 * thread. A language with tasks names the *owner* of each wake itself.
 */
typedef struct gpupool_wake_options {
    size_t struct_size;
    uint64_t owner; /* any odd number; 0 for the calling thread */
    int timeout_ms;
    uint32_t flags;
    /* Asked every 50 ms of a wait, and may not call the library. Anything but 0 gives GPUPOOL_E_INTERRUPTED. */
    int (*should_cancel)(void *arg);
    void *arg;
} gpupool_wake_options;

/* Fail with GPUPOOL_E_ASLEEP rather than make a request to the daemon or wait for anything. */
#define GPUPOOL_WAKE_AT_ONCE 1U

/* As gpupool_bundle_wake_all(), but it refuses a handle whose sleep would be refused. */
GPUPOOL_API gpupool_status gpupool_bundle_wake_for(gpupool_bundle *const *bundles, size_t n,
                                                   const gpupool_wake_options *options);
GPUPOOL_API gpupool_status gpupool_bundle_sleep_for(gpupool_bundle *bundle, uint64_t owner);

/*
 * Brackets a copy of a bundle's bytes that is complete before the second call. The first fails with GPUPOOL_E_ASLEEP if
 * the handle is, and otherwise keeps the bytes in place even if another thread puts it to sleep. Neither waits.
 */
GPUPOOL_API gpupool_status gpupool_bundle_begin_copy(gpupool_bundle *bundle);
GPUPOOL_API void gpupool_bundle_end_copy(gpupool_bundle *bundle);

/*
 * For a ticket or a bundle that is about to be sent in a message: the daemon holds it until the receiver has opened it
 * and called gpupool_end_hold(). Unlike with hold_ms in gpupool_share(), no other open ends this hold.
 */
typedef struct gpupool_hold_options {
    size_t struct_size;
    const gpupool_ticket *ticket;
    uint64_t bundle; /* in place of a ticket: the id of a LOADED bundle */
    int64_t hold_ms; /* the longest that it lasts; -1: no deadline */
    uint32_t flags;
    int fd; /* see GPUPOOL_HOLD_WATCH; borrowed */
} gpupool_hold_options;

/*
 * `fd` is where the message will be written: an unnamed pipe, or a Unix stream socket to a process of this user. The
 * hold also ends once nobody can read from that any more. A pipe's open file gets a shared flock().
 */
#define GPUPOOL_HOLD_WATCH 1U
/* With that, hold_ms starts anew whenever there are unread bytes. */
#define GPUPOOL_HOLD_RENEW 2U

/* *out is the hold's id, to be sent in the message too. */
GPUPOOL_API gpupool_status gpupool_hold(gpupool *pool, const gpupool_hold_options *options, uint64_t *out);

/* For any context of the same user. Never blocks, and ignores a hold that has ended already. */
GPUPOOL_API void gpupool_end_hold(gpupool *pool, uint64_t id);

/* Copies to or from memory on `device`, after all the GPU work queued so far. Complete on return. */
GPUPOOL_API gpupool_status gpupool_upload(int device, void *to, const void *from_host, size_t size);
GPUPOOL_API gpupool_status gpupool_download(int device, void *to_host, const void *from, size_t size);

/* Makes `stream` wait for the work queued so far on the GPU's default stream. Does nothing during a capture. */
GPUPOOL_API gpupool_status gpupool_follow_default_stream(int device, gpupool_stream stream);

/* Sets *out to whether the stream is being captured into a graph. */
GPUPOOL_API gpupool_status gpupool_stream_is_capturing(int device, gpupool_stream stream, int *out);

#ifdef __cplusplus
}
#endif

#endif
