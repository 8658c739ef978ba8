/*
 * A session is one client context, and owns its holds. It outlasts its connection while it holds something that is only
 * safe to take back once its program has ended, and it outlasts the daemon through the ledger.
 */
#pragma once

#include "daemon/core/ledger.h"
#include "daemon/core/node.h"
#include "daemon/core/program.h"

enum {
    SESSION_TEXT_SIZE = 256
};

/* Who is at the other end, from the kernel; or, on a named tenant's socket, from the config. */
struct peer {
    tenant_id tenant;
    gid_t gid;
    pid_t pid;
    gid_t *groups;
    size_t n_groups;
    bool groups_unknown; /* the kernel does not tell its supplementary groups */
    bool is_unknown;     /* the kernel has yet to tell who it is; see peer_identify_sender() */
    bool admin;          /* root or the daemon's own user, and not in a container */
};

enum session_state {
    SESSION_CONNECTED,
    SESSION_HUNG_UP,
    SESSION_DETACHED
};

struct session {
    struct map_link link; /* in core->sessions; its key is the id */
    struct core *core;
    struct tenant *tenant;
    struct peer peer;
    enum session_state state;
    struct client *client; /* the server's; NULL unless connected */
    char label[SESSION_TEXT_SIZE];
    char command[SESSION_TEXT_SIZE];
    char cgroup[SESSION_TEXT_SIZE];
    gpupool_sharing sharing;
    uint64_t started;

    struct job *job; /* or NULL */
    struct list job_link;

    struct program program;
    struct presence *presence; /* NULL until it uses tickets */
    struct map holds;
    struct charge charge, descriptors, overdraft;
    ledger_slot slot;

    struct list shares;   /* that it made and that still exist */
    struct list unshared; /* that it has yet to hear the end of */
    size_t n_shares;      /* on both lists */
    size_t n_unshared;

    /* When it last took room that a waiter needed, and by which threads in that turn, as a bit set. See turn.h. */
    uint64_t last_passed, passed_threads;

    uint64_t recall_sent, recall_answered;
    struct list offer;   /* in core->offers */
    size_t n_hand_backs; /* that it has announced and not finished; each of its threads may have one */
    uint64_t busy_until; /* with handing back nodes; NEVER while it is unmapping some */
    bool silent;         /* it let a recall time out, so nobody waits for it until it has answered */

    struct session_device {
        uint64_t n_mapped;       /* leases, attachments and accounts: what a recall can make it look at */
        uint64_t last_held;      /* when it last let go of a node */
        uint64_t deferred_bytes; /* that wait for the program's next call, as it last said */
    } devices[];
};

static inline uint64_t session_id(const struct session *session)
{
    return session->link.key;
}

enum session_origin {
    SESSION_OF_PROGRAM,
    SESSION_OF_CONTROL, /* gpupoolctl, which is needed most when a quota is full: a few may go beyond it */
    SESSION_OF_ADMIN,   /* the same, run by an administrator */
    SESSION_RESTORED,   /* counted even beyond the quota */
};

/* Makes a detached session. Takes `process`, which is as in program_watch(), also on failure. */
int session_new(struct core *core, uint64_t id, tenant_id tenant, int process, enum session_origin origin,
                struct session **out, struct error *err);
struct session *session_find(struct core *core, uint64_t id);

/* The connection has ended. Ends the holds that need not wait for the program, and frees the session if that is all. */
void session_hang_up(struct session *session);

/* Takes a session without holds out of the ledger. */
void session_unrecord(struct session *session);

/* Ends every hold, with HOLD_SHUTDOWN if the core is stopping and HOLD_ABANDONED if not. */
void session_free(struct session *session);

/* Whether it has a lease, an attachment or an account on the device, or on any if that is NULL. */
bool session_has_mapped(const struct session *session, const struct device *device);

struct usage {
    uint64_t bytes; /* of the nodes that it holds, shared ones in full, and of its account */
    uint64_t leased_bytes;
    unsigned kinds; /* a bit for each enum node_kind */
};
struct usage session_usage(const struct session *session, const struct device *device);

bool peer_in_group(const struct peer *peer, gid_t group);

/* Whether it may list all that a tenant has: it is that tenant, an administrator or the config's observer. */
bool peer_may_list(const struct peer *peer, const struct core *core, tenant_id owner);

/* "python (pid 4711, uid 1000)". */
struct session_name {
    char chars[160];
};
struct session_name session_name(const struct session *session);

/* The same, or only "a process of uid 1000" for a viewer who may not know more. */
struct session_name session_name_if(const struct session *session, bool may_name);
