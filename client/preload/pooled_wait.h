/*
 * The driver's cuMemFree waits for all work that can use the memory, and programs rely on that. A *peer* of a context
 * is another one that has enabled access to its memory.
 */
#pragma once

#include <stdbool.h>

#include "client/preload/hooks.h"

/*
 * What the driver has against allocating or freeing on this thread now: no context, a sticky error, or a capture that
 * forbids it. As with the real call, such a capture is spoilt.
 */
CUresult check_call(void);

/*
 * Checks the call, and waits for the context and its peers. If a capture is in the way of the wait alone, the result is
 * success, and *has_waited is false.
 */
CUresult wait_for_users(CUcontext context, bool *has_waited);

/* Between these two no other thread destroys a context. `alone`: nor does any wait for a peer, so this one may. */
void peers_hold(bool alone);
void peers_release(void);

/* These come in between. The first says whether their work is over, as it also is after a fault or a reset. */
bool peers_wait(CUcontext owner);
void peers_forget(CUcontext ended);
