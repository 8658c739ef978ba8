/*
 * Who may go ahead of a claim that waits for memory. Nobody knows when a holder will end, or whether it is a server
 * that never does. So keeping everyone behind a waiter can deadlock, and letting them by can starve it. The rule is:
 *
 *     During a waiter's turn its room is kept for it, except from the holders that it is waiting for.
 *
 * A waiter has a turn when it reaches the front of the line, and again whenever it is *due*: when it would fit, but for
 * memory that was lent after it came. Between turns anything that fits goes ahead, as the waiter could not use the
 * room.
 *
 * A turn lasts twice as long as the waiter has waited, so it outlasts holders like those that have run meanwhile. If it
 * ends without success, the memory in the way counts as older than the waiter from then on, and so a server that has
 * slipped in holds up the others only once.
 */
#pragma once

#include "daemon/core/session.h"

/* What a claim's process holds on the device. It is looked up once, and only if somebody waits ahead of the claim. */
struct standing {
    bool known;
    bool process_holds; /* by any of its sessions */
    uint64_t leased;    /* by the asker or its job, which will not give that back while it waits */
};

/* A waiter's state. All zero until it first finds no room. */
struct turn {
    bool for_quota; /* it waits for its user's quota, so only that user's claims and nodes concern it */
    bool is_on, is_due;
    uint64_t since;       /* memory lent after this is younger than the waiter */
    uint64_t began, ends; /* of the latest turn */
    uint64_t spare;       /* bytes that others can take in this pass without delaying it */
    struct list link;     /* in line->waiters */
};

struct claim;
struct line;

/* For a claim that has found no room, at each pass. It then stands before the claims that the pass has yet to reach. */
void turn_join(struct claim *waiter, struct line *line);

/* Whether a waiter ahead of the claim has found no room for this much, or for less. */
bool turns_have_tried(const struct claim *claim, const struct line *line);

/* Returns the waiter that the claim must stay behind. If there is none, sets the claim's allowance. */
const struct claim *turns_admit(struct claim *claim, struct line *line);

/* The claim, which was admitted in this pass, has taken this much. */
void turns_note_taken(struct claim *claim, struct line *line, uint64_t bytes);
