/*
 * A barrier waits for every stream, on every GPU that this process uses, since a peer's kernels reach the memory too.
 * It spoils any graph capture, and no driver call tells of one on a non-blocking stream. So only a call of the
 * program's makes a barrier, and only where no fence will do.
 */
#pragma once

#include "common/backend/gpu.h"

/* Covers the primary contexts that exist, and the caller's current one. Loads no driver and makes no context. */
int barrier_wait_anew(struct error *err);

/* The same for the work queued before the call of the program's began, which the call's mark may show to be done. */
int barrier_wait(struct error *err);

/*
 * For a caller that can fail with GPUPOOL_E_INTERRUPTED and be repeated: see mark.h. Waits at least for the work queued
 * before *moment, where 0 is the beginning of the call, and sets that to what it has waited for.
 */
int barrier_await(uint64_t *moment, struct error *err);

/* For such a caller, before a driver call that is a barrier itself. Does nothing unless waits go in slices. */
int barrier_await_ahead(struct error *err);

/* Whether this thread has a context from cuCtxCreate current on the GPU. Only then does its barrier cover one. */
bool barrier_covers_created_context(struct gpu *gpu);

/* Fails if a capture is known to be under way, which is the case for one on a blocking stream. */
int barrier_check_capture(struct error *err);

/* A point after the work that a barrier would wait for. All zero is one that has passed. */
struct barrier_fence {
    struct gpu_event *events; /* one for each GPU, by ordinal */
    int n_events;
};

/*
 * Moves the fence to now. It spoils a capture just as a barrier does, and so fails if one is known to be under way. It
 * waits only for a context from cuCtxCreate, of which no other thread may ask later.
 */
int barrier_record(struct barrier_fence *fence, struct error *err);

/* True also if the work was lost with its context. */
bool barrier_has_passed(const struct barrier_fence *fence);
void barrier_fence_free(struct barrier_fence *fence);
