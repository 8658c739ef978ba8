/*
 * A wake is a session's request to have some of its sleeping readers' bundles on their GPUs, all at once. It is
 * *granted* when each has a node there, so that the client can map them while they are being filled, and it ends when
 * they are full.
 *
 * Until it is granted, the bundles that it has are kept from younger demands only. So of two wakes that each have half
 * of what they need, the older one takes the other's half.
 */
#pragma once

#include "daemon/bundle/holder.h"

struct wake_spec {
    struct holder **readers; /* those to wake, and then those that the caller keeps awake meanwhile */
    size_t n_wanted, n_readers;
    int64_t timeout_ms;
};

/* On success the request has been answered, or will be. */
int wake_start(struct session *session, uint64_t id, const struct wake_spec *spec, struct error *err);

/* Answers `request` once the bundles of this granted wake have all their bytes, and ends the wake. */
int wake_await_filled(struct session *session, uint64_t id, uint64_t request, struct error *err);

/* Gives the reader the GPU node that a granted wake has for it. */
int wake_give_node(struct holder *reader, struct error *err);

/* Has the wakes that concern the bundle look again, from the event loop. */
void wakes_advance(struct bundle *bundle);

/* The bundle could not be loaded, perhaps as no room was made in time. See waiters_fail_move(). */
void wakes_fail_load(struct bundle *bundle, uint64_t room_deadline, bool found_no_room, const struct error *err);

/* The bundle has been evicted for a demand that arrived then. */
void wakes_note_eviction(struct bundle *bundle, uint64_t arrived);

/* Whether any is waiting for the bundle. */
bool wakes_want(const struct bundle *bundle);

/* Whether one of them has a better right to the bundle's room than a demand that arrived then. */
bool wakes_keep(const struct bundle *bundle, uint64_t arrived, uint64_t now);

/* Whether somebody keeps the bundle awake until another has been loaded. In the order of how soon that may be. */
enum nesting {
    NESTING_NONE,
    NESTING_STALLED,
    NESTING_GOES_ON,
};
enum nesting wakes_nesting(const struct bundle *bundle, uint64_t now);

/* When the reader's oldest wake arrived, or NEVER. */
uint64_t wakes_oldest(const struct holder *reader);

/* The reader is ending. */
void wakes_forget(struct holder *reader);
