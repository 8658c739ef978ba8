#include "client/ctl/run/own_job.h"

enum {
    DESCRIBE_TIMEOUT_MS = 1000
};

const Wire__JobInfo *job_ask_about(gpupool *pool, struct call *call)
{
    Wire__JobRequest request = WIRE__JOB_REQUEST__INIT;
    Wire__Empty empty = WIRE__EMPTY__INIT;
    struct error ignored;

    *call = (struct call){CALL_INIT, .expect = WIRE__REPLY__BODY_JOB, .now_or_never = true,
                          .deadline = deadline_after(DESCRIBE_TIMEOUT_MS)};
    request.body_case = WIRE__JOB_REQUEST__BODY_DESCRIBE;
    request.describe = &empty;
    if (rpc_call_job(pool, call, &request, &ignored) != 0)
        return NULL;
    if (call->reply->job->body_case == WIRE__JOB_REPLY__BODY_INFO)
        return call->reply->job->info;
    call_end(call);
    return NULL;
}
