#include "daemon/server/prolong.h"

#include "daemon/core/share.h"
#include "daemon/log.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"
#include "daemon/server/ticket.h"

static int find_bundle(struct server *server, uint64_t id, const struct peer *asker, struct stay_target **out,
                       struct error *err)
{
    return features[FEATURE_BUNDLES]->find_target(server->features[FEATURE_BUNDLES], id, asker, out, err);
}

static int find_target(const struct request *request, struct stay_target **out, struct error *err)
{
    const Wire__Prolong *message = request->message->prolong;
    struct share *share;

    if (request->n_fds > 1 || (message->bundle && !message->named))
        return error_set(err, GPUPOOL_E_PROTOCOL, "a prolong has at most one descriptor, and a bundle's must be named");
    if (message->bundle)
        return find_bundle(request->server, message->bundle, &request->session->peer, out, err);

    int rc = ticket_find(request->session, message->ticket, &share, err);
    if (rc == 0)
        *out = &share->held;
    return rc;
}

int prolong_handle(struct request *request, struct error *err)
{
    const Wire__Prolong *message = request->message->prolong;
    struct session *session = request->session;
    struct stay_spec spec = {
        .id = message->named ? request->message->id : 0,
        .began = now_ns(),
        .deadline = deadline_after(message->hold_ms),
        .renewal_ms = message->renewed ? message->hold_ms : 0,
        .session = session_id(session),
        .tenant = session->tenant,
        .pid = session->peer.pid,
        .label = session->label,
        .command = session->command,
    };
    struct stay_target *target;
    struct stay *stay;

    int rc = find_target(request, &target, err);
    if (rc == 0)
        rc = stay_new(target, &spec, &stay, err);
    if (rc != 0)
        return rc;
    if (request->n_fds == 1 && (rc = stay_watch(stay, &request->fds[0], message->socket, err)) != 0)
        stay_free(stay);
    else
        reply_ok(session, request->message->id);
    return rc;
}

/* ---- Restarts ---- */

static int save(struct stay *stay, struct error *err)
{
    const struct sender *sender = stay->sender;
    Wire__SessionRecord info = WIRE__SESSION_RECORD__INIT;
    Wire__StayRecord saved = WIRE__STAY_RECORD__INIT;
    Wire__Record record = WIRE__RECORD__INIT;
    Wire__Node node;
    int rc = 0;

    info.uid = sender->tenant->id;
    info.pid = (uint32_t)sender->pid;
    info.label = (char *)sender->label;
    info.command = (char *)sender->command;
    saved.id = stay->link.key;
    saved.sender = sender->link.key;
    saved.sender_info = &info;
    saved.began_ns = stay->began;
    saved.deadline_ns = stay_deadline(stay);
    saved.renewal_ms = stay->renewal_ms;
    saved.bundle = stay->target->bundle;
    if (!saved.bundle) {
        const struct share *share = container_of(stay->target, struct share, held);

        node_describe(share->node, &node);
        saved.share = share->link.key;
        saved.share_owner = share->owner_id;
        saved.node = &node;
        saved.offset = share->offset;
        saved.size = share->size;
        rc = node_store(share->node, err);
    }
    if (rc == 0 && stay->watching.watch)
        rc = watch_store(stay->watching.watch, &saved.watch, &saved.socket, err);
    record.body_case = WIRE__RECORD__BODY_STAY;
    record.stay = &saved;
    return rc != 0 ? rc : record_write(sender->tenant->core, &stay->slot, &record, err);
}

void prolong_save_all(struct server *server)
{
    size_t n_lost = 0;
    struct error err;

    map_for_each(struct stay, stay, &server->core->stays, link)
        n_lost += stay->named && save(stay, &err) != 0;
    if (n_lost > 0)
        log_warning("%zu held tickets will not survive the restart: %s", n_lost, err.text);
}

static struct share *restore_share(struct server *server, const Wire__StayRecord *saved)
{
    struct share *share = share_find(server->core, saved->share_owner, saved->share);
    if (share)
        return share;

    struct share_spec spec = {.id = saved->share,
                              .node = record_restore_node(server, saved->node, NODE_LEASED),
                              .offset = saved->offset,
                              .size = saved->size};
    if (spec.node && !spec.node->absent)
        return share_restore(saved->share_owner, &spec);
    node_unref(spec.node);
    return NULL;
}

static bool restore_stay(struct core *core, struct stay_target *target, const Wire__StayRecord *saved, ledger_slot slot)
{
    struct stay_spec spec = {
        .id = saved->id,
        .began = saved->began_ns,
        .deadline = saved->deadline_ns,
        .renewal_ms = saved->renewal_ms,
        .restored = true,
        .session = saved->sender,
        .pid = (pid_t)saved->sender_info->pid,
        .label = saved->sender_info->label,
        .command = saved->sender_info->command,
    };
    struct error ignored;
    struct stay *stay;

    if (tenant_get(core, saved->sender_info->uid, &spec.tenant, &ignored) != 0 ||
        stay_new(target, &spec, &stay, &ignored) != 0)
        return false;
    stay->slot = slot;
    if (saved->watch)
        stay_watch_again(stay, saved->watch, saved->socket); /* without its watch, it still has its deadline */
    return true;
}

bool prolong_restore(struct server *server, const Wire__StayRecord *saved, ledger_slot slot)
{
    struct stay_target *target;
    struct error ignored;

    if (saved->id == 0 || !saved->sender_info)
        return false;
    if (saved->bundle)
        return find_bundle(server, saved->bundle, NULL, &target, &ignored) == 0 &&
               restore_stay(server->core, target, saved, slot);

    struct share *share = restore_share(server, saved);
    if (!share)
        return false;
    bool restored = restore_stay(server->core, &share->held, saved, slot);
    share_end_if_unused(share);
    return restored;
}
