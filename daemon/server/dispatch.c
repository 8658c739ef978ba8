#include "daemon/server/dispatch.h"

#include <errno.h>

#include "daemon/core/recall.h"
#include "daemon/core/stay.h"
#include "daemon/server/hello.h"
#include "daemon/server/job.h"
#include "daemon/server/lease.h"
#include "daemon/server/named_tenant.h"
#include "daemon/server/notes.h"
#include "daemon/server/prolong.h"
#include "daemon/server/reply.h"
#include "daemon/server/report.h"
#include "daemon/server/room.h"
#include "daemon/server/ticket.h"

int dispatch_check(const struct client *client, const Wire__Request *message, struct error *err)
{
    bool is_hello = message->body_case == WIRE__REQUEST__BODY_HELLO;

    if (is_hello != !client->session)
        return error_set(err, GPUPOOL_E_PROTOCOL, "a connection must begin with a hello, and have only one");
    if (message->id == 0 || (client->session && hold_find(client->session, message->id, NULL)))
        return error_set(err, GPUPOOL_E_PROTOCOL, "a request's id is 0, or still in use");
    return 0;
}

static int handle_release(struct request *request)
{
    const Wire__Release *release = request->message->release;

    for (size_t i = 0; i < release->n_ids; i++) {
        struct hold *hold = hold_find(request->session, release->ids[i], NULL);
        if (!hold)
            stay_release(request->session->tenant, release->ids[i]);
        else if (!(release->draining && (ticket_drain(hold) || lease_drain(hold))))
            hold_end(hold, release->tainted ? HOLD_TAINTED : HOLD_RELEASED);
    }
    return 0;
}

static int handle_in_feature(struct request *request, enum feature_index index, struct error *err)
{
    return features[index]->handle(request->server->features[index], request, err);
}

int dispatch(struct client *client, struct request *request, bool fds_lost, struct error *err)
{
    const Wire__Request *message = request->message;

    if (fds_lost) {
        errno = EMFILE;
        return error_errno(err, "the daemon cannot receive a descriptor");
    }
    if (message->body_case == WIRE__REQUEST__BODY_HELLO)
        return hello_handle(client, request, err);
    if (message->body_case == WIRE__REQUEST__BODY_BUNDLE)
        return handle_in_feature(request, FEATURE_BUNDLES, err);
    if (message->body_case == WIRE__REQUEST__BODY_CHANNEL)
        return handle_in_feature(request, FEATURE_CHANNELS, err);
    if (message->body_case == WIRE__REQUEST__BODY_PROLONG)
        return prolong_handle(request, err);
    if (message->body_case == WIRE__REQUEST__BODY_JOB)
        return job_handle(request, err);
    if (request->n_fds > 0)
        return error_set(err, GPUPOOL_E_PROTOCOL, "this request takes no descriptors, and came with %u",
                         request->n_fds);

    switch (message->body_case) {
    case WIRE__REQUEST__BODY_RELEASE:
        return handle_release(request);
    case WIRE__REQUEST__BODY_LEASE:
        return lease_handle(request, err);
    case WIRE__REQUEST__BODY_DEFERRED:
        return lease_handle_deferred(request);
    case WIRE__REQUEST__BODY_SHARE:
        return ticket_handle_share(request, err);
    case WIRE__REQUEST__BODY_OPEN:
        return ticket_handle_open(request, err);
    case WIRE__REQUEST__BODY_ATTACH:
        return ticket_handle_attach(request, err);
    case WIRE__REQUEST__BODY_COLLECT:
        return ticket_handle_collect(request);
    case WIRE__REQUEST__BODY_RECALLED:
        recall_note_answer(request->session, message->recalled->sequence);
        return 0;
    case WIRE__REQUEST__BODY_OFFER:
        recall_note_offer(request->session);
        return 0;
    case WIRE__REQUEST__BODY_PING:
        reply_ok(request->session, message->id);
        return 0;
    case WIRE__REQUEST__BODY_GOODBYE:
        if (request->session->holds.count == 0)
            session_unrecord(request->session);
        reply_ok(request->session, message->id);
        return 0;
    case WIRE__REQUEST__BODY_NOTES:
        return notes_handle(client, message->id, err);
    case WIRE__REQUEST__BODY_MEM_INFO:
        return room_handle_mem_info(request, err);
    case WIRE__REQUEST__BODY_RECLAIM:
        return room_handle_reclaim(request, err);
    case WIRE__REQUEST__BODY_STATS:
        return report_handle_stats(request, err);
    case WIRE__REQUEST__BODY_CLIENTS:
        return report_handle_clients(request, err);
    case WIRE__REQUEST__BODY_TENANTS:
        return named_tenants_handle_list(request, err);
    default:
        return error_set(err, GPUPOOL_E_PROTOCOL,
                         "gpupoold " GPUPOOL_VERSION " does not know this request; upgrade it");
    }
}
