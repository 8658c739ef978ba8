/* The keeper is a context's own thread. It delivers events, runs the parts' timers, and reconnects. */
#pragma once

#include "client/lib/context.h"

int keeper_new(gpupool *pool, struct error *err);
int keeper_start(gpupool *pool, struct error *err);

/* These accept a context whose keeper was never made or never started. */
void keeper_stop(gpupool *pool);
void keeper_free(gpupool *pool);

/* Whether the calling thread is the context's keeper; and if so, whether it has been told to stop. */
bool keeper_is_caller(const gpupool *pool, bool *stopping);

/* Has the parts' tick() called soon. One system call, which never blocks; safe in a stream callback. */
void keeper_wake(gpupool *pool);

/* Starts a thread with every signal blocked, so that the application's handlers never run on it. */
int thread_start(pthread_t *out, const char *name, void *(*run)(void *), void *arg, struct error *err);
