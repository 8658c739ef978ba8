/*
 * What a fork does to the library. A child must keep none of its sockets or node descriptors, or the daemon would miss
 * the parent's death and memory would outlive its owners. So every descriptor is *tracked*, and the child closes them.
 */
#pragma once

#include "client/lib/session/session.h"

/* Installs the handlers, once. */
int fork_watch(gpupool *pool, struct error *err);
void fork_unwatch(gpupool *pool);

/* A fork waits while any thread is between these two. Make a descriptor and track it in between; never block there. */
void fork_defer(void);
void fork_allow(void);

/*
 * Returns the descriptor to use from now on, which is never 0, 1 or 2. Passes -1 through, with its errno. If it cannot
 * be tracked it is closed, and the result is -1.
 */
int fd_track(int fd);

/* Lets forked children keep a tracked descriptor. That is only for sealed memory, which they have mapped anyway. */
void fd_untrack(int fd);

/* Closes a tracked descriptor, as those of a reply are. Accepts -1. Not between fork_defer() and fork_allow(). */
void fd_close(int fd);

/* How many times this process and its ancestors have forked. */
uint64_t fork_count(void);
