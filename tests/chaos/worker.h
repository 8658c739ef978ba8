/* The role "worker" takes random actions until it is killed, and ends by itself only if it finds something wrong. */
#pragma once

#include "tests/chaos/board.h"

/* These say whether they got that far. They end the process if a committed version is lost, or a byte is wrong. */
bool bundle_publish(gpupool *pool, unsigned index, uint64_t stamp);
bool bundle_verify(gpupool *pool, unsigned index);

const char *bundle_name(unsigned index); /* BUNDLES names one more, which anybody may remove */

/* Whether a call succeeded. Ends the process unless it failed for want of a daemon or of room, or with `allowed`. */
#define WORKED(call, allowed) worked(call, allowed, #call)
bool worked(gpupool_status status, gpupool_status allowed, const char *call);
