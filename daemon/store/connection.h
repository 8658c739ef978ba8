/*
 * The daemon's connection to the store program, which takes the place of systemd's socket in the outbox.
 *
 * It keeps a copy of every descriptor that the store should have. If the store goes away, the daemon carries on with
 * that copy alone, and says that nothing would survive it. It fills the next store that appears at the path.
 */
#pragma once

#include <event2/event.h>

#include "common/base.h"
#include "common/error.h"

struct passed_fds;
struct store_connection;

/*
 * Waits for the store, and adds its descriptors to `passed`, which is empty. SIGTERM and SIGINT must be blocked, and
 * end the wait with GPUPOOL_E_INTERRUPTED. Borrows `path`.
 */
int store_connection_open(const char *path, struct passed_fds *passed, struct store_connection **out,
                          struct error *err);
void store_connection_free(struct store_connection *store); /* tries once more to fill a store; accepts NULL */

/* From now on it notices a store that goes or comes. `wake` is activated when a message that had to wait may go. */
int store_connection_run_on(struct store_connection *store, struct event_base *loop, struct event *wake,
                            struct error *err);

/* Borrows `fd`, which may be -1. Gives 0, or the errno of a temporary failure. */
int store_connection_send(struct store_connection *store, const void *text, size_t size, int fd);
int store_connection_socket(const struct store_connection *store); /* to wait on after EAGAIN */

unsigned store_connection_capacity(const struct store_connection *store);
bool store_connection_is_whole(const struct store_connection *store); /* whether a store has all the contents now */
