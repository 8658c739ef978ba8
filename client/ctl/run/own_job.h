/* What the daemon knows of the runner's own job. */
#pragma once

#include "client/lib/session/rpc.h"

/* The job as the daemon sees it, until call_end(). NULL, with no call to end, if the daemon does not answer soon. */
const Wire__JobInfo *job_ask_about(gpupool *pool, struct call *call);
