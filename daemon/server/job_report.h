/* Jobs, as `gpupoolctl` shows them. */
#pragma once

#include "daemon/core/job.h"
#include "daemon/server/server.h"

/* One block to free(), which borrows from the job. NULL if out of heap. */
Wire__JobInfo *job_describe(struct job *job);

/* Fills in the jobs that the viewer may see, and says whether the heap sufficed. Either way, free them afterwards. */
bool jobs_describe(const struct session *viewer, Wire__Clients *out);
void jobs_free_described(Wire__Clients *clients);
