/*
 * How tests touch memory and streams: the same calls on host memory, on the fake driver and on a real GPU.
 *
 * `device` is a CUDA ordinal, or DEVICE_HOST. On the host nothing loads the driver, streams and gates are NULL, and
 * "queued" work happens at once. On a GPU the first call runs cuInit, after which a forked child cannot use the driver.
 * All calls are thread-safe, and leave the current context as they found it unless they say otherwise. A driver error
 * that is not returned ends the process with a message.
 */
#ifndef TESTS_SUPPORT_DEVICE_H
#define TESTS_SUPPORT_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "tests/support/fake.h"

#define DEVICE_HOST (-1)
/* As a `device`: the calling thread's current context, where an ordinal means that GPU's primary context. */
#define DEVICE_CURRENT (-2)

int device_count(void);               /* visible GPUs; 0 without a driver */
bool device_is_fake(void);            /* does not run cuInit */
bool device_has_context_events(void); /* cuCtxRecordEvent, from driver 555 on; does not run cuInit */
size_t device_free_memory(int device);
void *device_driver_symbol(const char *versioned_name); /* for a call that is not wrapped here */

/* Complete on return. They use a private non-blocking stream, so they neither wait for queued work nor hurry it. */
void device_read(int device, void *to_host, const void *from, size_t size);
void device_write(int device, void *to, const void *from_host, size_t size);
void device_fill(int device, void *to, unsigned char value, size_t size);
bool device_is_filled(int device, const void *from, unsigned char value, size_t size);
uint64_t device_checksum(int device, const void *from, size_t size); /* equal bytes give equal sums on every device */
/* GPU only: the CUresult of a fill. On hardware a refusal may ruin the context, so try it in a process of its own. */
int device_try_fill(int device, void *to, unsigned char value, size_t size);

/* A stream is a gpupool_stream; NULL is the default stream. A blocking stream takes turns with the default one. */
enum device_stream_kind {
    DEVICE_STREAM_BLOCKING,
    DEVICE_STREAM_NON_BLOCKING,
};
void *device_stream_create(int device, enum device_stream_kind kind);
void device_stream_destroy(int device, void *stream); /* its queued work still runs */
void device_stream_sync(int device, void *stream);
bool device_stream_is_idle(int device, void *stream);
void device_sync(int device); /* every stream */
void device_fill_async(int device, void *to, unsigned char value, size_t size, void *stream);
void device_copy_async(int device, void *to, const void *from, size_t size, void *stream); /* device to device */

/* Work queued on the stream after a gate waits until the gate is opened, from any thread. So does whatever waits for
 * the whole context, such as closing an IPC mapping. Opening frees the gate. */
struct device_gate;
struct device_gate *device_gate_close(int device, void *stream);
void device_gate_open(struct device_gate *gate);

/* GPU only. A capture uses CUDA's default, global mode. Ending it gives a graph, or NULL if some call spoilt it. */
void device_capture_begin(int device, void *stream);
void *device_capture_end(int device, void *stream);
void device_graph_launch(int device, void *graph, void *stream);
void device_graph_destroy(int device, void *graph);

/* This thread's context. Making DEVICE_HOST current leaves the thread with none. */
void device_make_current(int device); /* as cudaSetDevice */
void *device_current_context(void);   /* NULL if there is none, or no driver has been started */
void device_reset(int device);        /* as cudaDeviceReset: streams, events and IPC mappings die */

/* A context that is not the primary one, as FFmpeg makes. Open all gates before destroying one that has had a gate. */
void *device_context_create(int device);        /* as cuCtxCreate: it becomes current, on top of what was */
void device_context_destroy(void *context);     /* if it is current, the one below it becomes current again */
void device_context_set_current(void *context); /* as cuCtxSetCurrent, for example on another thread */

bool device_can_access_peer(int from, int to);
void device_enable_peer_access(int from, int to); /* for kernels in the primary context of `from`; may be repeated */
bool device_is_rdma_capable(const void *address);

/* Fake only: whether a kernel on `device` could use the byte without a fault. Asking harms no context and no byte. */
bool device_kernel_can_read(int device, const void *address);
bool device_kernel_can_write(int device, const void *address);

#endif
