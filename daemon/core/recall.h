/* A recall asks sessions for their empty leases and unused mappings, and waits a short while for their answers. */
#pragma once

#include "daemon/core/session.h"

struct recall_spec {
    struct core *core;
    const struct device *device; /* NULL for all */
    const struct tenant *tenant; /* NULL for all */
    uint64_t spared;             /* the id of a session that is not asked, or 0 */
    bool gentle;                 /* see Recall in gpupool.proto */

    /* From the event loop, unless cancelled; may be NULL. Those who did not answer are now marked silent. */
    void (*done)(void *arg);
    void *arg;
};

struct recall;

/* NULL if there is nothing to wait for, and then done() is not called. */
struct recall *recall_start(const struct recall_spec *spec);
void recall_cancel(struct recall *recall); /* accepts NULL */

void recall_note_answer(struct session *session, uint64_t sequence);

/* A session has gone, or holds less. */
void recalls_check(struct core *core);
