/*
 * A producer's descriptor. Its peers, of every release, and the daemon wake a producer through a futex, which cannot be
 * polled. So a thread sleeps there in its place, and passes the news on to an eventfd.
 */
#pragma once

#include "client/lib/channel/party.h"
#include "proto/channel_board.h"

struct watcher;

int watcher_start(struct watcher **out, const struct party *party, const struct board *board, struct error *err);
int watcher_fd(const struct watcher *watcher);

/* Has the next news raise the descriptor. Look once more afterwards, as a sleeper does. */
void watcher_arm(struct watcher *watcher);

/* While the board is still mapped. Accepts NULL. */
void watcher_stop(struct watcher *watcher);
