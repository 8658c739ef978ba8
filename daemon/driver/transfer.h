/*
 * A transfer copies between a GPU node and a host node, a slice at each step, in a driver process. Two pinned stages
 * take turns, so that the bus moves one slice while the CPU moves the next. The host node is read and written through
 * its descriptor, which costs no page faults and leaves no mapping in the way of its seal.
 *
 * A load from a node that can be pinned needs no stages. Each step pins a slice, if no earlier load has, while the bus
 * moves the one before.
 */
#pragma once

#include "common/backend/backend.h"

struct transfer {
    /* Set these, and zero the rest. */
    bool to_host; /* if so, the host node is sealed at the end */
    enum node_kind kind;
    const struct backing *backing; /* of the GPU node */
    struct gpu *gpu;
    uint64_t node_size;
    int host_fd;
    uint64_t size;
    uint64_t pin; /* the id under which to pin the host node, or 0 */

    int status; /* after the last step */
    struct error err;

    struct view view;
    struct gpu_stream stream;
    char *staging;
    struct gpu_event events[2];
    uint64_t stage_size;
    uint64_t offset, turn; /* of the next slice, in bytes and in slices */
};

/* Says whether that was the last step. With `cancelled` it is, and the copy is incomplete. */
bool transfer_step(struct transfer *transfer, bool cancelled);
