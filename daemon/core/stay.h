/*
 * A stay is the daemon's own reference to a share or a bundle, which keeps a ticket working while it is on its way to
 * a receiver. Users know it as a *held ticket*. It belongs to no session, since its sender may exit.
 *
 * It ends at its deadline, when `gpupoolctl release --tickets` drops it, or when its ticket has arrived. A *named* stay
 * has arrived when some session of its tenant releases its id, and any other at the next open of its share. One with a
 * watch also ends when nobody can read the ticket any more.
 */
#pragma once

#include "daemon/core/watch.h"

/* What stays hold. It is a field of a share or of a bundle. */
struct stay_target {
    struct list unnamed; /* the oldest first */
    size_t n_stays;
    struct device *device;
    uint64_t size;
    uint64_t bundle;                              /* its id; 0 for a share */
    void (*released)(struct stay_target *target); /* its last stay has ended */
    uint64_t visit;                               /* marks it as counted, while a sender's stays are summed */
};

/* What is remembered of a session for as long as any of its stays lasts. */
struct sender {
    struct map_link link; /* in core->senders; its key is the session's id */
    struct tenant *tenant;
    pid_t pid;
    char label[SESSION_TEXT_SIZE];
    char command[SESSION_TEXT_SIZE];
    struct list stays;
};

struct stay {
    struct map_link link; /* in core->stays; its key is the id */
    bool named;
    struct stay_target *target;
    struct list target_link;
    struct sender *sender;
    struct list sender_link;
    uint64_t began, deadline;
    int64_t renewal_ms; /* if positive, it lasts this long after its watch last saw unread bytes */
    struct watch_user watching;
    struct event *timer;
    struct charge charge;
    ledger_slot slot;
};

struct stay_spec {
    uint64_t id; /* 0 for a stay without a name */
    uint64_t began, deadline;
    int64_t renewal_ms;
    bool restored; /* it counts even beyond the quota */

    /* The sender. */
    uint64_t session;
    struct tenant *tenant;
    pid_t pid;
    const char *label, *command;
};

void stay_target_init(struct stay_target *target, void (*released)(struct stay_target *target));

/* Set the target's device and size first. On failure the target is left as it was. */
int stay_new(struct stay_target *target, const struct stay_spec *spec, struct stay **out, struct error *err);
void stay_free(struct stay *stay);

/* See watch_join() and watch_rejoin(). */
int stay_watch(struct stay *stay, int *fd, uint32_t socket, struct error *err);
void stay_watch_again(struct stay *stay, uint64_t key, uint32_t socket);

/* When it will end, if its pipe is read now. */
uint64_t stay_deadline(struct stay *stay);

/* Ends the tenant's named stay with this id, if there is one. */
void stay_release(struct tenant *tenant, uint64_t id);

/* The target's ticket has been opened: ends its oldest stay without a name, if there is one. */
void stay_note_open(struct stay_target *target);

/* Ends the stays of a tenant on a device; either may be NULL for all. Returns how many. */
uint64_t stays_drop(struct core *core, const struct tenant *tenant, const struct device *device);

/* The size of all that the sender's stays hold on the device. */
uint64_t sender_bytes(const struct sender *sender, const struct device *device);
