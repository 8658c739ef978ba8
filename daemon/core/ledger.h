/*
 * The ledger is what outlives the daemon: descriptors in a store, each under a 64-bit key, and one more, a memfd of
 * slots that say what they are. A slot is replaced by one write within one page, which a kill cannot tear. The store is
 * systemd's, or the program in daemon/store, which takes the same messages.
 *
 * Store a descriptor before the slot that names it, and erase the slot before dropping the descriptor. The next run
 * then finds at worst a descriptor that no slot claims, and drops it.
 *
 * No change waits for the store. Each goes through the outbox in order, and counts for the next run once it has left.
 *
 * Without a store (a daemon started by hand) every call succeeds and keeps nothing.
 */
#pragma once

#include "common/base.h"
#include "daemon/core/outbox.h"

enum {
    LEDGER_MAX_RECORD = 1020, /* bytes */
    /* systemd passes all the names in one variable. With more, that is too long for execve(), and nothing starts. */
    LEDGER_MAX_CAPACITY = 6540,
};

typedef uint32_t ledger_slot; /* 0 is none */

struct ledger;

/* The descriptors from the store, and their names. The ledger takes those that are its own, setting them to -1. */
struct passed_fds {
    int *fds;
    char **names;
    int n;
    struct store_connection *store; /* if they came from the store program. It must outlive the ledger. */
};

/* The key of a named tenant's listening socket, or with 0 of the daemon's own. No node or session has such an id. */
static inline uint64_t ledger_socket_key(uint32_t tenant)
{
    return UINT64_MAX << 32 | tenant;
}

/* Whether the store would have got this name from a ledger. */
bool ledger_is_own_name(const char *name);

/* Fails, and leaves the store as it is, if the record is of a newer format. */
int ledger_open(struct passed_fds *passed, struct ledger **out, struct error *err);
void ledger_free(struct ledger *ledger); /* accepts NULL */

/* From now on nothing changes, so that the next run finds what this one had. Waits for the store. */
void ledger_freeze(struct ledger *ledger);

/* The ledger owns it. The daemon's other messages to systemd go through it too. */
struct outbox *ledger_outbox(const struct ledger *ledger);

/* Whether an earlier run left it. */
bool ledger_is_inherited(const struct ledger *ledger);

/* Descriptors that the store may hold, 0 if there is none; and how many it does. */
unsigned ledger_capacity(const struct ledger *ledger);
unsigned ledger_used(const struct ledger *ledger);

/* Whether the next run would find it: there is a store, and it is not away. */
bool ledger_would_survive(const struct ledger *ledger);

/* Writes *slot, taking a free one if it is 0. On failure the slot is as it was. */
int ledger_write(struct ledger *ledger, ledger_slot *slot, const void *record, size_t size, struct error *err);
void ledger_erase(struct ledger *ledger, ledger_slot *slot); /* accepts 0, and sets it to 0 */

/*
 * The same, ahead of the changes that wait, for a slot that was written only once and that nothing is to replace. A
 * session that has ended needs this: restored by mistake, it would keep its holds until its process exits.
 */
void ledger_erase_at_once(struct ledger *ledger, ledger_slot *slot);

/* Borrows the descriptor. A full store is GPUPOOL_E_LIMIT. */
int ledger_store_fd(struct ledger *ledger, uint64_t key, int fd, struct error *err);
void ledger_drop_fd(struct ledger *ledger, uint64_t key); /* accepts a key that is not there */

/* Notes the outbox's present position beside a stored descriptor, to ask later whether that has been reached. */
void ledger_note_position(struct ledger *ledger, uint64_t key);
bool ledger_has_reached_position(struct ledger *ledger, uint64_t key); /* true if none was noted */

/* ---- While restoring ---- */

/*
 * What fails for want of memory or descriptors must not be dropped as if it were damaged. So from here on, the ledger
 * freezes as soon as errno tells of such a shortage, before any cleaning up can change it, and the check then fails.
 */
void ledger_begin_restore(struct ledger *ledger);
int ledger_check_restore(struct ledger *ledger, struct error *err);

/* Slots are numbered from 1 to this. */
ledger_slot ledger_last_slot(const struct ledger *ledger);

/* *size is 0 if the slot is free. */
int ledger_read(const struct ledger *ledger, ledger_slot slot, uint8_t out[LEDGER_MAX_RECORD], size_t *size,
                struct error *err);

/* The caller now owns the descriptor, which also stays in the store. -1 if there is none. */
int ledger_take_fd(struct ledger *ledger, uint64_t key);

/* Checks once more, and drops every descriptor that nobody took. */
int ledger_finish_restore(struct ledger *ledger, struct error *err);
