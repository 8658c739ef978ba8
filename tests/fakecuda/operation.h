/* One piece of queued work. It names device memory by address, which is looked up only when it runs. */
#ifndef FAKECUDA_OPERATION_H
#define FAKECUDA_OPERATION_H

#include "tests/fakecuda/context.h"

enum {
    MAX_KERNEL_PARAMETERS = 16,
    PARAMETER_ALIGNMENT = 16
};

enum operation_kind {
    OPERATION_FILL,
    OPERATION_UPLOAD, /* from `data` if it has any */
    OPERATION_DOWNLOAD,
    OPERATION_COPY,
    OPERATION_KERNEL,      /* its parameters are in `data` */
    OPERATION_WRITE_VALUE, /* to device or host memory */
    OPERATION_WAIT_VALUE,
    OPERATION_WAIT_QUEUE,
    OPERATION_HOST_FUNCTION,
    OPERATION_CALLBACK,
    OPERATION_ALLOCATE, /* only as a node: a launch allocates at once */
    OPERATION_FREE,
};

struct kernel {
    char *name;
    fakecuda_kernel *stand_in;
    size_t sizes[MAX_KERNEL_PARAMETERS + 1];
    struct kernel *next;
};

struct operation {
    struct operation *next;
    enum operation_kind kind;
    uint64_t to, from, size;
    uint32_t value;
    unsigned comparison;
    bool on_host;         /* where the value lies, or what is filled */
    struct queue *queue;  /* waited for, and referenced */
    uint64_t queue_count; /* of its operations that must be done */
    const struct kernel *kernel;
    CUhostFn function;
    CUstreamCallback callback;
    CUstream callback_stream;
    void *argument;
    size_t data_size;
    _Alignas(PARAMETER_ALIGNMENT) unsigned char data[];
};

/* Copies the model, and `data_size` bytes of data. */
struct operation *operation_new(const struct operation *model, const void *data);
/* For those that touch memory. False if it has to wait; a fault becomes the context's sticky error. */
bool operation_run(struct operation *operation, struct context *context);
bool operation_touches(const struct operation *operation, uint64_t base, uint64_t size);

#endif
