/*
 * The outbox sends messages to the descriptor store without waiting for it. The store's socket queues only a few, so
 * the rest wait here, and go from the event loop when there is room. A message that has gone is safe from a kill.
 *
 * Writes to the restart record take their place in the same line, since a slot must not name a descriptor that has not
 * gone yet. What a kill leaves is therefore always what an earlier kill could have left, but for
 * outbox_hasten(). Messages and writes are both called *steps*.
 *
 * It keeps one socket, where sd_notify() opens one for each message, and so it works at the open-file limit.
 */
#pragma once

#include <event2/event.h>

#include "common/error.h"
#include "common/list.h"

struct outbox;
struct store_connection;

/* Without $NOTIFY_SOCKET there is nobody to tell. At most `max_fds` descriptors may wait. */
int outbox_new(unsigned max_fds, struct outbox **out, struct error *err);
void outbox_free(struct outbox *outbox); /* flushes; accepts NULL */

/* Before the first step: sends all messages to the store program in place of systemd. Borrows the connection. */
void outbox_use_store(struct outbox *outbox, struct store_connection *store);

/* Until this is called, steps that have to wait go only with outbox_flush(). */
int outbox_run_on(struct outbox *outbox, struct event_base *loop, struct error *err);

/* Blocks until every step is done, or one fails. For a daemon that is starting or stopping. */
int outbox_flush(struct outbox *outbox, struct error *err);

/* These two fail if too much waits already, or if they are tried at once and fail. They borrow the descriptor. */
int outbox_send_fd(struct outbox *outbox, const char *text, int fd, struct error *err);
int outbox_write(struct outbox *outbox, int file, off_t offset, const void *bytes, size_t size, struct error *err);

/* These two are never refused, and are tried again after a failure. `file` must stay open as long as the outbox. */
__attribute__((format(printf, 2, 3))) void outbox_tell(struct outbox *outbox, const char *format, ...);
void outbox_write_zero(struct outbox *outbox, int file, off_t offset); /* 32 bits */

/* Zeroes those 32 bits out of turn: in the last write to that offset if it still waits, and else in the file. */
void outbox_take_back(struct outbox *outbox, int file, off_t offset);

/*
 * Does the step that was added last at once. It must be a write that depends on nothing that waits, and nobody may have
 * taken its position yet. False, and it stays in line, if an earlier step writes to the same place or the write fails.
 */
bool outbox_hasten(struct outbox *outbox);

/* Sends WATCHDOG=1 ahead of all that waits. Pings do not add up while systemd is not reading. */
void outbox_ping(struct outbox *outbox);

/* A position stands for all the steps up to some moment. This is the present one. */
uint64_t outbox_position(const struct outbox *outbox);
bool outbox_has_reached(const struct outbox *outbox, uint64_t position);

struct outbox_waiter {
    struct list link; /* remove it to stop waiting */
    uint64_t position;
    void (*reached)(struct outbox_waiter *waiter);
};

/* Calls the waiter once the present position is reached, which may be at once. Waiters are called in order. */
void outbox_await(struct outbox *outbox, struct outbox_waiter *waiter);
