/*
 * Each context has one background thread. It delivers the daemon's events, runs timers, and reconnects. It never waits
 * for the GPU and never records on a stream, so a long kernel does not hold it up, and it spoils no graph capture.
 */
#pragma once

#include "client/lib/session/session.h"

/* What the thread does for one of the layers above. It holds none of their locks. Any may be NULL. */
struct listener {
    void (*event)(gpupool *pool, const Wire__Event *event);
    /* Called after each wake-up. Returns when it next wants to be called, or NEVER. See session_wake(). */
    uint64_t (*tick)(gpupool *pool, uint64_t now);
    /* The connections up to and including this one have ended. Other threads may already be using a later one. */
    void (*lost)(gpupool *pool, uint64_t generation);
    /* `resumed`: the daemon still knows the resumable holds of this context. Events may have been missed. */
    void (*reconnected)(gpupool *pool, bool resumed);
};

/* The list ends with NULL. */
int background_new(gpupool *pool, const struct listener *const *listeners, struct error *err);
int background_start(gpupool *pool, struct error *err);

/* In between, the thread calls no listener, and so stays out of the driver. Wait for nothing of the library's there. */
void background_pause(gpupool *pool);
void background_resume(gpupool *pool);

/* These accept a context whose thread was never made or never started. */
void background_stop(gpupool *pool);
void background_free(gpupool *pool);
