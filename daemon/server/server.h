/* The server speaks the protocol: it accepts connections, decodes and checks requests, calls the core, and replies. */
#pragma once

#include "daemon/core/hold.h"
#include "daemon/core/stay.h"
#include "proto/protocol.h"
#include "proto/record.pb-c.h"

enum feature_index {
    FEATURE_BUNDLES,
    FEATURE_CHANNELS,
    FEATURE_COUNT
};

struct server {
    struct core *core;
    void *features[FEATURE_COUNT];
    struct listener *listener;
    struct map named_tenants; /* by id */
    struct list clients;
    struct list opens; /* Open requests that wait for other clients' earlier messages to be read */
    struct event *resolve;
    struct list invited;         /* readers of notes */
    struct list early_pledges;   /* of jobs, held back in the first second */
    struct event *jobs_returned; /* the end of that second */
    uint64_t last_moment;        /* orders the reading of notes */
    uint64_t started;
};

/* Valid while its handler runs. */
struct request {
    struct server *server;
    struct session *session;
    const Wire__Request *message; /* its id is not 0, and names no hold of the session */
    int fds[PROTOCOL_MAX_FDS];    /* closed afterwards; to keep one, set its slot to -1 */
    unsigned n_fds;
};

/* A part of the daemon with requests, objects and records of its own. */
struct feature {
    int (*start)(struct server *server, void **state, struct error *err);
    /* Every session has ended, and the ledger is frozen. Cancels its claims and drops its nodes; tasks finish later. */
    void (*stop)(void *state);
    /* The workers have drained. */
    void (*free)(void *state);

    /* On 0 it has replied, or will, or the request has no reply. On failure the server replies with the error. */
    int (*handle)(void *state, struct request *request, struct error *err);

    /*
     * Rebuilds an object (`session` is NULL) or, later, a hold with the id record->hold, and remembers the slot. A
     * record is input: check it. On false the slot is erased. Holds of dead processes then end in the usual way.
     */
    bool (*restore)(void *state, const Wire__Record *record, ledger_slot slot, struct session *session);
    void (*restored)(void *state); /* after the last record; may be NULL */

    /* See core_hooks. Only the bundles have the first three. */
    void (*make_room)(void *state, struct demand *demand);
    void (*spare_victims)(void *state, struct demand *demand);
    void (*explain_bundles)(void *state, const struct refusal *refusal, struct error *err);
    void (*device_changed)(void *state, struct device *device); /* may be NULL */

    /* The object with this id, for a stay of `asker`'s, or of an earlier run if that is NULL. May be NULL. */
    int (*find_target)(void *state, uint64_t id, const struct peer *asker, struct stay_target **out, struct error *err);
};

extern const struct feature bundle_feature;
extern const struct feature channel_feature;
extern const struct feature *const features[FEATURE_COUNT];

/* Takes the ledger, and restores what it holds. It runs the event loop while it waits for the GPUs. */
int server_new(struct event_base *loop, const struct config *config, struct ledger *ledger, struct server **out,
               struct error *err);
void server_free(struct server *server); /* accepts NULL */

/* Borrows the daemon's own listening socket, and opens those of the named tenants. */
int server_listen(struct server *server, int fd, struct error *err);

/* Borrows the config. On failure the old one stays in force. */
int server_reconfigure(struct server *server, const struct config *config, struct error *err);

/* Fails with GPUPOOL_E_NO_DEVICE, or GPUPOOL_E_PROTOCOL if the bytes are no UUID. */
int server_device(struct server *server, ProtobufCBinaryData uuid, struct device **out, struct error *err);
