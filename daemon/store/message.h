/*
 * What a daemon and the store program say to each other. Each message is one packet on a SOCK_SEQPACKET socket: lines
 * of KEY=VALUE as for sd_notify(3), and at most one descriptor. Unknown lines are ignored.
 *
 * A daemon that starts sends X_TAKE=1. The store sends its contents, each as FDSTORE=1 and FDNAME=, and then
 * X_END=CAPACITY. It keeps its own copies, so a daemon that fails to start loses nothing.
 *
 * A daemon that has lost its store sends the next one X_FILL=CAPACITY, its own copy of the contents, and X_END=1. The
 * store answers X_END=CAPACITY. Only a whole fill counts.
 *
 * After either, the daemon sends what it would send to systemd. At any time the store may send X_REFUSED=REASON and
 * hang up. A store outlives upgrades of the daemon, so these messages must keep their meaning.
 */
#pragma once

#include "common/base.h"

enum {
    STORE_MESSAGE_SIZE = 1024
};

struct store_message {
    char text[STORE_MESSAGE_SIZE];
    int fd; /* or -1. The receiver owns it. */
};

/* These give 0 or an errno, which is EPIPE once the peer has gone and all that it sent has been read. */
__attribute__((format(printf, 3, 4))) int store_message_send(int socket, int fd, const char *format, ...);
int store_message_send_stored(int socket, const char *name, int fd);
int store_message_receive(int socket, struct store_message *out); /* never waits */

/* Whether the text has a line for this key. `value` may be NULL. */
bool store_message_find(const char *text, const char *key, char value[STORE_MESSAGE_SIZE]);

/* Whether the other end runs as this process's user. Nobody else may be given the pool's memory. */
bool store_peer_is_own_user(int socket);
