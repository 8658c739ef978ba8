/*
 * How long a wait polls before it sleeps. By default that follows the stream: twice as long as its recent waits if
 * those are short, not at all if they are long, and seldom while polling keeps failing, as on a core shared with the
 * peer. A failed poll says nothing of the stream's pace, since it may itself have kept the peer from running. So the
 * pace is taken from the waits that polled with success, and from those that did not poll.
 */
#pragma once

#include "common/base.h"

struct polling {
    uint64_t ns;
    bool adaptive;
    unsigned failures; /* in a row */
    unsigned skips;    /* waits that go straight to sleep before the next try */

    uint64_t began, until; /* the current wait; `until` is 0 if it does not poll */
};

/* `spin_us` is as in gpupool_channel_options. */
struct polling polling_new(int spin_us);

void polling_begin(struct polling *polling, uint64_t now);

/* The current wait has stopped polling, because that has `paid` or because time is up. */
void polling_note_poll(struct polling *polling, uint64_t now, bool paid);

/* The current wait, which did not poll, has ended. Only if `adaptive`. */
void polling_note_gap(struct polling *polling, uint64_t now);
