#include "daemon/core/session.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/core/account.h"
#include "daemon/core/files.h"
#include "daemon/core/hold.h"
#include "daemon/core/presence.h"
#include "daemon/core/recall.h"
#include "daemon/core/share.h"

enum {
    SESSION_DESCRIPTORS = 3, /* its socket, its event socket and its pidfd */
    MAX_OVERDRAFTS = 8,      /* sessions of gpupoolctl that one user may have beyond their quotas */
};

static void free_if_empty(struct session *session)
{
    if (session->holds.count == 0)
        session_free(session);
}

/* Ends the holds that `stays` does not pick, and frees the session if that was all of them. */
static void abandon_holds(struct session *session, bool (*stays)(const struct hold *hold))
{
    session->state = SESSION_HUNG_UP;
    session->client = NULL;
    map_for_each(struct hold, hold, &session->holds, link)
        if (!stays(hold))
            hold_end(hold, HOLD_ABANDONED);
    recalls_check(session->core);
    free_if_empty(session);
}

static void on_program_ended(struct session *session)
{
    if (session->client)
        session->core->hooks.close(session);
    if (session->presence)
        presence_watch(session->presence, free_if_empty);
    abandon_holds(session, presence_keeps);
}

static int charge_session(struct session *session, enum session_origin origin, struct error *err)
{
    struct tenant *tenant = session->tenant;

    if (origin != SESSION_RESTORED) {
        bool within_quota = tenant_check_quota(tenant, RESOURCE_SESSIONS, 1, err) == 0 &&
                            tenant_check_quota(tenant, RESOURCE_DESCRIPTORS, SESSION_DESCRIPTORS, err) == 0;
        if (!within_quota && (origin == SESSION_OF_PROGRAM || tenant->used[RESOURCE_OVERDRAFTS] >= MAX_OVERDRAFTS))
            return (int)err->status;
        int rc = files_check_next(origin == SESSION_OF_PROGRAM   ? FILES_FOR_PROGRAMS
                                  : origin == SESSION_OF_CONTROL ? FILES_FOR_CONTROL
                                                                 : FILES_FOR_ADMIN,
                                  err);
        if (rc != 0)
            return rc;
        charge_force(&session->overdraft, tenant, RESOURCE_OVERDRAFTS, !within_quota);
    }
    charge_force(&session->charge, tenant, RESOURCE_SESSIONS, 1);
    charge_force(&session->descriptors, tenant, RESOURCE_DESCRIPTORS, SESSION_DESCRIPTORS);
    return 0;
}

int session_new(struct core *core, uint64_t id, tenant_id tenant, int process, enum session_origin origin,
                struct session **out, struct error *err)
{
    struct session *session = calloc(1, sizeof(*session) + MAX_DEVICES * sizeof(session->devices[0]));

    if (!session) {
        close(process);
        return error_no_heap(err);
    }
    session->core = core;
    session->peer = (struct peer){.tenant = tenant, .gid = (gid_t)-1};
    session->state = SESSION_DETACHED;
    session->started = now_ns();
    list_init(&session->shares);
    list_init(&session->unshared);
    list_init(&session->offer);
    map_insert(&core->sessions, &session->link, id);

    int rc = program_watch(session, process, on_program_ended, err);
    if (rc == 0)
        rc = tenant_get(core, tenant, &session->tenant, err);
    if (rc == 0)
        rc = charge_session(session, origin, err);
    if (rc != 0) {
        session_free(session);
        return rc;
    }
    if (origin == SESSION_RESTORED)
        program_keep_looking(session);
    *out = session;
    return 0;
}

struct session *session_find(struct core *core, uint64_t id)
{
    return map_get(&core->sessions, id, struct session, link);
}

static bool waits_for_exit(const struct hold *hold)
{
    return hold->type->waits_for_exit ? hold->type->waits_for_exit(hold) : hold->node && hold->node->kind == NODE_IPC;
}

void session_hang_up(struct session *session)
{
    program_keep_looking(session);
    abandon_holds(session, waits_for_exit);
}

void session_unrecord(struct session *session)
{
    ledger_erase_at_once(session->core->ledger, &session->slot);
    ledger_drop_fd(session->core->ledger, session_id(session));
    program_unrecord_mark(session);
}

void session_free(struct session *session)
{
    struct core *core = session->core;

    if (session->client)
        core->hooks.close(session);
    session->state = SESSION_HUNG_UP;
    session->client = NULL;
    map_for_each(struct hold, hold, &session->holds, link)
        hold_end(hold, core->stopping ? HOLD_SHUTDOWN : HOLD_ABANDONED);
    map_clear(&session->holds);
    shares_disown(session);
    job_leave(session);

    session_unrecord(session);
    map_remove(&core->sessions, &session->link);
    list_remove(&session->offer);
    recalls_check(core);

    program_unwatch(session);
    presence_close(session->presence);
    charge_refund(&session->charge);
    charge_refund(&session->descriptors);
    charge_refund(&session->overdraft);
    free(session->peer.groups);
    free(session);
}

bool session_has_mapped(const struct session *session, const struct device *device)
{
    for (size_t i = 0; i < session->core->n_devices; i++)
        if (session->devices[i].n_mapped > 0 && (!device || device->index == i))
            return true;
    return false;
}

struct usage session_usage(const struct session *session, const struct device *device)
{
    uint64_t visit = ++session->core->last_visit;
    struct usage usage = {0};

    map_for_each(struct hold, hold, &session->holds, link) {
        struct node *node = hold->node;
        if (!node || node->device != device)
            continue;
        usage.leased_bytes += hold->type->is_lease ? node->size : 0;
        usage.bytes += node->visit == visit ? 0 : node->size;
        usage.kinds |= 1U << node->kind;
        node->visit = visit;
    }
    const struct budget *budget = budget_find(session, device);
    if (budget)
        list_for_each(struct account, account, &budget->accounts, link)
            usage.bytes += account->session == session ? account_use(account) : 0;
    return usage;
}

bool peer_in_group(const struct peer *peer, gid_t group)
{
    for (size_t i = 0; i < peer->n_groups; i++)
        if (peer->groups[i] == group)
            return true;
    return peer->gid == group;
}

bool peer_may_list(const struct peer *peer, const struct core *core, tenant_id owner)
{
    return peer->tenant == owner || peer->admin || config_is_observer(core->config, peer->tenant);
}

struct session_name session_name(const struct session *session)
{
    struct session_name name;
    char program[SESSION_TEXT_SIZE], printable[80];

    snprintf(program, sizeof(program), "%.*s", (int)strcspn(session->command, " "), session->command);
    const char *slash = strrchr(program, '/');
    text_printable(printable, sizeof(printable), *session->label ? session->label : slash ? slash + 1 : program);
    snprintf(name.chars, sizeof(name.chars), "%s (pid %d, %s)", *printable ? printable : "a client", session->peer.pid,
             tenant_text(session->core, session->peer.tenant).chars);
    return name;
}

struct session_name session_name_if(const struct session *session, bool may_name)
{
    struct session_name name;

    if (may_name)
        return session_name(session);
    snprintf(name.chars, sizeof(name.chars), "a process of %s",
             tenant_text_if(session->core, session->peer.tenant, false).chars);
    return name;
}
