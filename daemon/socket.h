/* The listening socket: the one that systemd passed, or one of the daemon's own making. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/core/ledger.h"

struct listening_socket {
    int fd;
    int lock;        /* -1 unless the daemon made the socket */
    char *path;      /* likewise NULL */
    char *lock_path; /* likewise */
    bool is_stored;  /* so its file stays for the next run */
};

#define LISTENING_SOCKET_INIT .fd = -1, .lock = -1

/* Fails with GPUPOOL_E_EXISTS, and touches nothing, if another daemon serves the path. Close it after a failure too. */
int socket_open(struct listening_socket *socket, struct passed_fds *passed, const struct config *config,
                struct error *err);

/* The same with the store program, which makes no socket: takes the last run's from the ledger, or puts one there. */
int socket_open_stored(struct listening_socket *socket, struct ledger *ledger, const struct config *config,
                       struct error *err);
void socket_close(struct listening_socket *socket);
