/* A device that both this process and the daemon can use. It lives as long as its context. */
#pragma once

#include "client/lib/context.h"

struct device {
    int ordinal; /* or GPUPOOL_HOST */
    struct uuid uuid;
    struct gpu *gpu; /* NULL on the host */
    uint64_t size;
    bool has_vmm; /* in the daemon and here */

    /* Under the context's lock: what this process's driver made of its first IPC handle. */
    bool ipc_works;
    char ipc_refusal[PROTOCOL_MAX_TEXT + 1];
    struct list link;
};

/* These take a lock, and the first use of a GPU loads the driver. The host never does. */
int device_by_ordinal(gpupool *pool, int ordinal, struct device **out, struct error *err);
int device_by_wire(gpupool *pool, ProtobufCBinaryData uuid, struct device **out, struct error *err);

/* What to ask for when this process is to map a node of the device: the option, or VMM once IPC has been refused. */
Wire__Sharing device_sharing(gpupool *pool, struct device *device);

void devices_free(gpupool *pool);
