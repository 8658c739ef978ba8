/* The keeper is a context's own thread. It delivers events, runs the parts' timers, and reconnects. */
#pragma once

#include "client/lib/context.h"

int keeper_start(gpupool *pool, struct error *err);
void keeper_stop(gpupool *pool); /* accepts a context whose keeper never started */

/* Has the parts' tick() called soon. One system call, which never blocks; safe in a stream callback. */
void keeper_wake(gpupool *pool);

/* Starts a thread with every signal blocked, so that the application's handlers never run on it. */
int thread_start(pthread_t *out, const char *name, void *(*run)(void *), void *arg, struct error *err);
