/* A stand-in for systemd: it owns the listening socket, reads notifications, and keeps the descriptor store. */
#pragma once

#include "tests/support/process.h"

struct manager;

/* With a capacity of 0 there is no store. */
struct manager *manager_new(const char *socket_path, unsigned capacity);
void manager_free(struct manager *manager); /* accepts NULL */

/* Starts the program with the socket and the stored descriptors. Uses the last four of options.env. */
pid_t manager_start(struct manager *manager, const char *const *argv, struct process_options options, const char *log);

/* These first read whatever has been sent. */
unsigned manager_heard(struct manager *manager, const char *line); /* "READY=1", "WATCHDOG=1": since the last start */
unsigned manager_stored(struct manager *manager);
unsigned manager_overflows(struct manager *manager); /* descriptors that a full store dropped, which systemd hides */
int manager_stored_fd(struct manager *manager, const char *name);         /* borrowed; -1 if there is none */
const char *manager_stored_name(struct manager *manager, unsigned index); /* the oldest first */
void manager_store(struct manager *manager, const char *name, int fd);    /* takes it, as if a daemon had sent it */
void manager_clear(struct manager *manager);                              /* as `systemctl stop` does */
