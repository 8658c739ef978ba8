/* What the daemon and a driver process say to each other. Both run the same file, so the structs travel as they are. */
#pragma once

#include "common/backend/backend.h"

/* The name under which the daemon runs itself as a driver process. Its socket is its standard input. */
#define DRIVER_PROGRAM "gpupoold-driver"

enum driver_verb {
    DRIVER_LIST,        /* -> list */
    DRIVER_OPEN,        /* -> facts. It comes first, and chooses the GPU for the verbs below. */
    DRIVER_GROW,        /* one more slice of a node; the last brings its handle */
    DRIVER_DESTROY,     /* an IPC node, or one that is still growing */
    DRIVER_COPY,        /* one more slice; the first takes the host node's descriptor, and then a VMM node's */
    DRIVER_CANCEL_COPY, /* waits for the slices in flight */
    DRIVER_UNPIN,       /* one more slice of a host node */
    DRIVER_MEASURE,     /* -> bytes */
    DRIVER_REST,        /* gives up the pins and the CUDA context */
};

/* A GPU, as the driver describes it. */
struct gpu_facts {
    char model[sizeof(((struct gpu *)0)->model)];
    char pci_bus_id[sizeof(((struct gpu *)0)->pci_bus_id)];
    uint64_t size;
    uint64_t granularity;
    int compute_mode;
    bool has_vmm;
};

struct driver_request {
    enum driver_verb verb;
    enum node_kind kind;
    uint64_t object;    /* a node or a copy, as an earlier reply named it; 0 begins one */
    uint64_t node_size; /* on the GPU */
    uint64_t ipc_node;  /* the object that a copy reads or writes, if its kind is NODE_IPC */
    uint64_t copy_size;
    uint64_t pin; /* the id of the host node that a load pins, or that is to be unpinned; 0 for none */
    bool to_host;
    bool alone; /* for DRIVER_OPEN: hide the other GPUs from the driver */
    struct uuid uuid;
};

struct driver_reply {
    struct error err; /* its status is 0 on success */
    bool broken;      /* the process is of no use any more, and waits to be killed */
    bool finished;    /* that was the last slice */
    uint64_t object;  /* 0 once the process has forgotten it */
    union {
        struct gpu_list list;
        struct gpu_facts facts;
        uint8_t ipc[IPC_HANDLE_SIZE];
        uint64_t bytes;
    };
};

enum {
    DRIVER_MAX_FDS = 2
};

/* These block, and return false with errno set. The end of the other side is EPIPE. In `fds`, -1 follows the last. */
bool driver_message_send(int socket, const void *message, size_t size, const int fds[DRIVER_MAX_FDS]);
/* Descriptors beyond the open-file limit are left out. */
bool driver_message_receive(int socket, void *message, size_t size, int fds[DRIVER_MAX_FDS]);
