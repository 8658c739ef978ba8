/*
 * A pin is a sealed host node that a driver process keeps mapped and page-locked, so that the GPU can read it directly.
 * Locking a page costs more than copying it, so a pin outlasts the load that made it. It grows from the node's start a
 * slice at a time, and shrinks from its end. Pins are known by their node's id.
 */
#pragma once

#include "common/backend/gpu.h"

/* The driver treats each slice as an allocation of its own, so no copy may span two. */
#define PIN_SLICE (64 * MIB)

enum pin_answer {
    PIN_READY,
    PIN_UNDOING, /* pinning has failed, and this call gave back one slice of the node; ask again */
    PIN_REFUSED, /* none of the node is pinned, and no more is tried until pin_shrink() has forgotten it */
};

/* Finds the slice at `offset`, and pins it if it is the first that is not pinned yet. Borrows the descriptor. */
enum pin_answer pin_slice(const struct gpu_context *context, uint64_t node, int fd, uint64_t offset, const char **out);

/* Unpins and unmaps one slice, which waits for the whole context. Says whether nothing is left of the node. */
bool pin_shrink(uint64_t node);

void pins_drop(void);
