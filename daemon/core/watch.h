/*
 * A watch tells whether anybody can still read what was written to a pipe or a Unix socket. Its users are the stays
 * whose tickets were sent that way, and it ends with the last of them.
 *
 * Of a pipe it has the writing end, since the kernel reports there that the last reader has gone. That would keep a
 * reader from ever seeing the end of the file. So once everything has been read and no other writer is known, the watch
 * gives up. The library marks a pipe's writers for it: it takes a shared flock() on their open file, and sends a newly
 * opened one.
 *
 * A socket carries data both ways, so having either end open would hide its closing. The watch has only a probe (see
 * common/socket_probe.h), through which it looks for the receiver's end.
 */
#pragma once

#include "daemon/core/session.h"

enum watch_end {
    WATCH_UNREAD, /* the readers have gone, and left bytes behind */
    WATCH_CLOSED, /* the readers have gone, but one may have read the tickets just before */
    WATCH_GAVE_UP,
};

struct watch_user {
    struct watch *watch; /* NULL if it has none */
    struct list link;
    /* It is about to lose its watch. It may leave by itself, but must make no other user leave. */
    void (*ended)(struct watch_user *user, enum watch_end how);
};

struct watch_spec {
    struct tenant *tenant;
    uint32_t socket; /* the inode of the receiver's end; 0 for a pipe */
    bool restored;   /* it counts even beyond the quota */
};

/* Joins the tenant's watch of that pipe or socket. To make a new one, it takes the descriptor and sets *fd to -1. */
int watch_join(struct watch_user *user, const struct watch_spec *spec, int *fd, struct error *err);

/* Joins the watch whose descriptor an earlier run stored under the key, if that is still there. */
void watch_rejoin(struct watch_user *user, const struct watch_spec *spec, uint64_t key);

void watch_leave(struct watch_user *user); /* accepts one without a watch */

/* When bytes were last seen waiting for a reader; 0 if never. */
uint64_t watch_last_unread(struct watch *watch);

/* Puts its descriptor in the ledger, under *key. */
int watch_store(struct watch *watch, uint64_t *key, uint32_t *socket, struct error *err);
