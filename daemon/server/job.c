#include "daemon/server/job.h"

#include <inttypes.h>
#include <stdlib.h>

#include "daemon/core/recall.h"
#include "daemon/server/account.h"
#include "daemon/server/job_report.h"
#include "daemon/server/pledge.h"
#include "daemon/server/reply.h"

void job_send_event(struct session *session, Wire__JobEvent *body)
{
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_JOB;
    event.job = body;
    event_send(session, &event);
}

static void send_reply(const struct request *request, Wire__JobReply *body)
{
    struct reply reply = {REPLY_INIT};

    reply.message.body_case = WIRE__REPLY__BODY_JOB;
    reply.message.job = body;
    reply_send(request->session, request->message->id, &reply);
}

int job_find_budget(const struct request *request, ProtobufCBinaryData uuid, struct budget **out, struct error *err)
{
    struct device *device;

    int rc = server_device(request->server, uuid, &device, err);
    /* Counting needs no driver, only the GPU's size. */
    if (rc == 0 && device->size == 0)
        rc = device_check(device, err);
    if (rc == 0)
        rc = budget_get(request->session, device, out, err);
    return rc != 0 || *out ? rc : error_set(err, GPUPOOL_E_INVALID, "a job has no account on the host");
}

void job_send_terms(struct session *session)
{
    Wire__JobEvent event = WIRE__JOB_EVENT__INIT;
    struct described_terms terms;

    event.body_case = WIRE__JOB_EVENT__BODY_TERMS;
    event.terms = job_terms_to_wire(&session->job->terms, &terms);
    job_send_event(session, &event);
}

void job_announce_terms(struct job *job)
{
    list_for_each(struct session, session, &job->sessions, job_link)
        job_send_terms(session);
}

static int handle_room(struct request *request, ProtobufCBinaryData uuid, struct error *err)
{
    Wire__JobReply reply = WIRE__JOB_REPLY__INIT;
    Wire__JobRoom room = WIRE__JOB_ROOM__INIT;
    struct budget *budget;

    int rc = job_find_budget(request, uuid, &budget, err);
    if (rc != 0)
        return rc;
    room.limit = budget_ceiling(budget);
    room.available = budget_available(budget);
    room.idle = budget->device->bytes[NODE_IDLE] + budget->device->bytes[NODE_FREEING];
    room.promised = budgets_promised(budget->device, budget);
    reply.body_case = WIRE__JOB_REPLY__BODY_ROOM;
    reply.room = &room;
    send_reply(request, &reply);
    return 0;
}

static int send_info(const struct request *request, struct job *job, struct error *err)
{
    Wire__JobReply reply = WIRE__JOB_REPLY__INIT;

    reply.body_case = WIRE__JOB_REPLY__BODY_INFO;
    reply.info = job_describe(job);
    if (!reply.info)
        return error_no_heap(err);
    send_reply(request, &reply);
    free(reply.info);
    return 0;
}

static int handle_limit(struct request *request, const Wire__SetLimit *message, struct error *err)
{
    const struct session *session = request->session;
    struct tenant *owner = tenant_find(session->core, message->uid);

    if (owner != session->tenant && !session->peer.admin)
        return error_set(err, GPUPOOL_E_DENIED, "only root and the daemon's user may limit another user's job");
    struct job *job = owner ? job_find(owner, message->job) : NULL;
    if (!job)
        return error_set(err, GPUPOOL_E_NOT_FOUND, "there is no job %016" PRIx64 "; it may have ended", message->job);

    job_revise(job, &(struct job_terms){.max_size = size_spec_from_wire(message->max_size),
                                        .revision = job->terms.revision + 1});
    /* An empty lease would let the job allocate beyond a lower limit without asking. */
    recall_start(&(struct recall_spec){.core = session->core, .job = job});
    return send_info(request, job, err);
}

int job_handle(struct request *request, struct error *err)
{
    const Wire__JobRequest *message = request->message->job;

    if (message->body_case == WIRE__JOB_REQUEST__BODY_LIMIT)
        return handle_limit(request, message->limit, err);
    if (!request->session->job)
        return error_set(err, GPUPOOL_E_INVALID, "this session belongs to no job");

    switch (message->body_case) {
    case WIRE__JOB_REQUEST__BODY_OPEN:
        return account_handle_open(request, message->open, err);
    case WIRE__JOB_REQUEST__BODY_CHARGE:
        return pledge_handle(request, message->charge, err);
    case WIRE__JOB_REQUEST__BODY_ROOM:
        return handle_room(request, message->room, err);
    case WIRE__JOB_REQUEST__BODY_DESCRIBE:
        return send_info(request, request->session->job, err);
    case WIRE__JOB_REQUEST__BODY_INTERRUPT:
        job_interrupt(request->session->job);
        return 0;
    default:
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "gpupoold " GPUPOOL_VERSION " does not know this request; upgrade it");
    }
}
