/*
 * The page of a reader that has slept, which it shares with the daemon. So waking and sleeping need no message while
 * the bundle stays on its GPU.
 *
 * The reader alone decides when to unmap, and the daemon frees nothing until it has heard of that. What each side reads
 * here therefore only guides its choices, and may be out of date or, from a broken client, false.
 *
 * The reader makes the page, as proto/page.h says, and passes it to each run of the daemon.
 */
#pragma once

#include <stdatomic.h>
#include <stdint.h>

enum residence_state {
    RESIDENCE_OPEN, /* awake until further notice, as a reader without a page is */
    RESIDENCE_BUSY, /* between a wake and its sleep */
    RESIDENCE_ASLEEP,
};

enum residence_ask {
    ASK_NOTHING,
    ASK_IF_ASLEEP, /* unmap when you are asleep and your work has finished */
    ASK_FIRMLY,    /* the same, and send each new wake to the daemon, so that you do fall asleep */
};

struct residence_page {
    /* The reader's. */
    _Atomic uint32_t state;
    _Atomic uint32_t heard;     /* the last `ask_number` that its background thread has seen */
    _Atomic uint64_t last_used; /* CLOCK_MONOTONIC at its last sleep */

    /* The daemon's, which sends an event after each change. The reader clears `ask` when the daemon has gone. */
    _Atomic uint32_t ask;
    _Atomic uint32_t ask_number;
};
