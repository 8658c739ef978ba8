#include "daemon/server/record.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "daemon/core/survey.h"
#include "daemon/log.h"
#include "daemon/server/account.h"
#include "daemon/server/lease.h"
#include "daemon/server/named_tenant.h"
#include "daemon/server/peer.h"
#include "daemon/server/prolong.h"

int record_write(struct core *core, ledger_slot *slot, const Wire__Record *record, struct error *err)
{
    uint8_t packed[LEDGER_MAX_RECORD];

    if (wire__record__get_packed_size(record) > sizeof(packed))
        return error_set(err, GPUPOOL_E_LIMIT, "a restart record may have at most %zu bytes", sizeof(packed));
    return ledger_write(core->ledger, slot, packed, wire__record__pack(record, packed), err);
}

/* Only once it holds something, so that a look at the statistics does not trouble the store. */
static int record_session(struct session *session, struct error *err)
{
    struct core *core = session->core;
    Wire__SessionRecord info = WIRE__SESSION_RECORD__INIT;
    Wire__Record record = WIRE__RECORD__INIT;
    struct described_terms terms;

    if (session->slot)
        return 0;
    if (session->job) {
        info.job = job_terms_to_wire(&session->job->terms, &terms);
        info.job->is_runner = session == session->job->runner;
    }
    info.uid = session->peer.tenant;
    info.pid = (uint32_t)session->peer.pid;
    info.label = session->label;
    info.command = session->command;
    info.started_ns = session->started;
    record.session = session_id(session);
    record.body_case = WIRE__RECORD__BODY_SESSION_INFO;
    record.session_info = &info;

    int rc = ledger_store_fd(core->ledger, session_id(session), session->program.fd, err);
    if (rc == 0)
        info.marks = program_record_mark(session);
    return rc != 0 ? rc : record_write(core, &session->slot, &record, err);
}

int record_hold(struct hold *hold, Wire__Record *record, struct error *err)
{
    record->session = session_id(hold->session);
    record->hold = hold_id(hold);

    int rc = record_session(hold->session, err);
    return rc != 0 ? rc : record_write(hold->session->core, &hold->slot, record, err);
}

/* ---- Restoring ---- */

int record_device(struct server *server, ProtobufCBinaryData uuid, struct device **out, struct error *err)
{
    struct uuid wanted;

    if (!uuid_from_wire(uuid, &wanted))
        return server_device(server, uuid, out, err);
    int rc = survey_expect(server->core, &wanted, out, err);
    /* The ledger tells a shortage from a damaged record by errno, and a thread that cannot start sets another. */
    if (rc != 0 && rc != GPUPOOL_E_NO_DEVICE)
        errno = ENOMEM;
    return rc;
}

bool record_may_count(struct server *server, const Wire__Node *declared, const struct tenant *tenant)
{
    struct core *core = server->core;
    bool may_add = survey_is_blind(core) && core->n_devices < MAX_DEVICES - GPU_LIST_MAX;
    struct device *device;
    struct error ignored;

    if ((may_add ? record_device : server_device)(server, declared->device, &device, &ignored) != 0)
        return false;
    return map_find(&core->nodes, declared->id) || declared->size <= tenant_trust(tenant, device);
}

struct node *record_restore_node(struct server *server, const Wire__Node *described, enum node_use use)
{
    struct node_spec spec = {.use = use};
    struct error ignored;

    if (!described || described->id == 0 || record_device(server, described->device, &spec.device, &ignored) != 0 ||
        (unsigned)described->kind > NODE_VMM || (described->kind == WIRE__KIND__KIND_HOST) != !spec.device->gpu ||
        described->size == 0 || described->size % spec.device->granularity != 0 || described->size > INT64_MAX >> 16 ||
        tenant_get(server->core, described->tenant, &spec.tenant, &ignored) != 0)
        return NULL;
    spec.id = described->id;
    spec.kind = (enum node_kind)described->kind;
    spec.size = described->size;
    return node_adopt(&spec);
}

static bool restore_session(struct core *core, const Wire__Record *record, ledger_slot slot)
{
    const Wire__SessionRecord *info = record->session_info;
    struct session *session;
    struct error err;

    if (record->session == 0 || session_find(core, record->session) || core_id_is_to_come(core, record->session))
        return false;
    int pidfd = ledger_take_fd(core->ledger, record->session);
    if (pidfd < 0)
        return false;
    if (session_new(core, record->session, info->uid, pidfd, SESSION_RESTORED, &session, &err) != 0) {
        log_warning("cannot restore the session of pid %u: %s", info->pid, err.text);
        ledger_drop_fd(core->ledger, record->session);
        return false;
    }
    session->slot = slot;
    program_restore_mark(session, info->marks);
    session->peer.pid = (pid_t)info->pid;
    session->started = min_u64(info->started_ns, session->started);
    snprintf(session->label, sizeof(session->label), "%s", info->label);
    snprintf(session->command, sizeof(session->command), "%s", info->command);
    peer_read_cgroup(&session->peer, session->cgroup);

    /* Only a full heap makes this fail, and then the daemon does not start. */
    struct job_terms terms = job_terms_from_wire(info->job);
    job_join(session, &terms, &err);
    return true;
}

static bool restore_in_feature(struct server *server, enum feature_index index, const Wire__Record *record,
                               ledger_slot slot, struct session *session)
{
    return features[index]->restore(server->features[index], record, slot, session);
}

static bool restore(struct server *server, const Wire__Record *record, ledger_slot slot)
{
    if (record->body_case == WIRE__RECORD__BODY_SESSION_INFO)
        return restore_session(server->core, record, slot);
    if (record->body_case == WIRE__RECORD__BODY_NAMED_TENANT)
        return named_tenant_restore(server, record->named_tenant, slot);
    if (record->body_case == WIRE__RECORD__BODY_STAY)
        return prolong_restore(server, record->stay, slot);

    struct session *session = session_find(server->core, record->session);
    if (record->session != 0 && (!session || record->hold == 0 || hold_find(session, record->hold, NULL)))
        return false;
    if (record->body_case == WIRE__RECORD__BODY_BUNDLE)
        return restore_in_feature(server, FEATURE_BUNDLES, record, slot, session);
    if (record->body_case == WIRE__RECORD__BODY_CHANNEL)
        return restore_in_feature(server, FEATURE_CHANNELS, record, slot, session);
    if (record->body_case == WIRE__RECORD__BODY_ACCOUNT)
        return session && account_handle_record(server, session, record, slot);

    bool is_lease = record->body_case == WIRE__RECORD__BODY_LEASE;
    if (!session || !(is_lease || record->body_case == WIRE__RECORD__BODY_ATTACHMENT))
        return false;
    struct node *node = record_restore_node(server, is_lease ? record->lease : record->attachment, NODE_LEASED);
    return node && lease_inherit(session, record->hold, node, is_lease, slot);
}

enum pass {
    PASS_SESSIONS, /* and named tenants */
    PASS_OBJECTS,
    PASS_HOLDS,
    PASS_COUNT
};

static enum pass pass_of(const Wire__Record *record)
{
    if (record->body_case == WIRE__RECORD__BODY_SESSION_INFO || record->body_case == WIRE__RECORD__BODY_NAMED_TENANT)
        return PASS_SESSIONS;
    return record->session == 0 && record->body_case != WIRE__RECORD__BODY_STAY ? PASS_OBJECTS : PASS_HOLDS;
}

/* All are read first: restoring one may write slots, and failing to read one must lose nothing. */
static int read_all(struct ledger *ledger, Wire__Record **records, ledger_slot last, struct error *err)
{
    for (ledger_slot slot = 1; slot <= last; slot++) {
        uint8_t packed[LEDGER_MAX_RECORD];
        size_t size;

        int rc = ledger_read(ledger, slot, packed, &size, err);
        if (rc != 0)
            return rc;
        if (size == 0 || (records[slot] = message_unpack(&wire__record__descriptor, packed, size, err)))
            continue;
        if (err->status != GPUPOOL_E_PROTOCOL)
            return (int)err->status;
        log_warning("slot %u of the restart record is garbled, and is dropped", slot);
        ledger_erase(ledger, &(ledger_slot){slot});
    }
    return 0;
}

static int restore_all(struct server *server, Wire__Record **records, ledger_slot last, struct error *err)
{
    struct core *core = server->core;
    unsigned restored = 0, dropped = 0;

    ledger_begin_restore(core->ledger);
    for (enum pass pass = PASS_SESSIONS; pass < PASS_COUNT; pass++) {
        for (ledger_slot slot = 1; slot <= last; slot++) {
            if (!records[slot] || pass_of(records[slot]) != pass)
                continue;
            if (restore(server, records[slot], slot)) {
                restored++;
            } else {
                dropped++;
                ledger_erase(core->ledger, &(ledger_slot){slot});
            }
            if (ledger_check_restore(core->ledger, err) != 0)
                return (int)err->status;
        }
    }
    for (size_t i = 0; i < FEATURE_COUNT; i++)
        if (features[i]->restored)
            features[i]->restored(server->features[i]);
    int rc = ledger_finish_restore(core->ledger, err);
    if (rc == 0)
        marks_drop_if_unused(core);
    if (rc == 0 && restored + dropped > 0)
        log_info("restored %zu sessions and %zu nodes from %u records; %u were of no use any more",
                 core->sessions.count, core->nodes.count, restored, dropped);
    return rc;
}

int records_restore(struct server *server, struct error *err)
{
    ledger_slot last = ledger_last_slot(server->core->ledger);
    Wire__Record **records = (Wire__Record **)calloc((size_t)last + 1, sizeof(Wire__Record *));

    if (!records)
        return error_no_heap(err);
    int rc = read_all(server->core->ledger, records, last, err);
    if (rc == 0)
        rc = restore_all(server, records, last, err);
    for (ledger_slot slot = 1; slot <= last; slot++)
        wire__record__free_unpacked(records[slot], NULL);
    free((void *)records);
    return rc;
}
