/*
 * A channel is a name, a hub, and the parties that sit at it. It exists while it has one, and a queue also while it
 * has a cell to deliver. What counts is kept here and in the ledger, out of the parties' reach; the hub only shows it.
 */
#pragma once

#include "daemon/channel/shared.h"
#include "daemon/core/outbox.h"
#include "daemon/server/access.h"
#include "daemon/server/reply.h"
#include "proto/channel_board.h"

/* The feature's state. */
struct channels {
    struct server *server;
    struct list all;
    struct list arriving; /* producers that have asked to join, and have no node yet */
    struct list unlinked; /* attachments, while restoring */
};

/* Who has come and gone. The masks have a bit for each producer's port. */
struct tally {
    uint64_t joined;
    uint64_t replacing;           /* joined, and filled a vacancy */
    uint64_t superseded;          /* left before another asked to join */
    uint64_t closed;              /* about to be freed, and counted in `requeued` and `dropped` */
    uint64_t finished, vacancies; /* see struct roster */
    uint64_t sent, skipped;       /* by those that have left */
    uint64_t requeued, dropped;
};

struct channel {
    struct list link;
    struct channels *channels;
    struct core *core;
    uint64_t id;
    char name[PROTOCOL_MAX_TEXT + 1];
    struct access access;
    gpupool_delivery delivery;
    struct tally tally;

    struct shared hub;
    int bell;
    uint64_t bell_key;
    ledger_slot slot;
    struct charge object, descriptors;

    struct producer *producers[GPUPOOL_MAX_PRODUCERS]; /* by port */
    struct consumer *consumers[GPUPOOL_MAX_CONSUMERS];
};

/* What a party asks of a channel. It borrows nothing, since a producer keeps it while it waits for memory. */
struct terms {
    char name[PROTOCOL_MAX_TEXT + 1];
    tenant_id owner;
    gpupool_delivery delivery;
    unsigned rights;
    bool has_group, has_mode;
    struct access access; /* what the channel gets if this party makes it */
};

/* `rights` is ACCESS_WRITE for a producer and ACCESS_READ for a consumer. */
int terms_read(struct terms *out, const Wire__ChannelTerms *given, const struct session *session, unsigned rights,
               struct error *err);

struct channel *channel_find(struct channels *channels, tenant_id owner, const char *name);

/* The channel that a request names, or GPUPOOL_E_NOT_FOUND. */
int channel_find_named(struct channels *channels, const Wire__ChannelName *name, const struct peer *peer,
                       struct channel **out, struct error *err);

/* Checks that the session may join on these terms. *out is NULL if the channel is still to be made. */
int channel_consider(struct channels *channels, const struct terms *terms, const struct session *session,
                     struct channel **out, struct error *err);

/* A channel with nothing but an id, for channel_create() and for restoring. NULL if out of heap. */
struct channel *channel_new(struct channels *channels, uint64_t id);

/* After either outcome of the join that follows, call channel_settle(). */
int channel_create(struct channels *channels, const struct terms *terms, struct tenant *owner, struct channel **out,
                   struct error *err);

/* Makes a join's terms and its tally the channel's, in the ledger too. On failure nothing has changed. */
int channel_commit(struct channel *channel, const struct terms *terms, struct tally tally, struct error *err);

/* Writes the channel's record after a party has left, which cannot be refused. */
void channel_save(struct channel *channel);

/* After any change: drops the producers that nobody wants, and then frees the channel or tells its consumers. */
void channel_settle(struct channel *channel);

/* Brings the roster up to date. It leaves out the producers whose joins would not survive a kill yet. */
void channel_announce(struct channel *channel);

int channel_handle_remove(struct channels *channels, struct request *request, const Wire__ChannelName *name,
                          struct error *err);

/* With whatever parties it has, which have no holds. */
void channel_free(struct channel *channel);

bool channel_restore(struct channel *channel, const Wire__ChannelStateRecord *record, ledger_slot slot);

/* Adds the hub and the bell to the reply. */
Wire__ChannelJoined channel_describe(const struct channel *channel, unsigned port, struct reply *reply);

void channel_reply(struct session *session, uint64_t id, Wire__ChannelReply *body, struct reply *reply);
void channel_reply_empty(const struct request *request);

/* Writes a record of the channel's to the hold's slot, or if `hold` is NULL to *slot. */
int channel_record(struct channel *channel, Wire__ChannelRecord *body, struct hold *hold, ledger_slot *slot,
                   struct error *err);

static inline struct hub *channel_hub(const struct channel *channel)
{
    return channel->hub.base;
}

/* Declares `item` as each party in an array of ports. The body may free it, but cannot `break`. */
#define for_each_party(type, item, ports)                                                                              \
    for (size_t item##_port = 0; item##_port < ARRAY_SIZE(ports); item##_port++)                                       \
        for (type *item = (ports)[item##_port]; item; (item) = NULL)
