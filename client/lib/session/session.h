/*
 * A context, which the API calls `gpupool *pool`, is one session with the daemon. This folder has what every kind of
 * call needs of it: the connection, requests, the background thread, interrupts and forks. The layers above keep their
 * own state behind the opaque pointers below, and context.c puts them together.
 */
#pragma once

#include <gpupool/gpupool.h>
#include <pthread.h>
#include <stdatomic.h>

#include "client/lib/session/job.h"
#include "common/backend/gpu.h"
#include "common/list.h"
#include "proto/protocol.h"

struct gpupool {
    bool forked; /* set in the child, which has one thread at that moment */
    struct allocators *allocators;
    struct shares *shares;
    struct opens *opens;
    struct attachments *attachments;
    struct bundles *bundles;
    struct residences *residences;
    struct channels *channels;
    struct deferrals *deferrals;
    struct upkeep *upkeep;

    gpupool_options options; /* with the defaults filled in; owns its strings and its array */
    /* gpupoolctl and the preloaded library may set these five between gpupool_context_new() and its start. */
    bool for_control;                /* see Hello in gpupool.proto */
    bool sees_resets;                /* its owner frees what ends with a CUDA context, so VMM leases outlast a reset */
    const char *command;             /* to tell the daemon in place of the process's own; borrowed */
    const struct listener *listener; /* one more for the background thread */
    struct job_terms job;            /* by default the environment's. Once started, under the connection's lock */
    struct connection *connection;
    _Atomic uint64_t idle_timeout_ns; /* the daemon's */

    struct background *background;
    int wake_fd;          /* an eventfd that the background thread watches */
    atomic_bool stopping; /* that thread has been told to end */
    /* Work for it, which upkeep.c does. See session_ask_for(). */
    atomic_bool wants_sweep;         /* some memory is unused, and may turn out to be idle */
    atomic_bool wants_offer;         /* some has become unused since the daemon last asked for it */
    atomic_bool wants_poll;          /* another process may be waiting for one of our fences */
    atomic_bool wants_orphans_ended; /* an attachment is unused, and its node will get no more tickets */
    atomic_bool wants_report;        /* the memory that waits for the program's next call has changed */

    atomic_uint interrupts;          /* calls of gpupool_interrupt() */
    atomic_uint interrupts_reported; /* how many of them have ended a wait */

    pthread_mutex_t lock; /* for the lists below; never held across a call */
    struct list devices;
    struct list destroy_callbacks;
    struct list process_link; /* fork.c's list of contexts */
};

/* Where this thread's gpupool_last_error() lives. Public calls pass it down as `err`. */
struct error *thread_error(void);

/* How a public call begins: the context is not NULL and not the parent's, and the call's waits start here. */
int context_check(const gpupool *pool, struct error *err);

/* Calls the notify callback. Only on the background thread. Fills in struct_size. */
void context_notify(gpupool *pool, gpupool_event event);

/* Has the background thread run its timers soon. One system call, which never blocks; safe in a stream callback. */
void session_wake(gpupool *pool);

/* Sets a flag that asks the background thread for some work, and wakes it unless the flag was set already. */
static inline void session_ask_for(gpupool *pool, atomic_bool *work)
{
    if (!atomic_load(work) && !atomic_exchange(work, true))
        session_wake(pool);
}

/* Some memory is unused, or will be once the GPU or another process has done with it. */
static inline void session_note_unused(gpupool *pool)
{
    session_ask_for(pool, &pool->wants_sweep);
    session_ask_for(pool, &pool->wants_offer);
}

/*
 * Waits that gpupool_interrupt() can end. A signal handler can wake nobody safely, so whoever waits sleeps for at most
 * WAIT_SLICE_NS at a time, and calls wait_is_interrupted() before each sleep.
 *
 * An interrupt applies to a whole public call. The thread remembers which interrupts were old when the call began, so
 * a new one ends each of the call's later waits too, even if another thread or an inner request has seen it first.
 */
#define WAIT_SLICE_NS (50 * NS_PER_MS)

/* Only what lasts this long is a wait: a quick step must not use up an interrupt that was meant for one. */
#define WAIT_PATIENCE_NS (WAIT_SLICE_NS / 2)

/* For the public calls that may wait, and do not begin with context_check(). */
void waits_begin(const gpupool *pool);

/* Only looks. */
bool wait_has_interrupt(const gpupool *pool);

/* If so, it sets *err to GPUPOOL_E_INTERRUPTED, and the public call must end with that. */
bool wait_is_interrupted(gpupool *pool, struct error *err);

/* From now on only disconnecting ends this thread's waits on the context: interrupts are for the program's threads. */
void waits_ignore_interrupts(const gpupool *pool);
