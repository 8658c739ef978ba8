/*
 * A recall asks sessions for their empty leases and unused mappings, and waits a short while for their answers.
 * Unmapping many nodes, or one large one, takes longer than that. Such a session is *busy*, not silent, and whoever
 * still needs memory then recalls again.
 */
#pragma once

#include "daemon/core/session.h"

/* How long to go on recalling from busy sessions. One may have been stopped in the middle. */
enum {
    RECALL_BUSY_WAIT_MS = 5000
};

struct recall_spec {
    struct core *core;
    const struct device *device; /* NULL for all */
    const struct tenant *tenant; /* NULL for all */
    const struct job *job;       /* likewise */
    uint64_t spared;             /* the id of a session that is not asked, or 0 */
    bool offers_only;            /* asks only the last few sessions that have said that they have memory to spare */
    bool gentle, yield;          /* see Recall in gpupool.proto */
    uint64_t busy_deadline;      /* from then on, a busy session counts as silent */

    /* From the event loop, unless cancelled; may be NULL. Those who did not answer are busy, or now marked silent. */
    void (*done)(void *arg, bool any_busy);
    void *arg;
};

struct recall;

/* NULL if there is nothing to wait for, and then done() is not called. */
struct recall *recall_start(const struct recall_spec *spec);
void recall_cancel(struct recall *recall); /* accepts NULL */

void recall_note_offer(struct session *session);
void recall_note_answer(struct session *session, uint64_t sequence);
void recall_note_handing_back(struct session *session, bool under_way);

/* A session has gone, or holds less. */
void recalls_check(struct core *core);
